"""What an engine says of itself."""

from dataclasses import dataclass, field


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
    max_num_batched_tokens: int
    """A step's budget while streams run."""
    vocab_size: int
    eos_token_ids: list[int]
    warnings: list[str]
    """What the operator should hear at start-up, such as that the slow reference path is in use."""
    fallbacks: list[str]
    """Fast parts that failed the start-up self-check and were replaced by the reference."""
    path: str = "native"
    """Or `transformers`, or `transformers-cache`."""
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    """The checkpoint's, which apply where a request gives none."""
    capabilities: list[str] = field(default_factory=list)
    """`tools` and `thinking`, where the chat template has them, and `vision` if it reads images."""
    adapters: dict[str, str] = field(default_factory=dict)
    """The digest of each LoRA adapter's weights, by its name. `revision` does not cover them."""
