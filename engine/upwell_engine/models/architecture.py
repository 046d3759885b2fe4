"""What a decoder is made from: its family's parts and tensor names, and the numbers of its config."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from upwell_engine.kernels.interface import Activation


@dataclass(frozen=True)
class Family:
    """Names lack `.weight` or `.bias`."""

    root: str
    """A prefix that some checkpoints put before every name but the head's."""
    tokens: str
    positions: str | None
    layer: str
    attention_norm: str
    attention: Callable[["Architecture", int], Any]
    """Makes a layer's part, by its index. It has the `mix`, `output` and `cache_spec` of `SelfAttention`."""
    mlp_norm: str
    mlp: Callable[["Architecture", int], Callable[[Tensor], Tensor]]
    final_norm: str
    options: tuple[str, ...] = ()
    """Those of the config that its parts follow, and that would otherwise be refused."""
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
    """As transformers reads it, for what only one part needs."""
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
    """These two have one entry per layer."""
    rope_frequencies: Tensor | None
    rope_gain: float
    eos_token_ids: frozenset[int]

    @property
    def layers(self) -> int:
        return len(self.windows)
