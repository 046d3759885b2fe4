"""The one request that every dialect is translated to."""

import secrets
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

KEYLESS_TENANT = "anonymous"
SCHEDULING = ("tenant", "global_priority")
"""The sampling parameters that the gateway alone sets. They change no answer."""


@dataclass(slots=True)
class RequestContext:
    """What the generations of one HTTP request share, whatever its dialect."""

    user: str | None = None
    """From the header, for dialects that have no field for it."""
    nonce: str = field(default_factory=lambda: secrets.token_hex(12))
    variant: str | None = None
    """The first that answered."""
    global_priority: bool = False


CONTEXT: ContextVar[RequestContext] = ContextVar("context")


@dataclass(slots=True, kw_only=True)
class GenerationRequest:
    model: str | None
    """None is the first route's, or the first server's."""
    caller: str
    """The digest of the API key, or empty."""
    user: str | None = None
    """The caller's own name for its end user."""
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    session_id: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    """The fields of `SamplingParams`."""
    stream: bool = False
    context: RequestContext = field(default_factory=lambda: CONTEXT.get(None) or RequestContext())
    variant: str | None = None
    """Set once one variant's tokenizer has been used for it. It can then go to no other."""
    engine: dict[str, Any] = field(default_factory=dict)
    """The `EngineInfo` of the server that answers it, from the first chunk on."""

    def __post_init__(self) -> None:
        self.sampling = self.sampling | {
            "tenant": self.caller or KEYLESS_TENANT,
            "global_priority": self.context.global_priority,
        }
        # The dialects allow a top_p of 0, which leaves only the likeliest token.
        if self.sampling.get("top_p") == 0:
            self.sampling = self.sampling | {"top_p": 1.0, "temperature": 0.0}

    @property
    def repeatable(self) -> bool:
        sampling = self.sampling
        is_greedy = sampling.get("temperature") == 0 or sampling.get("top_k") == 1
        return self.session_id is None and (is_greedy or sampling.get("seed") is not None)
