"""AWQ's GEMM format: a word holds eight neighbouring outputs of one input, the even ones first."""

from typing import Any

from torch import Tensor

from upwell_engine.checkpoints.packed.checkpoint import PackedCheckpoint, choice, group_size, refusal
from upwell_engine.checkpoints.packed.codes import grouped, unpack, words_for
from upwell_engine.kernels.quantization import Quantized


class AwqCheckpoint(PackedCheckpoint):
    scales_name = "scales"

    def _configure(self, settings: dict[str, Any]) -> None:
        choice(settings, "bits", (4,))
        for option in ("version", "format"):
            choice(settings, option, ("gemm",), "gemm")
        if settings.get("backend") in ("llm-awq", "llm_awq"):
            raise refusal("backend", settings["backend"])
        self._group, self.quantization = group_size(settings, 128), "awq-int4"

    def _unpack(self, layer: str, outputs: int, inputs: int) -> Quantized:
        group = self._group or inputs
        groups = -(-inputs // group)
        codes = self._by_output(f"{layer}.qweight", inputs, outputs)
        zeros = self._by_output(f"{layer}.qzeros", groups, outputs)
        return grouped(layer, codes, 4, group, self._scales(layer, groups, outputs).T, zeros)

    def _by_output(self, name: str, rows: int, outputs: int) -> Tensor:
        words = self._part(name, rows, words_for(outputs, 4))
        nibbles = unpack(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 2, 4))
        return nibbles.permute(1, 3, 2, 0).flatten(0, 2)[:outputs]
