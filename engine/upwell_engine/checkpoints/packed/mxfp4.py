"""MXFP4, as gpt-oss stores its experts: four-bit floats, with a power of two for each 32."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from upwell_engine.checkpoints.packed.checkpoint import PackedCheckpoint, refusal
from upwell_engine.kernels.quantization import Matrix, Quantized
from upwell_engine.models.architecture import Architecture

GROUP = 32
EXPERT_MATRIX = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj(?:\.weight)?")


def float4_matrix(codes: Tensor, exponents: Tensor) -> Quantized:
    """Both are uint8: [outputs, inputs / 2], the even input in a byte's low half, and [outputs, groups]."""
    # The exponents' bias is 127, and our levels are doubled.
    scales = (exponents.double() - 128).exp2().to(torch.bfloat16)
    return Quantized(codes, scales, None, (len(codes), 2 * codes.shape[1]), GROUP, GROUP, float4=True)


class Mxfp4Checkpoint(PackedCheckpoint):
    """Its experts are stacked, with gates and ups alternating. It gives them out under a name for each."""

    quantization = "mxfp4"

    def __init__(self, folder: Path, model: Architecture, settings: dict[str, Any]) -> None:
        self._model = model
        super().__init__(folder, model, settings)

    def _configure(self, settings: dict[str, Any]) -> None:
        if self._model.name != "gpt_oss":
            raise refusal("quant_method", "mxfp4", " in any model but gpt-oss")

    def _scales_of(self, name: str) -> str | None:
        if not (match := EXPERT_MATRIX.fullmatch(name)):
            return None
        scales = f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj_scales"
        return scales if scales in self._places else None

    def _unpack(self, layer: str, outputs: int, inputs: int) -> Matrix:
        name, (*_, index, kind) = str(self._scales_of(layer)), layer.split(".")
        rows = slice(None) if kind == "down_proj" else slice(int(kind == "up_proj"), None, 2)
        shape = self._model.config.num_local_experts, outputs * (rows.step or 1), inputs // GROUP
        exponents = self._part(name, *shape, types=["U8"])
        codes = self._part(f"{name.removesuffix('scales')}blocks", *shape, GROUP // 2, types=["U8"])
        return float4_matrix(codes[int(index), rows].flatten(1), exponents[int(index), rows])
