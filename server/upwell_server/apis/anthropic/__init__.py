"""Anthropic's Messages API."""

from typing import Any, Literal

from pydantic import BaseModel

from upwell_server.apis.anthropic.request import CountBody, MessageBody
from upwell_server.apis.anthropic.writer import MessageWriter
from upwell_server.apis.common.dialect import Dialect, Route, Stream, named_event
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import JsonObject
from upwell_server.apis.common.request import ApiRequest, sampling_params
from upwell_server.apis.common.service import Catalog, Service, whole

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str
    details: JsonObject | None


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetail

    @classmethod
    def of(cls, failure: HttpError) -> "AnthropicError":
        kind = _ERROR_TYPES.get(
            failure.status, "invalid_request_error" if failure.status < 500 else "api_error"
        )
        # At this code Anthropic's libraries stop counting on the server for the history, and send it all.
        details = {"error_code": "thread_unsupported_request"} if failure.field == "thread" else None
        return cls(
            type="error", error=AnthropicErrorDetail(type=kind, message=failure.message, details=details)
        )


async def create_message(service: Service, body: MessageBody) -> Any:
    info = await service.describe(body.model)
    request = ApiRequest(
        await body.chat(info),
        sampling_params(body.options_given()),
        model=body.model,
        user=body.metadata.user_id if body.metadata else None,
        stream=bool(body.stream),
    )
    writer = MessageWriter(info["model"])
    chunks = service.generate(request)
    return Stream(chunks, writer.events(chunks)) if body.stream else writer.whole(await whole(chunks))


async def count_tokens(service: Catalog, body: CountBody) -> JsonObject:
    chat = await body.chat(await service.describe(body.model))
    ids = await service.prompt_ids(ApiRequest(chat, sampling_params({}), model=body.model))
    return {"input_tokens": len(ids)}


DIALECT = Dialect(
    "Anthropic",
    [
        Route("POST", "/v1/messages", create_message, may_stream=True, takes_images=True),
        Route("POST", "/v1/messages/count_tokens", count_tokens, takes_images=True),
    ],
    other_paths=["/v1/messages/*"],
    error=AnthropicError,
    frame=named_event,
    key_header="x-api-key",
)
