"""From a float checkpoint to one with zeros, or with fewer channels and layers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from upwell_export.compression.layers import Layer, LayeredModel, dense_parts, linear_shapes
from upwell_export.compression.output import CheckpointWriter, new_output, require_new
from upwell_export.compression.progress import progress
from upwell_export.compression.samples import SAMPLES, tokens_to_walk
from upwell_export.compression.walk import Stream
from upwell_export.errors import ExportError
from upwell_export.prune import channels, depth, zeros
from upwell_export.prune.zeros import Sparsity

METHODS = ("magnitude", "wanda", "sparsegpt")
DEFAULT_SPARSITY = 0.5
ZEROS_ARE_NOT_FASTER = (
    "Zeros alone do not make the model smaller or faster: Upwell stores and multiplies them as any weight.\n"
    "--remove-channels and --remove-layers do."
)


@dataclass(frozen=True)
class Summary:
    output: Path
    changes: list[str]
    calibration_tokens: int

    def __str__(self) -> str:
        calibrated = f", calibrated on {self.calibration_tokens:,} tokens" if self.calibration_tokens else ""
        return "\n".join([f"Wrote {self.output}{calibrated}", *self.changes])


def prune(
    name: str,
    output: Path,
    *,
    method: str = "sparsegpt",
    sparsity: float | str | None = None,
    globally: bool = False,
    remove_channels: float | None = None,
    remove_layers: int | None = None,
    calibration: Path | None = None,
    samples: int | None = None,
) -> Summary:
    structured = remove_channels is not None or remove_layers is not None
    calibrated = method != "magnitude" or remove_layers is not None
    pattern = zeros.read_sparsity("--sparsity", DEFAULT_SPARSITY if sparsity is None else sparsity)
    if method not in METHODS:
        raise ExportError(f"--method must be magnitude, wanda or sparsegpt, not {method}.")
    if structured and sparsity is not None:
        raise ExportError(
            "--sparsity cannot go with --remove-channels or --remove-layers. Prune in two runs."
        )
    if globally and (method != "magnitude" or pattern == "2:4" or structured):
        raise ExportError("--global needs --method magnitude and a --sparsity such as 0.5.")
    if not calibrated and (calibration or samples):
        raise ExportError("--method magnitude reads no text. Leave out --calibration and --samples.")
    if ".py:" in name:
        raise ExportError("To prune your own module, call upwell_export.prune_module in its factory.")
    if output.suffix.lower() == ".gguf":
        raise ExportError("The output is a folder. `upwell quantize` can then turn it into a GGUF file.")
    require_new(output)
    model = LayeredModel(name)
    width = model.architecture.mlp_size
    if remove_channels is not None:
        width = channels.narrower_width(width, zeros.read_share("--remove-channels", remove_channels))
    if remove_layers is not None:
        depth.require_removable(model, remove_layers)
    for linear, (_, inputs) in linear_shapes(model.architecture).items():
        if pattern == "2:4" and inputs % 4:
            raise ExportError(f"2:4 needs inputs in fours, and {linear} has {inputs}.")

    with new_output(output) as staged:
        writer = CheckpointWriter(staged)
        tokens = tokens_to_walk(model, method, calibration, samples or SAMPLES) if calibrated else None
        if structured:
            changes = _shrink(model, writer, method, width, remove_layers, tokens)
        else:
            changes = _sparsify(model, writer, method, pattern, globally, tokens)
    return Summary(output, changes, 0 if tokens is None else tokens.numel())


def _sparsify(
    model: LayeredModel,
    writer: CheckpointWriter,
    method: str,
    sparsity: Sparsity,
    globally: bool,
    tokens: Tensor | None,
) -> list[str]:
    if tokens is None:
        layers = _zeroed_by_magnitude(model, sparsity, globally)
    else:
        layers = _zeroed_on_text(model, method, sparsity, tokens)
    zeroed = total = 0
    for layer in layers:
        writer.add(layer.stored(model.dtype))
        for weight in layer.matrices().values():
            zeroed, total = zeroed + int((weight == 0).sum()), total + weight.numel()
    writer.add(model.outside_layers())
    writer.finish(model.config, model.folder)
    how = f"global {method}" if globally else f"{method}, 2:4" if sparsity == "2:4" else method
    return [
        f"Linear layers: {zeroed / total:.1%} of {total:,} weights are zero ({how})",
        ZEROS_ARE_NOT_FASTER,
    ]


def _zeroed_by_magnitude(model: LayeredModel, sparsity: Sparsity, globally: bool) -> Iterator[Layer]:
    def read() -> Iterator[Tensor]:
        return (
            weight for layer in model.layers("Finding the threshold") for weight in layer.matrices().values()
        )

    shares = iter(zeros.global_shares(read, float(sparsity))) if globally else None
    for layer in model.layers("Pruning"):
        for weight in layer.matrices().values():
            zeros.magnitude(weight, next(shares) if shares else sparsity)
        yield layer


def _zeroed_on_text(model: LayeredModel, method: str, sparsity: Sparsity, tokens: Tensor) -> Iterator[Layer]:
    stream = Stream(model, tokens)
    for layer in model.layers("Pruning"):
        for stage in stream.through(layer):
            if method == "sparsegpt":
                zeros.sparsegpt(stage.weights.values(), sparsity, stage.hessian())
                continue
            norms = stage.input_norms()
            for weight in stage.weights.values():
                zeros.wanda(weight, sparsity, norms)
        yield layer


def _shrink(
    model: LayeredModel,
    writer: CheckpointWriter,
    method: str,
    width: int,
    remove_layers: int | None,
    tokens: Tensor | None,
) -> list[str]:
    old, changes, removed = model.architecture, [], []
    if remove_layers and tokens is not None:
        removed = depth.least_influential(model, tokens, remove_layers)
        listed = ", ".join(map(str, removed))
        changes.append(f"Layers: {old.layers} -> {old.layers - len(removed)} (without {listed})")
    if width < old.mlp_size:
        changes.append(f"MLP channels: {old.mlp_size} -> {width} ({method})")
    remaining = [index for index in range(old.layers) if index not in removed]
    stream = None if tokens is None or method == "magnitude" else Stream(model, tokens)
    for place, index in enumerate(progress(remaining, "Pruning", unit="layer")):
        layer = model.layer(index)
        if width < old.mlp_size:
            layer = channels.narrowed(layer, _kept_channels(layer, method, width, stream))
        writer.add(replace(layer, index=place).stored(model.dtype))
    writer.add(model.outside_layers())
    writer.finish(depth.smaller_config(model, remaining, width), model.folder)
    return changes


def _kept_channels(layer: Layer, method: str, width: int, stream: Stream | None) -> Tensor:
    if stream is None:
        return channels.by_magnitude(layer, width)
    down = dense_parts(layer.parts)[1].down.name
    for stage in stream.through(layer):
        if (weight := stage.weights.get(down)) is None:
            continue
        if method == "wanda":
            kept = channels.by_activation(weight, width, stage.input_norms())
        else:
            kept = channels.by_refitting(weight, width, stage.hessian())
    return kept
