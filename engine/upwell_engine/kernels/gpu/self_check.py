"""At start-up, compares each fast part with the reference, in the shapes of the model to be served."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from upwell_engine.errors import LoadError
from upwell_engine.kernels.adapters import Adapted, Lora, placed_together
from upwell_engine.kernels.experts import StackedExperts
from upwell_engine.kernels.gpu.graphs import GraphedForward
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.gpu.tiles import Tiles
from upwell_engine.kernels.interface import (
    Activation,
    Attention,
    Batch,
    Forward,
    HeadShape,
    Kernels,
    Penalties,
    Shapes,
)
from upwell_engine.kernels.quantization import Matrix, Quantized, quantize
from upwell_engine.kernels.reference import Linear

Result = TypeVar("Result")
# Of a row's length. bfloat16 rounds by up to 0.4%, and a wrong index or mask is off by far more.
TOLERANCE = 0.03


class Fallbacks:
    """The parts left to the reference, each with its reason. Unless `allowed`, the first is an error."""

    def __init__(
        self, on_every_rank: Callable[[bool], bool] = bool, allowed: bool = False, ranks: int = 1
    ) -> None:
        self.reasons: dict[str, str] = {}
        self._on_every_rank, self._allowed, self._ranks = on_every_rank, allowed, ranks
        self._all = False

    def __contains__(self, part: str) -> bool:
        return self._all or part in self.reasons

    def add(self, part: str, reason: str) -> None:
        if not self._allowed:
            eager = "--enforce-eager or " if part == "cuda_graphs" else ""
            raise LoadError(
                f"the GPU's {part} failed the self-check: {reason}. To start without it, on a slower path, "
                f"pass {eager}--allow-kernel-fallback"
            )
        self.reasons.setdefault(part, reason)

    def attempt(self, part: str, action: Callable[[], Result]) -> Result | None:
        """None if the part fails. Ranks fall back together, or their collectives would not match."""
        if part in self:
            return None
        result, reason = None, None
        try:
            result = action()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The compiler, the driver and PyTorch each raise kinds of their own.
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
        if reason and part == "cuda_graphs" and self._ranks > 1:
            # The others wait in one of the model's collectives, which a vote would never meet.
            raise LoadError(f"the GPU's {part} failed the self-check: {reason}. Pass --enforce-eager")
        if self._on_every_rank(reason is None):
            return result
        self.add(part, reason or "it failed on another rank")
        return None

    @contextmanager
    def everything(self) -> Iterator[None]:
        self._all = True
        try:
            yield
        finally:
            self._all = False


class FastKernels(Kernels, Protocol):
    """Kernels whose parts can each be left to the reference."""

    dtype: torch.dtype
    quantization: str | None
    tiles: Tiles
    fallbacks: Fallbacks

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor: ...


def row_error(got: Tensor, expected: Tensor) -> float:
    """The largest distance between two rows, as a share of the expected one's length."""
    got, expected = got.float(), expected.float()
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max())


def check_kernels(kernels: FastKernels, model: Shapes) -> None:
    for part, cases in CASES.items():
        _check(kernels, part, functools.partial(cases, kernels, model))


def check_matrix(kernels: FastKernels, matrix: Quantized) -> None:
    _check(kernels, "matmul", functools.partial(_products, kernels, matrix))


def check_experts(kernels: FastKernels, experts: StackedExperts) -> None:
    _check(kernels, "experts", functools.partial(_mixtures, kernels, experts))


def check_adapters(kernels: FastKernels) -> None:
    _check(kernels, "adapters", functools.partial(_adapted_products, kernels))


def _check(kernels: FastKernels, part: str, cases: Callable[[Samples], Iterator[Tensor]]) -> None:
    kernels.fallbacks.attempt(part, functools.partial(_compare, kernels, cases))


def _compare(kernels: FastKernels, cases: Callable[[Samples], Iterator[Tensor]]) -> None:
    def results() -> list[Tensor]:
        return list(cases(Samples(kernels.device, kernels.dtype)))

    with kernels.fallbacks.everything():
        expected = results()
    for got, wanted in zip(results(), expected, strict=True):
        # Two nearly equal numbers may round to fp8 values an eighth apart.
        tolerance = 0.125 if wanted.itemsize == 1 else TOLERANCE
        if not (error := row_error(got, wanted)) <= tolerance:
            raise ArithmeticError(f"its result is {error:.0%} away from the reference's")


def check_replay(kernels: FastKernels, graphed: GraphedForward, forward: Forward) -> None:
    """Runs the whole model on a padded batch, in page 0, which no sequence holds yet."""
    tokens = min(3, graphed.sizes[-1])
    batch = Samples(kernels.device, kernels.dtype).batch([(0, 2), (0, 1)] if tokens == 3 else [(0, 1)])
    # The second sequence reads the slot that the first writes.
    batch.slots.copy_(batch.positions)[2:] = -1
    batch.page_table.zero_()
    no_slots = torch.full_like(batch.ids, -1)
    batch = replace(batch, state_reads=no_slots[: len(batch.context_lengths)], state_writes=no_slots)
    replayed = graphed(batch).clone()
    launched = forward(batch)
    with kernels.fallbacks.everything():
        expected = forward(batch)
    # Rounding adds up over the layers, so the measure is how near the same kernels come without a graph.
    error = row_error(replayed, expected)
    if not replayed.isfinite().all() or error > 2 * row_error(launched, expected) + TOLERANCE:
        raise ArithmeticError(f"a replay's logits are {error:.0%} away from the reference's")


def _norms(kernels: FastKernels, model: Shapes, samples: Samples) -> Iterator[Tensor]:
    norm = samples.norm(model.hidden_size, model.norms_have_bias)
    for residual in (None, samples.normal(3, model.hidden_size)):
        yield from kernels.add_norm(samples.normal(3, model.hidden_size), residual, norm)


def _activations(kernels: FastKernels, model: Shapes, samples: Samples) -> Iterator[Tensor]:
    for width, activation, gated in model.activations:
        yield kernels.activate(samples.normal(3, width), activation, gated)


def _matmuls(kernels: FastKernels, model: Shapes, samples: Samples) -> Iterator[Tensor]:
    weight = samples.normal(48, model.hidden_size) / 8
    # With any quantisation the output layer is int8. fp8 has a form for each width, checked as it loads.
    methods = sorted({kernels.quantization, "int8"} - {"fp8"}) if kernels.quantization else []
    forms: list[Matrix] = [quantize(weight, method, kernels.device) for method in methods]
    for packed in forms or [weight]:
        yield from _products(kernels, packed, samples)


def _products(kernels: FastKernels, matrix: Matrix, samples: Samples) -> Iterator[Tensor]:
    for fewer in [0, *sorted(kernels.tiles.matmul)][:-1]:
        x = samples.normal(fewer + 1, matrix.shape[1])
        if isinstance(matrix, Quantized) and matrix.fp8_inputs:
            # The reference does not round its inputs, so they are ones that rounding leaves alone.
            x = quantize(x, "fp8", x.device)[:].to(x.dtype)
        yield kernels.linear(x, Linear(matrix))


def _adapted_products(kernels: FastKernels, samples: Samples) -> Iterator[Tensor]:
    """The base is zero, so that it hides no error."""
    sizes, inputs, slots = [80, 80], 144, samples.integers([1, -1, 0, 1, 2, *[1] * 12])
    for gated in (False, True):
        table = kernels.new_adapter_table(sizes, inputs, gated)
        for slot in range(2):
            down, up = (samples.normal(*shape).cpu() / 8 for shape in ((1, inputs), (80, 1)))
            packed = table.pack([Lora(down, up, 2.0) if slot else None, Lora(-down, up.flip(0), 0.5)])
            table.set(slot, placed_together([packed], kernels.new_adapter_memory)[0])
        base = Linear(0 * samples.normal(sum(sizes), inputs))
        yield kernels.linear(samples.normal(len(slots), inputs), base, Adapted(table, slots))


def _mixtures(kernels: FastKernels, experts: StackedExperts, samples: Samples) -> Iterator[Tensor]:
    tiles, width = kernels.tiles, experts.down.outputs
    scores = samples.normal(19, experts.mixture.experts + 1, dtype=torch.float32)
    x, shared = samples.normal(19, width), samples.normal(19, width) / 64
    try:
        # It would take thousands of rows to reach the tallest tile, so each is made the only one in turn.
        for most, tile in tiles.matmul.items():
            kernels.tiles = tiles._replace(matmul={most: tile})
            yield kernels.experts(x, scores, experts)
    finally:
        kernels.tiles = tiles
    yield kernels.experts(x, scores, experts, shared)


def _layer(kernels: FastKernels, shape: HeadShape, samples: Samples, batch: Batch) -> Attention:
    few = min(2, shape.kv_heads)
    smaller = shape._replace(heads=few * shape.heads // shape.kv_heads, kv_heads=few)
    layer = samples.attention(batch, cache_dtype=kernels.cache_dtype, **smaller._asdict())
    return replace(layer, cache_scales=(0.5, 2.0))


def _ropes(kernels: FastKernels, model: Shapes, samples: Samples) -> Iterator[Tensor]:
    for shape in model.attentions:
        batch = samples.batch([(13, 16), (31, 32)])
        layer = _layer(kernels, shape, samples, batch)
        qkv = samples.normal(len(batch.ids), (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
        yield kernels.rope_and_store(qkv, layer, batch)
        yield layer.cache[1:]


def _attentions(kernels: FastKernels, model: Shapes, samples: Samples) -> Iterator[Tensor]:
    for shape in model.attentions:
        # Each batch takes both tiles, and the first is long enough to be split.
        tall = 2 + kernels.tiles.decode.rows * shape.kv_heads // shape.heads
        for spans, window in ([(149, 150), (260, 260 + tall)], None), ([(5, 5 + tall), (70, 71)], 40):
            batch = samples.batch(spans)
            layer = _layer(kernels, shape, samples, batch)
            # A layer that has horizons has them only in steps with images.
            layer = replace(layer, window=window, horizons=layer.horizons if window else None)
            yield kernels.attend(samples.normal(len(batch.ids), layer.heads * layer.head_dim), layer, batch)


def _delta_rules(kernels: FastKernels, model: Shapes, samples: Samples) -> Iterator[Tensor]:
    for shape in model.delta_rules:
        rule = samples.delta_rule(shape, 3)
        # A prefill with a snapshot, beside padding. Then both of its states go on, one in place.
        for step in [(-1, [-1] * 4 + [1] + [-1] * 4 + [0]), (-1, [-1])], [(0, [0]), (1, [-1, 2])]:
            batch = samples.state_batch(step)
            yield kernels.delta_rule(*samples.delta_inputs(shape, len(batch.ids)), rule, batch)
        yield rule.states


def _draws(kernels: FastKernels, model: Shapes, samples: Samples) -> Iterator[Tensor]:
    draws = samples.draws([(0, 0, 1, 0), (1, 0, 1, 0), (4, 5, 1, 0), (4, 9, 0.5, 0), (4, 0, 1, 0.7)])
    tokens = kernels.sample(samples.normal(5, model.vocab_size, dtype=torch.float32), draws)
    yield tokens[:, None] == torch.arange(model.vocab_size, device=tokens.device)
    logits, rows = samples.normal(2, model.vocab_size, dtype=torch.float32), samples.integers([1])
    noise = 2 * samples.normal(2, model.vocab_size + 8, dtype=torch.float32).abs()
    strengths, counts = 1 + noise[:1, :3], noise[:, 8:].int().contiguous()
    kernels.penalize(logits, Penalties(rows, rows, strengths, counts))
    yield logits.clone()
    kernels.mask(logits, rows, (16 * noise[:1, : -(-model.vocab_size // 8)]).to(torch.uint8))
    yield logits.clamp(min=-20)


Cases = Callable[[FastKernels, Shapes, Samples], Iterator[Tensor]]
CASES: dict[str, Cases] = {
    "norm": _norms,
    "activation": _activations,
    "matmul": _matmuls,
    "rope": _ropes,
    "attention": _attentions,
    "delta_rule": _delta_rules,
    "sampling": _draws,
}
