"""The GPTQ format: a word holds neighbouring inputs of one output."""

from typing import Any

import torch
from torch import Tensor

from upwell_engine.checkpoints.packed.checkpoint import (
    PackedCheckpoint,
    choice,
    group_size,
    refusal,
    refuse_if_set,
)
from upwell_engine.checkpoints.packed.codes import grouped, unpack, words_for
from upwell_engine.kernels.quantization import Quantized


class GptqCheckpoint(PackedCheckpoint):
    scales_name = "scales"

    def _configure(self, settings: dict[str, Any]) -> None:
        refuse_if_set(settings, "is_marlin_format", "rotation", "adapter")
        self._bits, self._group = choice(settings, "bits", (2, 3, 4, 8)), group_size(settings, 128)
        self._refuse_overrides(settings.get("dynamic") or {})
        option = "checkpoint_format" if "checkpoint_format" in settings else "format"
        self._zeros_less_one = choice(settings, option, ("gptq", "gptq_v2"), "gptq") == "gptq"
        self._is_reordered = bool(settings.get("desc_act")) and not settings.get("static_groups")
        self.quantization = f"gptq-int{self._bits}"

    def _refuse_overrides(self, by_pattern: Any) -> None:
        """GPTQModel's settings for single layers. One that only leaves a layer in floats is fine."""
        if not isinstance(by_pattern, dict):
            raise refusal("dynamic", by_pattern)
        shared = {"bits": self._bits, "group_size": self._group or -1}
        for pattern, own in by_pattern.items():
            is_quantized = isinstance(own, dict) and not pattern.startswith("-:")
            if is_quantized and any(own.get(option, value) != value for option, value in shared.items()):
                raise refusal(
                    "dynamic", {pattern: own}, "; all layers must have the same bits and group_size"
                )

    def _unpack(self, layer: str, outputs: int, inputs: int) -> Quantized:
        bits, group = self._bits, self._group or inputs
        groups = -(-inputs // group)
        words = self._part(f"{layer}.qweight", words_for(inputs, bits), outputs)
        zeros = self._zeros(self._part(f"{layer}.qzeros", groups, words_for(outputs, bits)), outputs)
        index = f"{layer}.g_idx"
        group_of_input = self._part(index, inputs) if self._is_reordered or index in self else None
        scales = self._scales(layer, groups, outputs)
        matrix = grouped(layer, unpack(words.T, bits, inputs), bits, group, scales.T, zeros.T, group_of_input)
        if bits != matrix.bits:
            before = words.nbytes + scales.nbytes + zeros.numel() * bits // 8
            self.converted(layer, f"{bits}-bit to 4-bit codes, exactly", before, matrix.nbytes)
        return matrix

    def _zeros(self, words: Tensor, outputs: int) -> Tensor:
        bits = self._bits
        if not self._zeros_less_one:
            return unpack(words, bits, outputs)
        if 32 % bits:
            return unpack(words, bits, outputs) + 1 & 2**bits - 1
        # Writers subtract from the whole word, so that a zero of 0 borrows from its neighbour.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        return unpack((words.long() + ones).to(torch.int32), bits, outputs)
