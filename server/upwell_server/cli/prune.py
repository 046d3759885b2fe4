"""`upwell prune`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from upwell_server.cli.compressing import Calibration, FloatModel, Samples, Text, compress


def command(
    model: FloatModel,
    output: Annotated[Path, Option("--output", "-o", help="A new folder.")],
    method: Annotated[
        Literal["magnitude", "wanda", "sparsegpt"],
        Option(help="How to choose weights or channels. wanda and sparsegpt calibrate on text."),
    ] = "sparsegpt",
    sparsity: Annotated[
        str | None,
        Option(help="The share of weights to zero, or 2:4. Default: 0.5. Zeros alone gain no speed."),
    ] = None,
    globally: Annotated[
        bool, Option("--global", help="With magnitude: one threshold for the model, not one per matrix.")
    ] = False,
    remove_channels: Annotated[
        float | None, Option(help="Remove this share of each MLP's channels, such as 0.25.")
    ] = None,
    remove_layers: Annotated[int | None, Option(help="Remove this many whole layers.")] = None,
    calibration: Calibration = None,
    samples: Samples = None,
    text: Text = None,
) -> None:
    """Zero a model's least useful weights, or remove channels and layers, and measure what that cost."""
    compress("prune", dict(locals()))
