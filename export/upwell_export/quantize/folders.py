"""Writes a Hugging Face folder in the GPTQ format or in AWQ's GEMM format."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from upwell_export.compression.layers import Layer, LayeredModel
from upwell_export.compression.output import CheckpointWriter, write_json
from upwell_export.quantize.grid import Rounded, Scheme

# Which of eight neighbouring outputs each nibble of an AWQ word holds, from the lowest.
AWQ_NIBBLES = [0, 2, 4, 6, 1, 3, 5, 7]


class FolderWriter:
    """Symmetric grids go in the GPTQ format, and those with zero points in AWQ's: each one's usual kind."""

    def __init__(self, folder: Path, model: LayeredModel, scheme: Scheme) -> None:
        self._model, self._scheme, self._writer = model, scheme, CheckpointWriter(folder)
        self.format = "GPTQ format" if scheme.symmetric else "AWQ format"
        self.notes: list[str] = []

    def add(self, layer: Layer, rounded: dict[str, Rounded]) -> int:
        """Returns the bytes that stand for the layer's matrices."""
        pack = _gptq_tensors if self._scheme.symmetric else _awq_tensors
        packed = {
            f"{layer.prefix}{name}.{kind}": tensor
            for name, matrix in rounded.items()
            for kind, tensor in pack(matrix, self._scheme).items()
        }
        vectors = {name: each for name, each in layer.stored(self._model.dtype).items() if each.dim() == 1}
        self._writer.add(packed | vectors)
        return sum(tensor.nbytes for tensor in packed.values())

    def finish(self, algorithm: str) -> None:
        settings: dict[str, Any] = {"bits": self._scheme.bits, "group_size": self._scheme.group_size}
        settings["algorithm"] = algorithm
        if self._scheme.symmetric:
            settings |= {"quant_method": "gptq", "checkpoint_format": "gptq", "sym": True, "desc_act": False}
            write_json(self._writer.folder / "quantize_config.json", settings)
        else:
            settings |= {"quant_method": "awq", "version": "gemm", "zero_point": True}
        self._writer.add(self._model.outside_layers())
        self._writer.finish(self._model.config | {"quantization_config": settings}, self._model.folder)


def _words(codes: Tensor, bits: int) -> Tensor:
    """Packs each row into int32, the first code in the lowest bits."""
    packed = codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4
    return packed.contiguous().flatten().view(torch.int32).view(len(codes), -1)


def _gptq_tensors(matrix: Rounded, scheme: Scheme) -> dict[str, Tensor]:
    return {
        "qweight": _words(matrix.codes, scheme.bits).T,
        "qzeros": _words(matrix.zeros.T - 1, scheme.bits),  # The format's readers add the 1 back.
        "scales": matrix.scales.T,
        "g_idx": torch.arange(matrix.codes.shape[1], dtype=torch.int32) // scheme.group_size,
    }


def _awq_tensors(matrix: Rounded, scheme: Scheme) -> dict[str, Tensor]:
    def interleaved(codes: Tensor) -> Tensor:
        return _words(codes.T.unflatten(1, (-1, 8))[..., AWQ_NIBBLES].flatten(1), scheme.bits)

    return {
        "qweight": interleaved(matrix.codes),
        "qzeros": interleaved(matrix.zeros),
        "scales": matrix.scales.T,
    }
