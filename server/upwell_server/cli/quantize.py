"""`upwell quantize`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option


def command(
    model: Annotated[str, Argument(help="A hub name or a folder, with float weights.")],
    output: Annotated[Path, Option("--output", "-o", help="A new folder, or a new FILE.gguf.")],
    method: Annotated[
        Literal["rtn", "gptq", "awq"], Option(help="rtn rounds to nearest. gptq and awq calibrate on text.")
    ] = "gptq",
    bits: Annotated[int, Option(help="4 or 8.")] = 4,
    group_size: Annotated[
        int | None, Option(help="Weights to a scale: 128, 64, 32 or 16. Default: the largest that suits.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(help="A text or .jsonl file. Default: text sampled from the model.")
    ] = None,
    samples: Annotated[
        int | None, Option(min=1, max=4096, help="Calibration samples of 512 tokens. Default: 64.")
    ] = None,
) -> None:
    """Quantise a model's linear layers, write it in a standard format, and measure what that cost."""
    options = dict(locals())
    from upwell_engine.errors import EngineError
    from upwell_export import ExportError
    from upwell_export.compression.account import account
    from upwell_export.quantize.pipeline import quantize

    try:
        print(quantize(options.pop("model"), **options), flush=True)
    except ExportError as error:
        sys.exit(f"upwell quantize: {error}\nNothing was written.")
    try:
        print(account(model, output))
    except (ExportError, EngineError) as error:
        sys.exit(f"upwell quantize: {output} was written, but could not be measured: {error}")
