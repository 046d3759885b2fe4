"""The kernels in plain PyTorch: the definition that the fast ones are tested against, on any device."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.kernels.adapters import Adapted, AdapterTable, add_adapters
from upwell_engine.kernels.delta_rule import delta_rule
from upwell_engine.kernels.experts import Stacked, StackedExperts, clamped_swiglu, mix
from upwell_engine.kernels.interface import (
    Activation,
    Attention,
    Batch,
    BatchLimits,
    DeltaRule,
    Draws,
    ExpertWeights,
    Forward,
    Mixture,
    Norm,
    Penalties,
)
from upwell_engine.kernels.memory import zeros_on_demand
from upwell_engine.kernels.quantization import Matrix, Quantized, quantize

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
# Weights stay in their stored type and are widened this many at a time, which bounds the memory it takes.
WIDEN_AT_ONCE = 1 << 20
ADAPTER_GROUP = 64


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False
    float32_output: bool = False


class ReferenceKernels:
    name = "reference"

    def __init__(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        cache_dtype: torch.dtype | None = None,
        quantization: str | None = None,
    ) -> None:
        """`dtype` is the activations' type."""
        self.device = torch.device(device)
        self.dtype = dtype
        self.cache_dtype = cache_dtype or dtype
        self.quantization = quantization

    def _place(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def _store(self, weight: Matrix, quantization: str | None) -> Matrix:
        if isinstance(weight, Quantized):
            return weight.moved(self._place)
        return quantize(weight, quantization, self.device) if quantization else self._place(weight)

    def pack_linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Linear:
        placed_bias = None if bias is None else self._place(bias).to(self.dtype)
        return Linear(self._store(weight, self.quantization), placed_bias, activation, gated)

    def pack_head(self, weight: Matrix, quantize: bool = True) -> Linear:
        # Four bits cost far more accuracy here than in any other layer.
        return Linear(
            self._store(weight, "int8" if quantize and self.quantization else None), float32_output=True
        )

    def pack_embedding(self, weight: Matrix, tied_head: Linear | None = None) -> Matrix:
        return self._store(weight, None) if tied_head is None else tied_head.weight

    def pack_experts(self, mixture: Mixture, weights: ExpertWeights) -> StackedExperts:
        def placed(vector: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor | None:
            return None if vector is None else self._place(vector).to(dtype)

        def side(matrices: Iterable[Matrix], bias: Tensor | None) -> Stacked:
            stored = (self._store(each, self.quantization) for each in matrices)
            return Stacked.of(stored, mixture.experts, placed(bias, self.dtype))

        up, down = side(weights.up, weights.up_bias), side(weights.down, weights.down_bias)
        return StackedExperts(mixture, up, down, placed(weights.router_bias), placed(weights.scales))

    def new_cache(self, shape: tuple[int, ...]) -> Tensor:
        return zeros_on_demand(shape, self.cache_dtype, self.device)

    def new_adapter_table(self, sizes: list[int], inputs: int, gated: bool) -> AdapterTable:
        return AdapterTable(sizes, inputs, gated, ADAPTER_GROUP, self.dtype, self.device)

    def new_adapter_memory(self, size: int) -> Tensor:
        return zeros_on_demand((size,), torch.uint8, self.device)

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        return table[ids.long()].to(self.dtype)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return normalize(total, norm), total

    def add_scale(
        self, x: Tensor, residual: Tensor | None, factor: float = 1.0, softcap: float | None = None
    ) -> Tensor:
        y, largest = (x.float() if residual is None else x.float() + residual), torch.finfo(x.dtype).max
        if softcap:
            return (y * (factor / softcap)).tanh_().mul_(softcap).to(x.dtype)
        return (y * factor).clamp_(-largest, largest).to(x.dtype)

    def linear(self, x: Tensor, weights: Linear, adapted: Adapted | None = None) -> Tensor:
        outputs, inputs = weights.weight.shape
        ready = isinstance(weights.weight, Tensor) and weights.weight.dtype == x.dtype
        stride = outputs if ready else max(1, WIDEN_AT_ONCE // inputs)
        parts = [F.linear(x, weights.weight[i : i + stride].to(x.dtype)) for i in range(0, outputs, stride)]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if weights.bias is not None:
            y = y + weights.bias
        if adapted:
            add_adapters(x, y, adapted)
        if weights.activation:
            y = self.activate(y, weights.activation, weights.gated)
        return y.float() if weights.float32_output else y

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[activation](x)
        gate, up = x.chunk(2, dim=1)
        return ACTIVATIONS[activation](gate) * up

    def experts(
        self, x: Tensor, scores: Tensor, experts: StackedExperts, shared: Tensor | None = None
    ) -> Tensor:
        clamp, activation = experts.mixture.clamp, experts.mixture.activation

        def run(rows: Tensor, index: int) -> Tensor:
            both = self.linear(rows, Linear(*experts.up.expert(index)))
            gated = clamped_swiglu(both, *clamp) if clamp else self.activate(both, activation, True)
            return self.linear(gated, Linear(*experts.down.expert(index)))

        return mix(x, scores, experts, shared, run)

    def join(self, left: Tensor, right: Tensor, multiply: bool) -> Tensor:
        if not multiply:
            return torch.cat([left, right], dim=1)
        largest = torch.finfo(left.dtype).max
        return (left * right).clamp_(-largest, largest)

    def rope_and_store(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        batch = batch.for_window(attention.window)
        heads = qkv.view(len(qkv), -1, attention.head_dim)
        parts = heads.split([attention.heads, *[attention.kv_heads * attention.stores] * 2], dim=1)
        norms = attention.query_norm, attention.key_norm, attention.value_norm
        query, key, value = (normalize(x, norm) if norm else x for x, norm in zip(parts, norms, strict=True))
        if attention.rope is not None:
            cos, sin = attention.rope[batch.positions.long(), None].chunk(2, dim=2)
            query, key = _turn(query, cos, sin), _turn(key, cos, sin)
        if not attention.stores:
            return query.flatten(1)
        real = batch.slots >= 0
        slots, page_size = batch.slots[real].long(), attention.cache.shape[3]
        dtype, (key_scale, value_scale) = attention.cache.dtype, attention.cache_scales
        stored = torch.stack([key.float() / key_scale, value.float() / value_scale], dim=1)[real]
        stored = stored.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
        # As bytes, because PyTorch cannot index fp8 on every device.
        attention.cache.view(torch.uint8)[slots // page_size, :, :, slots % page_size] = stored.view(
            torch.uint8
        )
        return query.flatten(1)

    def attend(self, query: Tensor, attention: Attention, batch: Batch) -> Tensor:
        batch = batch.for_window(attention.window)
        output = query.new_zeros(query.shape)
        offsets, page_size = batch.query_offsets.tolist(), attention.cache.shape[3]
        for index, length in enumerate(batch.context_lengths.tolist()):
            start, end = offsets[index], offsets[index + 1]
            if start == end or length == 0:
                continue
            first = max(0, length - (end - start) - (attention.window or length) + 1) // page_size
            page_ids = batch.page_table[index, first : -(-length // page_size)].long()
            pages = attention.cache.view(torch.uint8)[page_ids].view(attention.cache.dtype).float()
            key, value = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : length - first * page_size]
            keys_at = torch.arange(first * page_size, length, device=self.device)
            distance = keys_at[start - end :, None] - keys_at
            reached = (
                distance >= 0 if attention.horizons is None else keys_at < attention.horizons[start:end, None]
            )
            visible = reached & (distance < (attention.window or length))
            heads = query[start:end].unflatten(1, (attention.heads, -1)).transpose(0, 1).float()
            mixed = _mix(heads, key, value, visible, attention)
            output[start:end] = mixed.transpose(0, 1).flatten(1) * attention.cache_scales[1]
        return output

    def delta_rule(self, qkvz: Tensor, gates: Tensor, rule: DeltaRule, batch: Batch) -> Tensor:
        return delta_rule(qkvz, gates, rule, batch)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def accelerate(self, forward: Forward, limits: BatchLimits) -> Forward:
        return forward

    def prebuild(self, calls: Callable[[Tensor, Batch | None], Tensor], width: int) -> Callable[..., Tensor]:
        def on_any_shape(x: Tensor, batch: Batch | None = None) -> Tensor:
            y = calls(x.reshape(-1, width).contiguous(), batch)
            return y.view(*x.shape[:-1], y.shape[1])

        return on_any_shape

    def penalize(self, logits: Tensor, penalties: Penalties) -> None:
        values, counts = logits[penalties.rows], penalties.counts[penalties.slots]
        repetition, presence, frequency = penalties.strengths.split(1, dim=1)
        repeated = torch.where(values > 0, values / repetition, values * repetition)
        fines = torch.where(counts > 1, presence + frequency * (counts >> 1), 0)
        logits[penalties.rows] = torch.where(counts > 0, repeated - fines, values)

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        bits = allowed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self.device) & 1
        logits[rows] = logits[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sample(logits, draws)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    shape = x.shape[-1:]
    if norm.bias is None:
        return F.rms_norm(x.float(), shape, norm.weight, norm.eps).to(x.dtype)
    return F.layer_norm(x.float(), shape, norm.weight, norm.bias, norm.eps).to(x.dtype)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = x.float().tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2).to(x.dtype)


def _mix(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, attention: Attention) -> Tensor:
    """Each of the first three is [heads, tokens, head_dim]."""
    scale = attention.scale * attention.cache_scales[0]
    if attention.softcap is None and attention.sinks is None:
        return F.scaled_dot_product_attention(
            query[None], key[None], value[None], visible, scale=scale, enable_gqa=True
        )[0]
    scores = query.unflatten(0, (len(key), -1)) @ key[:, None].mT * scale
    if attention.softcap:
        scores = attention.softcap * (scores / attention.softcap).tanh()
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(dim=3, keepdim=True)
    if attention.sinks is not None:
        total = total.logaddexp(attention.sinks.view(len(key), -1, 1, 1))
    return ((scores - total).exp() @ value[:, None]).flatten(0, 1)


def sample(logits: Tensor, draws: Draws) -> Tensor:
    """Gumbel-max over the tokens that pass top-k, then top-p, then min-p. Ties at a cut all pass."""
    best = logits.argmax(dim=1)
    if draws.all_greedy:
        return best.int()
    greedy = draws.temperature == 0
    scores = (logits - logits.amax(dim=1, keepdim=True)) / draws.temperature.masked_fill(greedy, 1)[:, None]
    if draws.any_filter:
        scores = scores.masked_fill(scores < _lowest_passing(scores, draws), -torch.inf)
    drawn = (scores + gumbel_noise(draws.keys, logits.shape[1])).argmax(dim=1)
    return torch.where(greedy, best, drawn).int()


def _lowest_passing(scores: Tensor, draws: Draws) -> Tensor:
    vocabulary = scores.shape[1]
    ranked = scores.sort(dim=1, descending=True).values
    top_k = draws.top_k.masked_fill(draws.top_k == 0, vocabulary).clamp(max=vocabulary).long()
    kth = ranked.gather(1, top_k[:, None] - 1)
    mass = ranked.masked_fill(ranked < kth, -torch.inf).exp().cumsum(dim=1)
    last = (mass < draws.top_p[:, None] * mass[:, -1:]).sum(dim=1, keepdim=True).clamp(max=vocabulary - 1)
    nucleus = ranked.gather(1, last).masked_fill(draws.top_p[:, None] >= 1, -torch.inf)
    return torch.maximum(torch.maximum(kth, nucleus), draws.min_p.log()[:, None])


def gumbel_noise(keys: Tensor, vocabulary: int) -> Tensor:
    """[R, vocabulary] of noise that depends on the row's key and the token, and on nothing else."""
    low, high = (keys & 0xFFFFFFFF)[:, None], ((keys >> 32) & 0xFFFFFFFF)[:, None]
    bits = _mix32(_mix32(torch.arange(vocabulary, device=keys.device) ^ low) ^ high)
    uniform = ((bits >> 9).float() + 0.5) / (1 << 23)
    return -torch.log(-torch.log(uniform))


def _mix32(x: Tensor) -> Tensor:
    """A 32-bit xorshift-multiply hash. Its factors are under 2**31, so int64 never overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)
