"""How each family of routes frames a stream and words a failure."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response

from upwell_client.pacing import paced
from upwell_server.apis.common.errors import HttpError

EVENT_STREAM = "text/event-stream"
JSON_LINES = "application/x-ndjson"
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

encode = msgspec.json.Encoder().encode


async def encode_each(items: Iterable[Any]) -> list[msgspec.Raw]:
    """For lists that grow with the request, and could hold up everyone if built and encoded in one go."""
    return [msgspec.Raw(encode(item)) async for item in paced(items)]


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


class PlainError(BaseModel):
    error: str

    @classmethod
    def of(cls, failure: HttpError) -> "PlainError":
        return cls(error=failure.message)


class TgiError(BaseModel):
    error: str
    error_type: str

    @classmethod
    def of(cls, failure: HttpError) -> "TgiError":
        kinds = {401: "unauthorized", 429: "overloaded", 503: "unhealthy"}
        kind = kinds.get(failure.status, "validation" if failure.status < 500 else "generation")
        return cls(error=failure.message, error_type=kind)


class OpenAIErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: OpenAIErrorDetail

    @classmethod
    def of(cls, failure: HttpError) -> "OpenAIError":
        status = failure.status
        usual = "invalid_request_error" if status < 500 else "server_error"
        kind = "rate_limit_error" if status == 429 else usual
        code = failure.code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
        return cls(
            error=OpenAIErrorDetail(message=failure.message, type=kind, param=failure.field, code=code)
        )


def _event(value: Any) -> bytes:
    return b"data: %b\n\n" % _on_one_line(encode(value))


def _line(value: Any) -> bytes:
    return _on_one_line(encode(value)) + b"\n"


def _on_one_line(json: bytes) -> bytes:
    if not json.isascii():
        # JSON leaves these as they are, but Python's clients end a line at each.
        for character in "\x85\u2028\u2029":
            json = json.replace(character.encode(), b"\\u%04x" % ord(character))
    return json


@dataclass(frozen=True)
class Dialect:
    name: str
    error: type[PlainError | TgiError | OpenAIError]
    stream_type: str = EVENT_STREAM
    frame: Callable[[Any], bytes] = _event
    statuses: Mapping[int, int] = field(default_factory=dict)

    def router(self, prefix: str = "") -> APIRouter:
        failure = {"model": self.error, "description": "The request was refused, or failed."}
        return APIRouter(prefix=prefix, tags=[self.name], responses={"4XX": failure, "5XX": failure})

    @property
    def may_stream(self) -> dict[int | str, dict[str, Any]]:
        """The `responses` of a route that streams on request."""
        return {200: {"content": {self.stream_type: {}}}}

    def error_response(self, failure: HttpError) -> Response:
        status = self.statuses.get(failure.status, failure.status)
        return Json(self.error.of(failure).model_dump(), status, _ERROR_HEADERS.get(status))

    def error_event(self, failure: HttpError) -> bytes:
        return self.frame(self.error.of(failure).model_dump())


OPENAI = Dialect("OpenAI", OpenAIError)
TGI = Dialect("TGI", TgiError, statuses={400: 422, 502: 424})
OLLAMA = Dialect("Ollama", PlainError, JSON_LINES, _line)
PLAIN = Dialect("Upwell", PlainError)


def dialect_of(path: str) -> Dialect:
    if path in ("/", "/generate", "/generate_stream", "/info", "/health"):
        return TGI
    return OPENAI if path.startswith("/v1/") else OLLAMA if path.startswith("/api/") else PLAIN
