"""The engine's request, with what a gateway needs to route it. Every dialect translates to this."""

import secrets
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from upwell_engine.chat.messages import Chat, image_urls
from upwell_engine.request import Request, SamplingParams, new_id

SCHEDULING = ("tenant", "global_priority", "timeout")
"""The sampling parameters that no body can set. They change no answer."""


@dataclass(slots=True)
class RequestContext:
    """What the generations of one HTTP request or batch row share, whatever its dialect."""

    sampling: dict[str, Any] = field(default_factory=dict)
    """The operator's parameters. They override a dialect's defaults, and a body overrides them."""
    caller: str = ""
    """The digest of the API key, or empty."""
    user: str | None = None
    """From the header, for dialects that have no field for it."""
    nonce: str = field(default_factory=lambda: secrets.token_hex(12))
    variant: str | None = None
    """The first that answered."""


CONTEXT: ContextVar[RequestContext] = ContextVar("context")


def current_context() -> RequestContext:
    return CONTEXT.get(None) or RequestContext()


def sampling_params(given: dict[str, Any], max_tokens: int | None = None) -> SamplingParams:
    """`max_tokens` is the dialect's default."""
    sampling = {"max_tokens": max_tokens} | current_context().sampling | given
    # The dialects allow a top_p of 0, which leaves only the likeliest token.
    if sampling.get("top_p") == 0:
        sampling |= {"top_p": 1.0, "temperature": 0.0}
    return SamplingParams.from_dict(sampling)


@dataclass(kw_only=True)
class ApiRequest(Request):
    id: str = field(default_factory=new_id)
    model: str | None = None
    """None is the first route's, or the first server's."""
    user: str | None = None
    """The caller's own name for its end user."""
    session_id: str | None = None
    stream: bool = False
    context: RequestContext = field(default_factory=current_context)
    variant: str | None = None
    """Set once one variant's tokenizer has been used for it. It can then go to no other."""
    engine: dict[str, Any] = field(default_factory=dict)
    """The `EngineInfo` of the server that answers it, from the first chunk on."""

    @property
    def has_images(self) -> bool:
        return any(image_urls(self.prompt.messages) if isinstance(self.prompt, Chat) else self.images)

    @property
    def repeatable(self) -> bool:
        is_greedy = self.params.temperature == 0 or self.params.top_k == 1
        return self.session_id is None and (is_greedy or self.params.seed is not None)
