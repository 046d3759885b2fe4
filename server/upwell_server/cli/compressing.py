"""What `upwell quantize`, `prune` and `distill` share."""

import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

FloatModel = Annotated[str, Argument(help="A hub name or a folder, with float weights.")]
Calibration = Annotated[
    Path | None, Option(help="A text or .jsonl file. Default: text sampled from the model.")
]
Text = Annotated[
    Path | None, Option(help="A text or .jsonl file to score on. Default: prose from Upwell's manual.")
]
Samples = Annotated[
    int | None,
    Option(min=1, max=4096, help="Calibration samples of 512 tokens. Default: 64; gptq, 12 to 64."),
]


def compress(command: str, options: dict[str, Any]) -> None:
    """Runs the pipeline of that name. `options` are its command's parameters."""
    from upwell_export import ExportError

    pipeline, model = importlib.import_module(f"upwell_export.{command}.pipeline"), options.pop("model")
    text = options.pop("text")
    try:
        check_text(model, text, options["calibration"])
        print(getattr(pipeline, command)(model, **options), flush=True)
    except ExportError as error:
        sys.exit(f"upwell {command}: {error}\nNothing was written.")
    print_account(command, model, options["output"], text)


def check_text(original: str, text: Path | None, fitted_to: Path | None) -> None:
    from upwell_engine.errors import EngineError
    from upwell_export import ExportError
    from upwell_export.compression.account import require_scorable

    try:
        require_scorable(original, text, fitted_to)
    except EngineError as error:
        raise ExportError(f"Cannot score {original}: {error}") from error


def print_account(
    command: str, original: str, output: Path, text: Path | None, before: str | None = None
) -> None:
    from upwell_engine.errors import EngineError
    from upwell_export import ExportError
    from upwell_export.compression.account import account

    try:
        print(account(original, output, text, before))
    except (ExportError, EngineError) as error:
        sys.exit(f"upwell {command}: {output} was written, but could not be measured: {error}")
