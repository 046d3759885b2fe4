"""`upwell quantize`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from upwell_server.cli.compressing import Calibration, FloatModel, Samples, Text, compress


def command(
    model: FloatModel,
    output: Annotated[Path, Option("--output", "-o", help="A new folder, or a new FILE.gguf.")],
    method: Annotated[
        Literal["rtn", "gptq", "awq"], Option(help="rtn rounds to nearest. gptq and awq calibrate on text.")
    ] = "gptq",
    bits: Annotated[int, Option(help="4 or 8.")] = 4,
    group_size: Annotated[
        int | None, Option(help="Weights to a scale: 128, 64, 32 or 16. Default: the largest that suits.")
    ] = None,
    calibration: Calibration = None,
    samples: Samples = None,
    text: Text = None,
) -> None:
    """Quantise a model's linear layers, write it in a standard format, and measure what that cost."""
    compress("quantize", dict(locals()))
