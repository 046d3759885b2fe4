"""The `fp8` format, which transformers and AutoFP8 write. Its tensors are those of compressed-tensors."""

from typing import Any

from upwell_engine.checkpoints.packed.checkpoint import choice, refusal
from upwell_engine.checkpoints.packed.compressed_tensors import CompressedTensorsCheckpoint, Scheme, is_block


class Fp8Checkpoint(CompressedTensorsCheckpoint):
    quantization = "fp8"

    def _configure(self, settings: dict[str, Any]) -> None:
        choice(settings, "activation_scheme", ("dynamic", "static"), "dynamic")
        block = settings.get("weight_block_size")
        if block is not None and not is_block(block):
            raise refusal("weight_block_size", block)
        spans = [block] if block else [(None, None), (1, None)]
        self._schemes = [Scheme("float", 8, True, rows, columns, True) for rows, columns in spans]
        # Despite the name, it too multiplies the codes.
        if any(name.endswith(".weight_scale_inv") for name in self._places):
            self.scales_name = "weight_scale_inv"
