"""The operations that the decoder is written in. Each device implements them its own way.

Batch invariance is a contract here: an implementation that promises it computes each row from that row's
inputs in a fixed order, whatever else is in the batch and however the row's context was chunked.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from upwell_engine.kernels.adapters import Adapted, AdapterTable
from upwell_engine.kernels.quantization import Matrix

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Packed = Any
"""Weights in whatever form the kernels that packed them read fastest."""


@dataclass(frozen=True)
class Batch:
    """One step's tokens, flat, as int32 tensors. T tokens belong to S sequences, and R of them need logits.

    ids            a0 a1 a2 | b7 | c4 c5
    query_offsets  0          3    4      6
    context_lengths       3    8       6
    """

    ids: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T] page * page_size + offset where the token's K and V go; -1 for padding
    query_offsets: Tensor  # [S + 1]
    context_lengths: Tensor  # [S] including this step's tokens
    page_table: Tensor  # [S, widest]; entries past a sequence's pages are others', or 0
    logit_rows: Tensor  # [R] ascending; may be empty
    window_slots: Tensor | None = None
    window_table: Tensor | None = None
    """For layers with a window, if they have a pool of their own. Pages behind the window are others'."""
    state_reads: Tensor | None = None  # [S] the slot of each one's recurrent state so far; -1 for zeros
    state_writes: Tensor | None = None  # [T] the slot that receives the state after the token; -1 for none
    """No slot is written twice, nor read by one sequence and written by another."""
    adapters: Tensor | None = None  # [T] the slot of each token's LoRA adapter; -1 for none
    logit_adapters: Tensor | None = None  # [R] adapters[logit_rows]
    """Both are None if no token has one."""

    def for_window(self, window: int | None) -> "Batch":
        """With the slots and the table of a layer that has this window."""
        if window is None or self.window_slots is None or self.window_table is None:
            return self
        return replace(self, slots=self.window_slots, page_table=self.window_table)


@dataclass(frozen=True)
class BatchLimits:
    tokens: int
    sequences: int
    pages_per_sequence: int
    has_window_table: bool = False
    has_states: bool = False
    has_adapters: bool = False


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm if there is a bias. Both tensors are float32."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Attention:
    """One layer's attention: its shape, what happens to Q and K first, and its KV pages."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    """A query at position p sees the keys at p - window + 1 to p."""
    rope: Tensor | None
    """float32 [positions, width], cosines then sines. Element i < width / 2 turns with i + width / 2."""
    query_norm: Norm | None
    key_norm: Norm | None
    """Both apply to each head, before the rope."""
    cache: Tensor
    """[pages, 2, kv_heads, page_size, head_dim], K then V. Kernels may reorder the inside of a page.

    Slots past a sequence's context hold stale values of other sequences, which need not be finite.
    """
    cache_scales: tuple[float, float] = (1.0, 1.0)
    """An fp8 cache holds K and V divided by these."""
    value_norm: Norm | None = None
    """Of each head, beside the other two."""
    softcap: float | None = None
    """A scaled score s becomes softcap * tanh(s / softcap)."""
    sinks: Tensor | None = None
    """float32 [heads]: the score of one more key, which every query sees and whose value is zero."""
    stores: bool = True
    """If not, the pages are another layer's, and `rope_and_store` is given Q alone."""
    horizons: Tensor | None = None
    """int32 [T], for one batch: each token sees the keys before this position, which may lie past its own.

    They never fall within a sequence, nor pass its context. A window still starts from the token itself.
    """


class Mixture(NamedTuple):
    """A token passes through the `chosen` experts with the highest scores, each a gated MLP."""

    experts: int
    chosen: int
    activation: Activation
    normalize: bool = True
    """The softmax that weighs their results is over the chosen scores, and otherwise over all."""
    clamp: tuple[float, float] | None = None
    """gpt-oss's (alpha, limit). `experts.clamped_swiglu` then takes the place of activation(gate) * up."""


class ExpertWeights(NamedTuple):
    up: Iterable[Matrix]  # for each expert [2 * channels, hidden], the gate first
    down: Iterable[Matrix]  # for each expert [hidden, channels]
    up_bias: Tensor | None = None  # [experts, 2 * channels]
    down_bias: Tensor | None = None  # [experts, hidden]
    router_bias: Tensor | None = None  # [experts], added to the scores
    scales: Tensor | None = None  # [experts], which multiply the results


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    has_rope: bool
    has_norms: bool
    unturned: int = 0
    has_value_norm: bool = False
    has_softcap: bool = False
    has_sinks: bool = False
    has_horizons: bool = False


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    """A run of them shares a head of Q and K."""
    key_dim: int
    value_dim: int
    taps: int
    """Of the convolution."""

    @property
    def channels(self) -> int:
        """Of Q, K and V."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def matrices_size(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def state_size(self) -> int:
        return self.matrices_size + (self.taps - 1) * self.channels


@dataclass(frozen=True)
class DeltaRule:
    """One Gated DeltaNet layer, and its states. All its tensors are float32."""

    shape: DeltaShape
    convolution: Tensor  # [taps, channels], the oldest input's first
    decay_rates: Tensor  # [value_heads]
    step_biases: Tensor  # [value_heads]; a token decays a matrix by exp(-rate * softplus(step + bias))
    norm: Norm
    """Of each head's output."""
    states: Tensor
    """[slots, state_size]: each head's matrix, then the last inputs. Kernels may reorder a slot's inside."""


class Shapes(NamedTuple):
    """What one rank of a model asks of the kernels, so that they can check themselves on it."""

    hidden_size: int
    vocab_size: int
    norms_have_bias: bool
    activations: set[tuple[int, Activation, bool]]
    """Each one's width of input, its kind, and whether it is gated."""
    attentions: set[HeadShape]
    delta_rules: frozenset[DeltaShape] = frozenset()


@dataclass(frozen=True)
class Draws:
    """How to pick one token from each of R rows of logits. `reference.sample` is the definition."""

    temperature: Tensor  # float32 [R]; 0 is greedy, and the lowest id wins a tie
    top_k: Tensor  # int32 [R]; 0 is off
    top_p: Tensor  # float32 [R]; 1 is off
    min_p: Tensor  # float32 [R]; 0 is off
    keys: Tensor  # int64 [R], made from (seed, position), which keys the row's noise
    all_greedy: bool
    any_filter: bool
    """Known on the host, so that a GPU can skip work without being asked."""


@dataclass(frozen=True)
class Penalties:
    """For P distinct rows of logits. The reference's `penalize` is the definition."""

    rows: Tensor  # int32 [P]
    slots: Tensor  # int32 [P], each one's row of `counts`
    strengths: Tensor  # float32 [P, 3]: repetition, presence and frequency
    counts: Tensor  # int32 [slots, vocabulary]: twice a token's count in the output, plus 1 if in the prompt


Forward = Callable[[Batch], Tensor]
"""Returns float32 logits [R, vocabulary], which the caller may overwrite and may use until its next call."""


class Kernels(Protocol):
    name: str
    device: torch.device
    cache_dtype: torch.dtype

    def pack_linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Packed:
        """Takes a host tensor [outputs, inputs] of any strides, and quantises it if the kernels are set to.

        `weight` maps a file: keep no reference to it, and make no whole float32 copy of it. If `gated`, its
        first half is the gate, and the result is activation(gate) * up, half as wide. A matrix that comes
        quantised is never rounded again.
        """

    def pack_head(self, weight: Matrix, quantize: bool = True) -> Packed:
        """As `pack_linear`, for the output layer, whose `linear` gives float32."""

    def pack_embedding(self, weight: Matrix, tied_head: Packed | None = None) -> Packed:
        """A look-up table [rows, hidden]. `tied_head`, packed from the same weights, may be shared."""

    def pack_experts(self, mixture: Mixture, weights: ExpertWeights) -> Packed:
        """As `pack_linear`. All of `up` have one form but for their `order`, and so do all of `down`."""

    def new_cache(self, shape: tuple[int, ...]) -> Tensor:
        """Zeros of `cache_dtype`, shaped [layers, *Attention.cache]."""

    def new_adapter_table(self, sizes: list[int], inputs: int, gated: bool) -> AdapterTable:
        """An empty one, for a linear layer that joins projections of so many outputs each."""

    def new_adapter_memory(self, size: int) -> Tensor:
        """Bytes on the device."""

    def embed(self, ids: Tensor, table: Packed) -> Tensor:
        """[T] to [T, hidden]."""

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """Returns norm(x + residual) and x + residual."""

    def add_scale(
        self, x: Tensor, residual: Tensor | None, factor: float = 1.0, softcap: float | None = None
    ) -> Tensor:
        """(x + residual) * factor, in x's type, and capped as `Attention.softcap` says."""

    def linear(self, x: Tensor, weights: Packed, adapted: Adapted | None = None) -> Tensor:
        """[T, inputs] to [T, outputs], with the bias and activation that were packed.

        Each row's adapter is added before the activation. A row with none is the same as without `adapted`.
        """

    def experts(self, x: Tensor, scores: Tensor, experts: Packed, shared: Tensor | None = None) -> Tensor:
        """Routes each row of x [T, hidden] by its `scores`, and sums its experts' weighted results.

        The first columns of `scores` are the experts', and the lowest wins a tie. `shared` [T, hidden] is
        added too, times the sigmoid of the next column.
        """

    def join(self, left: Tensor, right: Tensor, multiply: bool) -> Tensor:
        """Their columns side by side, or their product."""

    def rope_and_store(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        """Norms and turns Q and K, writes K and V to their slots, and returns Q for `attend`.

        `qkv` is [T, (heads + 2 * kv_heads) * head_dim] and may be overwritten.
        """

    def attend(self, query: Tensor, attention: Attention, batch: Batch) -> Tensor:
        """Causal attention over the pages, to [T, heads * head_dim].

        A sequence may read pages that another one of the same batch has just written.
        """

    def delta_rule(self, qkvz: Tensor, gates: Tensor, rule: DeltaRule, batch: Batch) -> Tensor:
        """Convolves Q, K and V, runs the gated delta rule on them, and norms the result and gates it by Z.

        `gates` is [T, 2 * value_heads], the logits of how strongly each head writes, then its steps. Reads
        and writes the states that `batch` names, and returns [T, value_heads * value_dim].
        """

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """x * sigmoid(gates)."""

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """x[rows]."""

    def accelerate(self, forward: Forward, limits: BatchLimits) -> Forward:
        """An equal of `forward` without its Python cost, as a CUDA graph is. May be `forward` itself.

        `forward` makes the same kernel calls for every batch, and touches tensors only through them.
        """

    def prebuild(self, calls: Callable[[Tensor, Any], Tensor], width: int) -> Callable[..., Tensor]:
        """An equal of `calls(x, batch)` that is cheap to call, for a pass that runs Python between its calls.

        `calls` takes [T, width], and touches tensors only through the kernels. Its equal takes [..., width],
        and needs no batch if `calls` uses none.
        """

    def penalize(self, logits: Tensor, penalties: Penalties) -> None:
        """In place."""

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """Sets logits[rows[i], t] to -inf unless bit t % 8 of the byte allowed[i, t // 8] is set."""

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """float32 [R, vocabulary] to int32 [R], with no wait for the device. Leaves `logits` as they are.

        The result is a valid token id even if a row holds NaN or nothing but -inf.
        """
