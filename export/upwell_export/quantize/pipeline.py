"""From a float checkpoint to a quantised folder or GGUF file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from upwell_engine.models.architecture import Architecture
from upwell_export.compression.layers import Layer, LayeredModel, linear_shapes
from upwell_export.compression.output import new_output, require_new
from upwell_export.compression.samples import SAMPLES, tokens_to_walk
from upwell_export.errors import ExportError
from upwell_export.quantize.awq import awq
from upwell_export.quantize.folders import FolderWriter
from upwell_export.quantize.gguf_file import BLOCK_SIZE, GgufWriter
from upwell_export.quantize.gptq import gptq, samples_needed
from upwell_export.quantize.grid import Rounded, Scheme, round_to_nearest

CALIBRATED = {"gptq": gptq, "awq": awq}
GROUP_SIZES = (128, 64, 32, 16)  # The default is the first that suits the model.


@dataclass(frozen=True)
class Summary:
    output: Path
    method: str
    format: str
    scheme: Scheme
    bits_per_weight: float
    """Of the layers' matrices, counting their scales, zero points and group indices."""
    calibration_tokens: int
    notes: list[str]

    def __str__(self) -> str:
        calibrated = f" on {self.calibration_tokens:,} tokens" if self.calibration_tokens else ""
        lines = [
            f"Wrote {self.output} ({self.format}) by {self.method}{calibrated}",
            f"Linear layers: {self.scheme.bits} bits in groups of {self.scheme.group_size}, "
            f"{self.bits_per_weight:.2f} bits per weight in all",
        ]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


def quantize(
    name: str,
    output: Path,
    *,
    method: str = "gptq",
    bits: int = 4,
    group_size: int | None = None,
    calibration: Path | None = None,
    samples: int | None = None,
) -> Summary:
    as_gguf = output.suffix.lower() == ".gguf"
    if method not in ("rtn", *CALIBRATED):
        raise ExportError(f"--method must be rtn, gptq or awq, not {method}.")
    if bits not in (4, 8):
        raise ExportError(f"--bits must be 4 or 8, not {bits}.")
    if method == "rtn" and (calibration or samples):
        raise ExportError(
            "--method rtn reads no text. Leave out --calibration and --samples, or use gptq or awq."
        )
    if as_gguf and group_size not in (None, BLOCK_SIZE):
        raise ExportError(
            f"GGUF's Q{bits}_0 has groups of {BLOCK_SIZE}, not {group_size}. Leave out --group-size."
        )
    require_new(output)
    model = LayeredModel(name)
    size = _group_size(model.architecture, group_size, as_gguf)
    # Only AWQ's own format gets zero points, and it holds nothing but 4 bits.
    scheme = Scheme(bits, size, symmetric=as_gguf or (method, bits) != ("awq", 4))

    with new_output(output) as staged:
        writer = (
            GgufWriter(staged, model, scheme, Path(name).name)
            if as_gguf
            else FolderWriter(staged, model, scheme)
        )
        if method == "rtn":
            layers, token_count = _rtn(model, scheme), 0
        else:
            # GPTQ also follows the float model.
            streams, default = (2, samples_needed(model.architecture)) if method == "gptq" else (1, SAMPLES)
            tokens = tokens_to_walk(model, method, calibration, samples or default, streams)
            layers, token_count = CALIBRATED[method](model, scheme, tokens), tokens.numel()
        stored = sum(writer.add(layer, rounded) for layer, rounded in layers)
        writer.finish(method)
    weights = model.architecture.layers * sum(map(math.prod, linear_shapes(model.architecture).values()))
    return Summary(output, method, writer.format, scheme, 8 * stored / weights, token_count, writer.notes)


def _rtn(model: LayeredModel, scheme: Scheme) -> Iterator[tuple[Layer, dict[str, Rounded]]]:
    for layer in model.layers("Rounding"):
        yield layer, {name: round_to_nearest(weight, scheme) for name, weight in layer.matrices().items()}


def _group_size(model: Architecture, wanted: int | None, as_gguf: bool) -> int:
    shapes = linear_shapes(model)
    sizes = (BLOCK_SIZE,) if as_gguf else GROUP_SIZES
    suited = [size for size in sizes if not any(inputs % size for _, inputs in shapes.values())]
    remedy = (
        f"This model takes {', '.join(map(str, suited))}." if suited else "No group size suits this model."
    )
    if wanted not in (None, *sizes):
        raise ExportError(f"--group-size cannot be {wanted}. {remedy}")
    size = wanted or (suited[0] if suited else sizes[-1])
    for name, (outputs, inputs) in shapes.items():
        if inputs % size:
            raise ExportError(f"{name} has {inputs} inputs, which groups of {size} do not divide. {remedy}")
        if outputs % 8 and not as_gguf:
            raise ExportError(f"{name} has {outputs} outputs, and the GPTQ and AWQ formats pack them by 8.")
    return size
