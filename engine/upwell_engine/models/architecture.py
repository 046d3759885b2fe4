"""What a decoder is made from: its family's parts and tensor names, and the numbers of its config."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from upwell_engine.kernels.interface import Activation
from upwell_engine.models.rope import Rope
from upwell_engine.models.vision.config import Vision


@dataclass(frozen=True)
class Family:
    """Names lack `.weight` or `.bias`."""

    fields: Callable[[Any], dict[str, Any]]
    """Reads transformers' config into the fields of `Architecture` that families spell differently."""
    root: str
    """A prefix that some checkpoints put before every name but the head's."""
    tokens: str
    positions: str | None
    layer: str
    block: Callable[["Architecture", int], Any]
    """Makes a `DecoderLayer`, by its index."""
    attention_norm: str
    attention: Callable[["Architecture", int], Any]
    """Makes a layer's part, by its index. It has the `mix`, `output` and `cache_spec` of `SelfAttention`."""
    mlp_norm: str
    mlp: Callable[["Architecture", int], Any]
    final_norm: str
    options: tuple[str, ...] = ()
    """Those of the config, or of its rope, that its parts follow, and that would otherwise be refused."""
    norms_have_bias: bool = False
    inputs_first: bool = False
    """The layers' matrices are stored [inputs, outputs]."""
    head_bears_int8: bool = True
    """GPT-2's final norm leaves a few huge channels, which magnify any rounding in the head."""


@dataclass(frozen=True)
class Architecture:
    name: str
    family: Family
    config: Any
    """The text model's, as transformers reads it, for what only one part needs."""
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    activation: Activation
    norm_eps: float
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    tied_head: bool
    windows: tuple[int | None, ...]
    attention_scales: tuple[float, ...]
    ropes: tuple[Rope | None, ...]
    """These three have one entry per layer."""
    eos_token_ids: frozenset[int]
    by_layer: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The fields that some layers have their own values of, such as `head_dim`."""
    norm_offset: float = 0.0
    """Added to each norm's stored weight."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """The hidden state is held times this. The norms that read it give the same for any scale."""
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    attention_softcap: float | None = None
    unused: tuple[str, ...] = ()
    """Prefixes of the tensors that serving text has no need of, such as a vision tower's."""
    vision: Vision | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def short_context(self) -> int | None:
        """With LongRoPE, the longest context that short prompts lose nothing by."""
        shorts = [rope.short[0] for rope in self.ropes if rope and rope.short]
        return min((short for short in shorts if short < self.context), default=None)

    def at(self, index: int) -> "Architecture":
        """As one layer sees it."""
        return replace(self, **self.by_layer.get(index, {}))
