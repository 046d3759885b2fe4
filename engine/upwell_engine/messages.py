"""The plain data that goes into and comes out of the engine."""

from dataclasses import dataclass

from upwell_engine.sampling_params import SamplingParams


@dataclass(slots=True)
class Request:
    id: str
    prompt: str | list[int]
    params: SamplingParams


@dataclass(slots=True)
class Logprob:
    """One token's log-probability under the model, before any penalty, temperature or filter."""

    token_id: int
    logprob: float
    rank: int
    token_bytes: bytes

    @property
    def decoded_token(self) -> str:
        return self.token_bytes.decode(errors="replace")


Logprobs = list[Logprob]
"""One position: the token that stands there, then the most likely others in rank order."""


@dataclass(slots=True)
class Delta:
    """What one choice of a request gained since its previous delta."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    """Set on a choice's last delta: `stop`, `length` or `content_filter`."""
    last: bool = False
    """No delta of this request follows."""
    logprobs: list[Logprobs] | None = None
    cumulative_logprob: float | None = None
    score: float | None = None
    """A beam's cumulative logprob after the length penalty."""
    prompt_logprobs: list[Logprobs | None] | None = None
    """On the request's first delta only. The prompt's first token has none."""


@dataclass(slots=True)
class Failure:
    """Ends a request that the engine had accepted. `code` is an EngineError's."""

    request_id: str
    code: str
    message: str


@dataclass(slots=True)
class Stats:
    """Counters run from the engine's start; the rest is its state now."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_cache_hit_tokens: int = 0
    preemptions: int = 0
    active_requests: int = 0
    waiting_requests: int = 0
    kv_blocks_used: int = 0
    kv_blocks_total: int = 0
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0


@dataclass(slots=True)
class EngineInfo:
    model: str
    """The served name."""
    revision: str
    """Changes whenever the weights, or a setting that alters answers, do."""
    architecture: str
    device: str
    kernels: str
    """Such as `avx2`, `triton` or `reference`."""
    dtype: str
    quantization: str | None
    max_model_len: int
    max_num_seqs: int
    vocab_size: int
    eos_token_ids: list[int]
    warnings: list[str]
    """What the operator should hear at start-up, such as that the slow reference path is in use."""
    fallbacks: list[str]
    """Fast parts that failed the start-up self-check and were replaced by the reference."""
