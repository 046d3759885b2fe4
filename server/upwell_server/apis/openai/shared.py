"""What chat completions and text completions have in common."""

import secrets
import time
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from upwell_server.apis.common import fields
from upwell_server.apis.common.errors import invalid
from upwell_server.apis.common.fields import Body, JsonObject, Only
from upwell_server.apis.common.request import SCHEDULING

DONE = msgspec.Raw(b"[DONE]")


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: Annotated[Any, Only(False)] = None
    continuous_usage_stats: Annotated[Any, Only(False)] = None


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: JsonObject = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    value: JsonObject | None = Field(
        None, description="A schema for `json_object`, as TGI's clients send it."
    )

    def grammar(self) -> JsonObject | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid(
                "response_format.json_schema", "must be given with the type json_schema, and only then"
            )
        if self.value is not None:
            if self.type != "json_object":
                raise invalid("response_format.value", "may be given only with the type json_object")
            return {"json": self.value}
        if self.json_schema:
            return {"json": self.json_schema.definition}
        return {"json_object": True} if self.type == "json_object" else None


# Each route has rules of its own for the first three.
_APART = ("max_tokens", "logprobs", "prompt_logprobs", *SCHEDULING)
Sampling: Any = fields.body_with(*(name for name in fields.PARAMETERS if name not in _APART))


class GenerationBody(Sampling):
    model: fields.Name | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None

    def options_given(self) -> dict[str, Any]:
        sampling = super().options_given()
        if self.response_format and (grammar := self.response_format.grammar()):
            if self.structured_outputs is not None:
                raise invalid("structured_outputs", "cannot go with response_format")
            sampling["structured_outputs"] = grammar
        return sampling


class Envelope:
    """Wraps the choices of one response, or of each event in its stream."""

    def __init__(self, body: GenerationBody, model: str, id_prefix: str, kind: str) -> None:
        self._head = {"id": id_prefix + secrets.token_hex(12), "object": kind, "created": int(time.time())}
        self._head["model"] = model
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._event_head = self._head | {"usage": None} if self._streams_usage else self._head
        self.prompt_tokens = self.completion_tokens = 0

    def whole(self, choices: list[JsonObject]) -> JsonObject:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        return self._head | {"choices": choices, "usage": usage}

    def event(self, choice: JsonObject) -> JsonObject:
        return self._event_head | {"choices": [choice]}

    def last_events(self) -> list[Any]:
        return [self.whole([]), DONE] if self._streams_usage else [DONE]
