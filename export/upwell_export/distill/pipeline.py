"""From a teacher's and a student's checkpoints to a trained student."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import transformers

from upwell_engine.checkpoints.checkpoint import Checkpoint as Weights
from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.errors import LoadError
from upwell_engine.models.config import read_json_object
from upwell_engine.runtime.host import memory_limit
from upwell_export.compression.output import require_new
from upwell_export.distill.checkpoint import SECONDS_BETWEEN_SAVES, open_checkpoint
from upwell_export.distill.classifier import ClassifierTask, is_classifier
from upwell_export.distill.language import DEFAULTS, LENGTH, LanguageTask
from upwell_export.distill.recipe import Recipe
from upwell_export.errors import ExportError

SHORTEST_LENGTH = 8


@dataclass(frozen=True)
class Summary:
    output: Path
    lines: list[str]
    is_language_model: bool

    def __str__(self) -> str:
        return "\n".join([f"Wrote {self.output}", *self.lines])


def distill(
    teacher: str,
    student: str,
    output: Path,
    *,
    data: Path | None = None,
    length: int = LENGTH,
    layers_at_once: int | None = None,
    checkpoint_seconds: float = SECONDS_BETWEEN_SAVES,
    **options: Any,
) -> Summary:
    """`options` are the fields of `Recipe`, where None means the default for the kind of model."""
    options = {name: value for name, value in options.items() if value is not None}
    recipe = Recipe(**options)
    if length < SHORTEST_LENGTH:
        raise ExportError(f"--length must be at least {SHORTEST_LENGTH}, not {length}.")
    if layers_at_once is not None and layers_at_once < 1:
        raise ExportError(f"--layers-at-once must be at least 1, not {layers_at_once}.")
    if output.suffix.lower() == ".gguf":
        raise ExportError("The output is a folder. `upwell quantize` can then turn it into a GGUF file.")
    require_new(output)
    run: dict[str, Any] = {"data": _digest(data)}
    transformers.logging.disable_progress_bar()
    task: LanguageTask | ClassifierTask
    try:
        if teacher.lower().endswith(".gguf") or not _classifies(teacher):
            recipe = Recipe(**(DEFAULTS | options))
            task = LanguageTask(teacher, student, recipe, data, length, layers_at_once, memory_limit())
        elif data is None:
            raise ExportError("A classifier cannot write its own training text. Give --data FILE.")
        elif layers_at_once:
            raise ExportError("--layers-at-once is for causal language models. A classifier trains whole.")
        else:
            task = ClassifierTask(teacher, student, recipe, data, length)
        for role, name in (("teacher", teacher), ("student", student)):
            run[role] = Weights(fetch_checkpoint(name), "").fingerprint(lambda file: file.stat().st_mtime_ns)
    except LoadError as error:
        raise ExportError(str(error)) from error
    run |= asdict(recipe) | {"length": length, "layers_at_once": layers_at_once}
    folder = output.with_name(f"{output.name}.checkpoint")
    with open_checkpoint(folder, run, checkpoint_seconds) as checkpoint:
        lines = task.run(checkpoint, output)
    return Summary(output, lines, isinstance(task, LanguageTask))


def _classifies(model: str) -> bool:
    return is_classifier(read_json_object(fetch_checkpoint(model) / "config.json").get("architectures"))


def _digest(data: Path | None) -> str | None:
    if data is None:
        return None
    if data.exists() and not data.is_file():
        raise ExportError(f"Cannot train on {data}: it must be a regular file, which can be read again.")
    try:
        with data.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ExportError(f"Cannot train on {data}: {error.strerror}.") from error
