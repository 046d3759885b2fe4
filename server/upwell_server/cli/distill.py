"""`upwell distill`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from upwell_server.cli.compressing import Text, check_text, print_account


def command(
    teacher: Annotated[str, Argument(help="A causal LM or a sequence classifier: a hub name or a folder.")],
    student: Annotated[str, Argument(help="The model to train, such as the output of upwell prune.")],
    output: Annotated[Path, Option("--output", "-o", help="A new folder.")],
    data: Annotated[
        Path | None,
        Option(
            "--data",
            "--calibration",
            help="A text or .jsonl file to train on. Default for a causal LM: text sampled from the teacher.",
        ),
    ] = None,
    steps: Annotated[int, Option(help="Updates of the student.")] = 200,
    batch_size: Annotated[
        int | None, Option(help="Texts in a step. Default: 4 for a causal LM, 16 for a classifier.")
    ] = None,
    length: Annotated[int, Option(help="The most tokens in a text.")] = 256,
    learning_rate: Annotated[float, Option(help="Adam's, at its peak.")] = 1e-4,
    temperature: Annotated[
        float | None, Option(help="Softens both models' answers. Default: 1 for a causal LM, else 2.")
    ] = None,
    hard_weight: Annotated[float, Option(help="The hard labels' share of the loss. The rest is KL.")] = 0.1,
    layers_at_once: Annotated[
        int | None, Option(help="Train a causal LM this many layers at a time, to save memory. Default: all.")
    ] = None,
    seed: Annotated[int, Option(help="Decides the sampled text, its order, and dropout.")] = 0,
    checkpoint_seconds: Annotated[float, Option(help="Time between saves to OUTPUT.checkpoint.")] = 300,
    text: Text = None,
) -> None:
    """Train a student to follow a teacher. After an interruption, the same command resumes."""
    options = dict(locals())
    del options["text"]
    from upwell_export import ExportError
    from upwell_export.distill.pipeline import distill

    try:
        check_text(teacher, text, data)
        summary = distill(**options)
    except ExportError as error:
        sys.exit(f"upwell distill: {error}\nNo model was written.")
    print(summary, flush=True)
    if summary.is_language_model:
        print_account("distill", teacher, output, text, before=student)
