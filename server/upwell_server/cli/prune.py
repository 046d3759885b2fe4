"""`upwell prune`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option


def command(
    model: Annotated[str, Argument(help="A hub name or a folder, with float weights.")],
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
    calibration: Annotated[
        Path | None, Option(help="A text or .jsonl file. Default: text sampled from the model.")
    ] = None,
    samples: Annotated[
        int | None, Option(min=1, max=4096, help="Calibration samples of 512 tokens. Default: 64.")
    ] = None,
) -> None:
    """Zero a model's least useful weights, or remove channels and layers, and measure what that cost."""
    options = dict(locals())
    from upwell_engine.errors import EngineError
    from upwell_export import ExportError
    from upwell_export.compression.account import account
    from upwell_export.prune.pipeline import prune

    try:
        print(prune(options.pop("model"), **options), flush=True)
    except ExportError as error:
        sys.exit(f"upwell prune: {error}\nNothing was written.")
    try:
        print(account(model, output))
    except (ExportError, EngineError) as error:
        sys.exit(f"upwell prune: {output} was written, but could not be measured: {error}")
