"""Histograms of each variant's weights, and their distance from the reference's, a layer at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from upwell_engine.checkpoints.source import Source
from upwell_engine.kernels.quantization import dense
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.layers import DecoderLayer
from upwell_engine.parallel.group import ALONE
from upwell_engine.runtime.devices import find_gpu, place_on_cpu
from upwell_engine.settings import EngineSettings
from upwell_export.compare.results import Weights
from upwell_export.compression.layers import COMPRESSIBLE, dense_parts, linear_shapes
from upwell_export.compression.progress import progress

Layer = dict[str, Tensor]
"""Float32 copies: matrices [outputs, inputs], and the weights of the two norms."""
Rounding = Callable[[Tensor], Tensor]

# Odd, so that zero is in the middle of a bin.
BINS = 161
DEVIATIONS_SHOWN = 4
# More than a change of float type can explain.
RESCALED_NORM = 0.01


def examine_weights(variants: Sequence[tuple[EngineSettings, Source]]) -> list[Weights | None]:
    """The first variant is the reference."""
    models = [source.model for _, source in variants]
    if not all(isinstance(model, Architecture) and model.name in COMPRESSIBLE for model in models):
        return [None] * len(variants)
    readers = [Reader(*variant) for variant in variants]
    model = readers[0].model
    middle = readers[0].layer(model.layers // 2)[readers[0].mlp.down.name]
    bound = DEVIATIONS_SHOWN * middle.nan_to_num(0, 0, 0).std().item() or 1.0
    return [_examine(reader, readers[0], bound) for reader in readers]


class Reader:
    """A variant's weights, dequantised, after any rounding that its settings add while loading."""

    def __init__(self, settings: EngineSettings, source: Source) -> None:
        self.name, self.model, self._checkpoint = settings.model, source.native, source.checkpoint
        self.attention, self.mlp = dense_parts(DecoderLayer(self.model, 0))
        self._round = _rounding(settings, source)

    def norms(self, index: int) -> Layer:
        family, size = self.model.family, self.model.hidden_size
        names = (family.attention_norm, family.mlp_norm)
        return {name: self._checkpoint.read(self._weight(index, name), size).float() for name in names}

    def layer(self, index: int) -> Layer:
        layer, turned = self.norms(index), self.model.family.inputs_first
        for name, shape in linear_shapes(self.model).items():
            stored = dense(self._checkpoint.matrix(self._weight(index, name), *shape, turned))
            layer[name] = torch.empty(shape).copy_(self._round(stored))
        return layer

    def _weight(self, index: int, name: str) -> str:
        return f"{self.model.family.layer.format(index)}{name}.weight"


def _rounding(settings: EngineSettings, source: Source) -> Rounding:
    if source.checkpoint.quantization:
        return lambda matrix: matrix
    dtype = getattr(torch, source.stored_dtype if settings.dtype == "auto" else settings.dtype)
    if not settings.quantization:
        return lambda matrix: matrix.to(dtype)
    # The GPU's kernels round as the reference ones do.
    kernels = (
        ReferenceKernels(quantization=settings.quantization)
        if find_gpu(settings)
        else place_on_cpu(settings, source.stored_dtype, ALONE).kernels
    )

    def packed_and_read_back(matrix: Tensor) -> Tensor:
        table = kernels.pack_embedding(matrix, kernels.pack_linear(matrix.to(dtype)))
        return kernels.embed(torch.arange(len(matrix), dtype=torch.int32), table)

    return packed_and_read_back


def _examine(reader: Reader, reference: Reader, bound: float) -> Weights:
    model, attention, mlp = reader.model, reader.attention, reader.mlp
    parts = (attention.qkv.names + attention.output.names, mlp.up.names + mlp.down.names)
    errors: list[list[float] | None] = [
        [] if _alike(model, reference.model, part) else None for part in parts
    ]
    comparable = any(each is not None for each in errors)
    rescaled = comparable and _norms_differ(reader, reference)
    counts, zeros, total = torch.zeros(BINS, dtype=torch.float64), 0, 0
    for index in progress(range(model.layers), f"Reading {reader.name}", unit="layer"):
        layer = reader.layer(index)
        for name in linear_shapes(model):
            # In pieces, because a float32 bin cannot count past 2**24.
            for piece in layer[name].flatten().split(2**24):
                counts += piece.histc(BINS, -bound, bound)
            zeros += layer[name].numel() - int(layer[name].count_nonzero())
            total += layer[name].numel()
        if not comparable:
            continue
        expected = layer if reader is reference else reference.layer(index)
        if rescaled:
            _scale_back(layer, expected, reader)
        for part, found in zip(parts, errors, strict=True):
            if found is not None:
                distance = torch.stack([layer[name].dist(expected[name]) for name in part]).norm()
                size = torch.stack([expected[name].norm() for name in part]).norm()
                found.append((distance / size).item())
    return Weights((counts / total).tolist(), bound, zeros / total, errors[0], errors[1], rescaled)


def _alike(model: Architecture, reference: Architecture, names: tuple[str, ...]) -> bool:
    """Once a layer has been removed, nothing says which of the others belong together."""
    ours, theirs = linear_shapes(model), linear_shapes(reference)
    return model.layers == reference.layers and all(ours[name] == theirs.get(name) for name in names)


def _norms_differ(reader: Reader, reference: Reader) -> bool:
    return any(
        not torch.allclose(ours, theirs, rtol=RESCALED_NORM, atol=1e-6)
        for index in range(reader.model.layers)
        for ours, theirs in zip(reader.norms(index).values(), reference.norms(index).values(), strict=True)
    )


def _scale_back(layer: Layer, reference: Layer, reader: Reader) -> None:
    """Methods such as AWQ scale a channel up in one tensor and down in the one before, which is no error.

    This moves such factors back. The layer that results computes the same function.
    """
    model, attention, mlp = reader.model, reader.attention, reader.mlp
    for norm, linear in ((model.family.attention_norm, attention.qkv), (model.family.mlp_norm, mlp.up)):
        for name in linear.names:
            layer[name] *= (layer[norm] / reference[norm]).nan_to_num(1, 1, 1)

    def take_row_factors(name: str, rows: int) -> Tensor:
        ours, theirs = layer[name][-rows:], reference[name][-rows:]
        factors = ((ours * theirs).sum(1) / theirs.square().sum(1)).nan_to_num(1, 1, 1)
        factors = factors.where(factors > 0, 1)
        ours /= factors[:, None]
        return factors

    values, up = attention.qkv.names[-1], mlp.up.names[-1]
    if layer[values].shape == reference[values].shape:
        by_head = take_row_factors(values, model.kv_heads * model.head_dim).view(model.kv_heads, -1)
        layer[attention.output.name] *= by_head.repeat_interleave(model.heads // model.kv_heads, 0).flatten()
    # Without a gate, the activation stands between the two matrices.
    if mlp.up.gated and layer[up].shape == reference[up].shape:
        layer[mlp.down.name] *= take_row_factors(up, model.mlp_size)
