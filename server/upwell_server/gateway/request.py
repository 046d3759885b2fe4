"""The one request that every dialect is translated to."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True, kw_only=True)
class GenerationRequest:
    model: str | None
    """None is the first server's LLM."""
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

    def __post_init__(self) -> None:
        # The dialects allow a top_p of 0, which leaves only the likeliest token.
        if self.sampling.get("top_p") == 0:
            self.sampling = self.sampling | {"top_p": 1.0, "temperature": 0.0}

    @property
    def repeatable(self) -> bool:
        sampling = self.sampling
        is_greedy = sampling.get("temperature") == 0 or sampling.get("top_k") == 1
        return self.session_id is None and (is_greedy or sampling.get("seed") is not None)
