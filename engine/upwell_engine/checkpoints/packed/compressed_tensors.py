"""The compressed-tensors format, which llm-compressor writes."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.checkpoints.checkpoint import FLOAT_TYPES
from upwell_engine.checkpoints.packed.checkpoint import (
    PackedCheckpoint,
    choice,
    group_size,
    refusal,
    refuse_if_set,
)
from upwell_engine.checkpoints.packed.codes import grouped, unpack, words_for
from upwell_engine.errors import LoadError
from upwell_engine.kernels.quantization import FP8, GROUP_MULTIPLE, Matrix, Quantized

FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
# Our kernels find their own scales for activations, and only an fp8 cache needs any.
OPTIONAL_SCALES = (
    *(".input_scale", ".input_zero_point", ".activation_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)


class Scheme(NamedTuple):
    type: str
    bits: int
    symmetric: bool
    rows: int | None
    columns: int | None
    """Of the weights that share a scale. None is all."""
    rounds_inputs: bool

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return -(-outputs // (self.rows or outputs)), -(-inputs // (self.columns or inputs))


class CompressedTensorsCheckpoint(PackedCheckpoint):
    scales_name = "weight_scale"

    def _configure(self, settings: dict[str, Any]) -> None:
        choice(settings, "format", FORMATS)
        choice(settings, "quantization_status", ("compressed", "frozen"), "compressed")
        refuse_if_set(settings, "transform_config")
        sparsity, groups = settings.get("sparsity_config") or {}, settings.get("config_groups")
        if not isinstance(sparsity, dict) or sparsity.get("format", "dense") != "dense":
            raise refusal("sparsity_config", sparsity)
        if not groups or not isinstance(groups, dict):
            raise refusal("config_groups", groups)
        self._schemes = [_scheme(group) for group in groups.values()]
        kinds = sorted({f"{scheme.type}{scheme.bits}" for scheme in self._schemes})
        self.quantization = "-".join(["compressed-tensors", *kinds])

    def refuse_unread(self) -> None:
        self._unread = {name for name in self._unread if not name.endswith(OPTIONAL_SCALES)}
        super().refuse_unread()

    def cache_scales(self, layer: str) -> tuple[float, float] | None:
        scales = []
        for ends in (".k_scale", ".kv_scale"), (".v_scale", ".kv_scale"):
            name = next(
                (each for each in self._places if each.startswith(layer) and each.endswith(ends)), None
            )
            if name is None:
                return None
            # Where each head has its own, the largest clips none of them.
            scales.append(float(self._stored(name).float().max()))
            if not 0 < scales[-1] < math.inf:
                raise LoadError(f"the tensor {name} is {scales[-1]}, which cannot scale an fp8 KV cache")
        return scales[0], scales[1]

    def _unpack(self, layer: str, outputs: int, inputs: int) -> Matrix:
        scheme = self._scheme_of(layer, outputs, inputs)
        self._require(f"{layer}.{self.scales_name}", FLOAT_TYPES)
        scales = _by_output(self._stored(f"{layer}.{self.scales_name}"), scheme, outputs, inputs)
        if scheme.type == "float":
            return self._fp8(layer, scales.float(), scheme)
        if f"{layer}.weight_packed" in self:
            words = self._part(f"{layer}.weight_packed", outputs, words_for(inputs, scheme.bits))
            codes = unpack(words, scheme.bits, inputs)
        else:
            codes = _unsigned(self._part(f"{layer}.weight", outputs, inputs, types=["I8"]), scheme.bits)
        self._unread.discard(f"{layer}.weight_shape")
        zeros, index = self._zeros(layer, scheme, outputs, inputs), f"{layer}.weight_g_idx"
        group_of_input = self._part(index, inputs) if index in self else None
        return grouped(layer, codes, scheme.bits, scheme.columns or inputs, scales, zeros, group_of_input)

    def _scheme_of(self, layer: str, outputs: int, inputs: int) -> Scheme:
        """The config names its targets by class and by pattern. The tensors' shapes say the same."""
        is_packed = f"{layer}.weight_packed" in self
        name = f"{layer}.weight_packed" if is_packed else f"{layer}.weight"
        kind = self._require(name, ["I32"] if is_packed else ["I8", "F8_E4M3"])
        stored, scales = self._stored(name), self._stored(f"{layer}.{self.scales_name}")
        fitting = [
            scheme
            for scheme in self._schemes
            if (scheme.type == "float") == (kind == "F8_E4M3")
            and stored.shape == (outputs, words_for(inputs, scheme.bits) if is_packed else inputs)
            and (*scales.shape, 1, 1)[:2] == scheme.scales_shape(outputs, inputs)
            and (scheme.symmetric or f"{layer}.weight_zero_point" in self)
        ]
        if not fitting:
            raise LoadError(
                f"{name} is {kind} {list(stored.shape)} with scales {list(scales.shape)}, which fits none "
                f"of the config's schemes for a layer of {[outputs, inputs]}, or lacks its weight_zero_point"
            )
        return max(fitting, key=lambda scheme: scheme.bits)

    def _zeros(self, layer: str, scheme: Scheme, outputs: int, inputs: int) -> Tensor | None:
        name, (rows, groups) = f"{layer}.weight_zero_point", scheme.scales_shape(outputs, inputs)
        if name not in self:
            return None
        if self._require(name, ["I8", "I32"]) == "I32":
            zeros = unpack(self._part(name, words_for(rows, scheme.bits), groups).T, scheme.bits, rows).T
        else:
            shape = self._stored(f"{layer}.weight_scale").shape
            zeros = _unsigned(self._part(name, *shape, types=["I8"]), scheme.bits)
        return _by_output(zeros, scheme, outputs, inputs)

    def _fp8(self, layer: str, scales: Tensor, scheme: Scheme) -> Matrix:
        stored = self._stored(f"{layer}.weight")
        outputs, inputs = stored.shape
        whole_row = inputs + -inputs % GROUP_MULTIPLE
        group = min(scheme.columns or whole_row, whole_row)
        if self.keeps_fp8 and group % GROUP_MULTIPLE == 0:
            codes = F.pad(stored.view(torch.uint8), (0, -inputs % group)).view(FP8)
            return Quantized(
                codes, scales, None, (outputs, inputs), group, group, fp8_inputs=scheme.rounds_inputs
            )
        weight = torch.empty(
            stored.shape, dtype=getattr(torch, self.dtype_name(self._family.tokens + ".weight"))
        )
        for index, start in enumerate(range(0, inputs, group)):
            weight[:, start : start + group] = (
                stored[:, start : start + group].float() * scales[:, index, None]
            )
        self.converted(
            layer, f"FP8 to {str(weight.dtype).removeprefix('torch.')}", stored.nbytes, weight.nbytes
        )
        return weight


def _scheme(group: Any) -> Scheme:
    weights = group.get("weights") if isinstance(group, dict) else None
    if not isinstance(weights, dict):
        raise refusal("a group's weights", weights)
    choice(group, "format", FORMATS, FORMATS[0])
    kind = choice(weights, "type", ("int", "float"), "int")
    bits = choice(weights, "num_bits", (4, 8) if kind == "int" else (8,), 8)
    group_columns = group_size(weights)
    spans = {"tensor": (None, None), "channel": (1, None), "group": (1, group_columns), "block": (None, None)}
    strategy = choice(weights, "strategy", spans, "group" if group_columns else "tensor")
    span: Any = weights.get("block_structure") if strategy == "block" else spans[strategy]
    if strategy == "block" and not is_block(span):
        raise refusal("block_structure", span)
    rounds_inputs = bool(group.get("input_activations"))
    return Scheme(kind, bits, bool(weights.get("symmetric", True)), span[0], span[1], rounds_inputs)


def is_block(span: Any) -> bool:
    return isinstance(span, list) and len(span) == 2 and all(type(each) is int and each > 0 for each in span)


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return (signed.short() + 2 ** (bits - 1)).to(torch.uint8)


def _by_output(factors: Tensor, scheme: Scheme, outputs: int, inputs: int) -> Tensor:
    shared = factors.reshape(scheme.scales_shape(outputs, inputs))
    return shared.repeat_interleave(scheme.rows or outputs, dim=0)[:outputs]
