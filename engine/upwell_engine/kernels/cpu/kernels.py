"""The `Kernels` interface on the native library. Activations are float32."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from upwell_engine.kernels.adapters import SLOTS, Adapted, AdapterTable
from upwell_engine.kernels.cpu import calls
from upwell_engine.kernels.cpu.buffers import Arena, huge_zeros
from upwell_engine.kernels.cpu.library import Library, load_library
from upwell_engine.kernels.cpu.logits import mask, penalize
from upwell_engine.kernels.cpu.prebuilt import NativeBatches, Prebuilt
from upwell_engine.kernels.cpu.recording import Immediate, Recording, dense
from upwell_engine.kernels.cpu.self_check import first_difference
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
)
from upwell_engine.kernels.memory import zeros_on_demand
from upwell_engine.kernels.quantization import Matrix, Quantized

# A larger step is recorded again when one comes, so a huge token budget reserves nothing until it is used.
FIRST_CAPACITY = 2048
PAGE_MULTIPLE = 16
ADAPTER_GROUP = 16

Panels = calls.Weights | calls.Grouped

logger = logging.getLogger(__name__)


class CpuKernels:
    """Batch invariant: a row's bits do not depend on its batch, its chunking or the number of threads."""

    device = torch.device("cpu")

    def __init__(
        self,
        cache_dtype: torch.dtype | None = None,
        quantization: str | None = None,
        library: Library | None = None,
    ) -> None:
        self._library = library or checked_library()
        self.name = self._library.name
        # AMX attends only in bfloat16.
        self.cache_dtype = cache_dtype or (torch.bfloat16 if self.name == "amx" else torch.float16)
        if self.cache_dtype not in calls.TYPES:
            raise ValueError(f"a KV cache on a CPU is float32, float16 or bfloat16, not {self.cache_dtype}")
        if quantization not in (None, "int8", "int4"):
            raise ValueError(f"quantization must be int8 or int4, not {quantization!r}")
        self.quantization = quantization
        self._arena = Arena()
        self._immediate = Immediate(self._library)
        self._batches = NativeBatches(self._library)
        self._mode: Immediate | Recording = self._immediate

    def _pack(self, weight: Matrix, quantization: str | None, gated: bool = False, **epilogue: Any) -> Panels:
        rows, inputs = weight.shape
        packed = calls.Weights(outputs=rows // (1 + gated), inputs=inputs, gated=gated, **epilogue)
        if isinstance(weight, Quantized):
            return self._pack_grouped(weight, packed)
        if weight.dtype not in calls.TYPES:
            raise ValueError(f"weights must be float32, float16 or bfloat16, not {weight.dtype}")
        # A float32 cache is the way to ask for float32's accuracy.
        rounds = weight.dtype == torch.bfloat16 and self.cache_dtype != torch.float32
        packed.update(type=calls.TYPES[quantization or ("rounding bfloat16" if rounds else weight.dtype)])
        packed.update(data=self._arena.take(self._library.packed_bytes(packed)))
        self._immediate.submit(
            calls.Pack(
                weights=packed,
                source=weight,
                source_type=calls.TYPES[weight.dtype],
                row_stride=weight.stride(0),
                column_stride=weight.stride(1),
            )
        )
        return packed

    def _pack_grouped(self, weight: Quantized, weights: calls.Weights) -> calls.Grouped:
        weight.check()
        weights.update(type=calls.TYPES[weight.scales.dtype])
        packed = calls.Grouped(
            layer=weights,
            bits=weight.bits,
            group=weight.group,
            block=weight.block,
            has_offsets=weight.offsets is not None,
            has_multipliers=weight.multipliers is not None,
            has_zeros=weight.zeros is not None,
            is_float4=weight.float4,
            order=None if weight.order is None else weight.order.to(torch.int32, copy=True).contiguous(),
        )
        weights.update(data=self._arena.take(self._library.grouped_bytes(packed)))
        packed.update(layer=weights)
        arrays = {name: array.contiguous() for name, array in weight.arrays.items()}
        self._immediate.submit(calls.PackGrouped(matrix=packed, **arrays))
        return packed

    def pack_linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Panels:
        if bias is not None:
            bias = _shaped("a bias", bias, weight.shape[0]).clone()
        return self._pack(
            weight, self.quantization, gated, activation=calls.ACTIVATIONS[activation], bias=bias
        )

    def pack_head(self, weight: Matrix, quantize: bool = True) -> Panels:
        # Four bits cost far more accuracy here than in any other layer.
        return self._pack(weight, "int8" if quantize and self.quantization else None)

    def pack_embedding(self, weight: Matrix, tied_head: Panels | None = None) -> Panels:
        return self._pack(weight, None) if tied_head is None else tied_head

    def pack_experts(self, mixture: Mixture, weights: ExpertWeights) -> calls.Mixture:
        count, (alpha, limit) = mixture.experts, mixture.clamp or (0, 0)

        def side(matrices: Iterable[Matrix], biases: Tensor | None) -> Any:
            pairs = zip(matrices, [None] * count if biases is None else biases, strict=True)
            packed = (self.pack_linear(*pair) for pair in pairs)
            kept = [each if isinstance(each, calls.Grouped) else calls.Grouped(layer=each) for each in packed]
            array: Any = (calls.Grouped * count)(*kept)
            array.referents = kept
            return array

        def vector(name: str, values: Tensor | None) -> Tensor | None:
            return None if values is None else _shaped(name, values, count).clone()

        up, down = side(weights.up, weights.up_bias), side(weights.down, weights.down_bias)
        hidden, channels = down[0].layer.outputs, down[0].layer.inputs
        shapes = [{(each.layer.outputs, each.layer.inputs) for each in array} for array in (up, down)]
        if shapes != [{(2 * channels, hidden)}, {(hidden, channels)}] or not 0 < mixture.chosen <= count:
            raise ValueError(f"experts of the shapes {shapes} do not make {mixture}")
        return calls.Mixture(
            count=count,
            chosen=mixture.chosen,
            normalize=mixture.normalize,
            activation=calls.ACTIVATIONS[mixture.activation],
            alpha=alpha,
            limit=limit,
            up=up,
            down=down,
            router_bias=vector("a router's bias", weights.router_bias),
            scales=vector("the experts' scales", weights.scales),
        )

    def new_cache(self, shape: tuple[int, ...]) -> Tensor:
        # In huge pages, the first token would make 2 MB of every layer resident.
        return zeros_on_demand(shape, self.cache_dtype, self.device)

    def new_adapter_table(self, sizes: list[int], inputs: int, gated: bool) -> AdapterTable:
        # Decoding with many adapters is bound by reading them.
        floats = torch.float32 if self.cache_dtype == torch.float32 else torch.float16
        dtype = torch.int8 if self.quantization else floats
        return AdapterTable(sizes, inputs, gated, ADAPTER_GROUP, dtype, self.device)

    def new_adapter_memory(self, size: int) -> Tensor:
        return huge_zeros((size,), torch.uint8)

    def embed(self, ids: Tensor, table: Panels) -> Tensor:
        rows = self._mode.indices(ids)
        result, y = self._mode.output(rows, _sizes(table).inputs)
        kernel = calls.EmbedGrouped if isinstance(table, calls.Grouped) else calls.Embed
        self._mode.submit(kernel(rows=rows, table=table, y=y))
        return result

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        rows, source = self._mode.input(x)
        width = x.shape[1]
        normed, y = self._mode.output(rows, width)
        summed, total = self._mode.output(rows, width)
        call = calls.AddNorm(rows=rows, norm=_norm(norm, width), width=width, x=source, y=y, total=total)
        if residual is not None:
            _require_shape("a residual", residual, *x.shape)
            call.update(residual=self._mode.input(residual)[1])
        self._mode.submit(call)
        return normed, summed

    def add_scale(
        self, x: Tensor, residual: Tensor | None, factor: float = 1.0, softcap: float | None = None
    ) -> Tensor:
        rows, source = self._mode.input(x)
        result, y = self._mode.output(rows, x.shape[1])
        call = calls.AddScale(rows=rows, width=x.shape[1], factor=factor, softcap=softcap or 0, x=source, y=y)
        if residual is not None:
            _require_shape("a residual", residual, *x.shape)
            call.update(residual=self._mode.input(residual)[1])
        self._mode.submit(call)
        return result

    def linear(self, x: Tensor, weights: Panels, adapted: Adapted | None = None) -> Tensor:
        sizes = _sizes(weights)
        _require_shape("a linear layer's input", x, len(x), sizes.inputs)
        rows, source = self._mode.input(x)
        result, y = self._mode.output(rows, sizes.outputs)
        kernel = calls.LinearGrouped if isinstance(weights, calls.Grouped) else calls.Linear
        call = kernel(rows=rows, weights=weights, x=source, y=y)
        if adapted:
            table, slots = adapted.table, self._mode.indices(adapted.slots)
            if (table.halves, table.width, table.inputs) != (1 + sizes.gated, sizes.outputs, sizes.inputs):
                raise ValueError("the adapters are for a linear layer of another shape")
            form = {"capacity": SLOTS, "type": calls.TYPES["int8" if self.quantization else table.dtype]}
            call.update(adapters=calls.Adapters(table=table.entries, slots=slots, **form))
        self._mode.submit(call)
        return result

    def experts(
        self, x: Tensor, scores: Tensor, experts: calls.Mixture, shared: Tensor | None = None
    ) -> Tensor:
        hidden, width = experts.up[0].layer.inputs, max(scores.shape[1], experts.count + (shared is not None))
        _require_shape("the experts' input", x, len(x), hidden)
        _require_shape("the router's result", scores, len(x), width)
        rows, source = self._mode.input(x)
        result, y = self._mode.output(rows, hidden)
        call = calls.Experts(mixture=experts, rows=rows, scores_width=width, x=source, y=y)
        call.update(scores=self._mode.input(scores)[1])
        if shared is not None:
            _require_shape("the shared expert's result", shared, *x.shape)
            call.update(shared=self._mode.input(shared)[1])
        self._mode.submit(call)
        return result

    def join(self, left: Tensor, right: Tensor, multiply: bool) -> Tensor:
        _require_shape("a join's right side", right, len(left), (left if multiply else right).shape[1])
        rows, source = self._mode.input(left)
        call = calls.Join(rows=rows, left_width=left.shape[1], right_width=right.shape[1], multiply=multiply)
        result, y = self._mode.output(rows, left.shape[1] + (0 if multiply else right.shape[1]))
        call.update(left=source, right=self._mode.input(right)[1], y=y)
        self._mode.submit(call)
        return result

    def rope_and_store(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        heads = attention.heads + 2 * attention.stores * attention.kv_heads
        _require_shape("qkv", qkv, len(qkv), heads * attention.head_dim)
        return self._use_pages(calls.RopeAndStore, qkv, attention, batch)

    def attend(self, query: Tensor, attention: Attention, batch: Batch) -> Tensor:
        _require_shape("a query", query, len(query), attention.heads * attention.head_dim)
        return self._use_pages(calls.Attend, query, attention, batch)

    def _use_pages(
        self, kernel: type[calls.Arguments], x: Tensor, attention: Attention, batch: Batch
    ) -> Tensor:
        rows, source = self._mode.input(x)
        result, y = self._mode.output(rows, attention.heads * attention.head_dim)
        native = self._mode.batch(batch, rows, attention.window)
        layer = _attention(attention)
        if attention.horizons is not None:
            layer.update(horizons=_shaped("the horizons", attention.horizons, len(x), dtype=torch.int32))
        self._mode.submit(kernel(rows=rows, batch=native, attention=layer, x=source, y=y))
        return result

    def delta_rule(self, qkvz: Tensor, gates: Tensor, rule: DeltaRule, batch: Batch) -> Tensor:
        call, width = _delta_rule(rule), rule.shape.value_heads * rule.shape.value_dim
        _require_shape("qkvz", qkvz, len(qkvz), rule.shape.channels + width)
        _require_shape("the gates", gates, len(qkvz), 2 * rule.shape.value_heads)
        rows, source = self._mode.input(qkvz)
        result, y = self._mode.output(rows, width)
        call.update(rows=rows, batch=self._mode.batch(batch, rows), x=source, y=y)
        call.update(gates=self._mode.input(gates)[1])
        self._mode.submit(call)
        return result

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        _require_shape("the gates", gates, *x.shape)
        (rows, source), width = self._mode.input(x), x.shape[1]
        result, y = self._mode.output(rows, width)
        self._mode.submit(
            calls.SigmoidGate(rows=rows, width=width, x=source, gates=self._mode.input(gates)[1], y=y)
        )
        return result

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        source_rows, source = self._mode.input(x)
        taken = self._mode.indices(rows)
        result, y = self._mode.output(taken, x.shape[1])
        self._mode.submit(
            calls.TakeRows(rows=taken, source_rows=source_rows, width=x.shape[1], x=source, y=y)
        )
        return result

    def accelerate(self, forward: Forward, limits: BatchLimits) -> Forward:
        recording = self._record(forward, min(limits.tokens, FIRST_CAPACITY))

        def replay(batch: Batch) -> Tensor:
            nonlocal recording
            rows = max(batch.ids.numel(), batch.logit_rows.numel())
            if rows > recording.capacity:
                recording = self._record(forward, 2 * rows)
            return recording.replay(batch)

        return replay

    def _record(self, forward: Forward, capacity: int) -> Recording:
        self._mode = recording = Recording(self._library, capacity)
        try:
            recording.finish(forward(recording.stand_in_batch))
        finally:
            self._mode = self._immediate
        return recording

    def prebuild(self, calls: Callable[[Tensor, Any], Tensor], width: int) -> Prebuilt:
        self._mode = prebuilt = Prebuilt(self._library, width, self._batches)
        try:
            prebuilt.finish(calls(prebuilt.example, None))
        finally:
            self._mode = self._immediate
        return prebuilt

    penalize, mask = staticmethod(penalize), staticmethod(mask)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        rows, vocabulary = logits.shape
        tokens = torch.empty(rows, dtype=torch.int32)
        self._immediate.submit(
            calls.Sample(
                rows=rows,
                vocabulary=vocabulary,
                logits=dense(logits, torch.float32),
                temperature=_shaped("temperature", draws.temperature, rows),
                top_k=_shaped("top_k", draws.top_k, rows, dtype=torch.int32),
                top_p=_shaped("top_p", draws.top_p, rows),
                min_p=_shaped("min_p", draws.min_p, rows),
                keys=_shaped("keys", draws.keys, rows, dtype=torch.int64),
                tokens=tokens,
            )
        )
        return tokens


def checked_library() -> Library:
    library = load_library()
    if library.name != "amx":
        return library
    trusted = load_library("avx512")
    if difference := first_difference(*(partial(CpuKernels, library=each) for each in (library, trusted))):
        logger.warning("AMX goes unused, since it differs from %s on %s.", trusted.name, difference)
        return trusted
    return library


def _sizes(packed: Panels) -> calls.Weights:
    return packed.layer if isinstance(packed, calls.Grouped) else packed


def _require_shape(name: str, tensor: Tensor, *shape: int) -> None:
    """The library sees only addresses, so a wrong shape must stop here."""
    if tensor.shape != shape:
        raise ValueError(f"{name} has the shape {list(tensor.shape)}, not {list(shape)}")


def _shaped(name: str, tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    _require_shape(name, tensor, *shape)
    return dense(tensor, dtype)


def _norm(norm: Norm | None, width: int) -> calls.Norm:
    if norm is None:
        return calls.Norm()
    bias = None if norm.bias is None else _shaped("a norm's bias", norm.bias, width)
    return calls.Norm(weight=_shaped("a norm's weight", norm.weight, width), bias=bias, eps=norm.eps)


def _delta_rule(rule: DeltaRule) -> calls.DeltaRule:
    shape, states = rule.shape, rule.states
    _require_shape("the states", states, len(states), shape.state_size)
    if states.dtype != torch.float32 or states.stride(1) != 1 or shape.value_heads % shape.key_heads:
        raise ValueError("states must be rows of float32, and the value heads a multiple of the key heads")
    return calls.DeltaRule(
        **shape._asdict(),
        convolution=_shaped("a convolution", rule.convolution, shape.taps, shape.channels),
        decay_rates=_shaped("the decay rates", rule.decay_rates, shape.value_heads),
        step_biases=_shaped("the step biases", rule.step_biases, shape.value_heads),
        norm=_norm(rule.norm, shape.value_dim),
        states=states,
        slots=len(states),
        slot_stride=states.stride(0),
    )


def _attention(attention: Attention) -> calls.Attention:
    cache, rope, head_dim = attention.cache, attention.rope, attention.head_dim
    pages, page_size = len(cache), cache.shape[3]
    _require_shape("the KV cache", cache, pages, 2, attention.kv_heads, page_size, head_dim)
    if page_size % PAGE_MULTIPLE or not cache.is_contiguous():
        raise ValueError(f"the KV cache must be contiguous, in pages of a multiple of {PAGE_MULTIPLE} tokens")
    if head_dim % 2 or attention.heads % attention.kv_heads:
        raise ValueError("the head size must be even, and the heads a multiple of the KV heads")
    rope_width = 0 if rope is None else min(rope.shape[1] // 2 * 2, head_dim)
    return calls.Attention(
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=head_dim,
        window=attention.window or 0,
        scale=attention.scale,
        rope=None if rope is None else _shaped("the rope table", rope, len(rope), rope_width),
        rope_positions=0 if rope is None else len(rope),
        rope_width=rope_width,
        query_norm=_norm(attention.query_norm, head_dim),
        key_norm=_norm(attention.key_norm, head_dim),
        value_norm=_norm(attention.value_norm, head_dim),
        softcap=attention.softcap or 0,
        sinks=None if attention.sinks is None else _shaped("the sinks", attention.sinks, attention.heads),
        stores=attention.stores,
        cache=cache,
        cache_type=calls.TYPES[cache.dtype],
        pages=pages,
        page_size=page_size,
    )
