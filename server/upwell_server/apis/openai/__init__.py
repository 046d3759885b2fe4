"""OpenAI's dialect, under /v1. Batch jobs run their rows through the same routes."""

from pydantic import BaseModel

from upwell_server.apis.common.dialect import Dialect, Route, named_event
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.openai import chat, completions, embeddings, models, responses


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


DIALECT = Dialect(
    "OpenAI",
    [
        Route("POST", "/v1/chat/completions", chat.chat_completion, may_stream=True, takes_images=True),
        Route("POST", "/v1/completions", completions.completion, may_stream=True),
        Route("POST", "/v1/responses", responses.create_response, may_stream=True, takes_images=True),
        Route("POST", "/v1/embeddings", embeddings.embeddings),
        Route("GET", "/v1/models", models.list_models),
        Route("GET", "/v1/models/{model:path}", models.describe_model),
    ],
    other_paths=["/v1/*"],
    error=OpenAIError,
    frame=named_event,
    # Anthropic's clients list models here too.
    key_header="x-api-key",
)
