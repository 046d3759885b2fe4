"""Reads a classifier's training texts, with or without labels."""

import json
from pathlib import Path
from typing import Any

from upwell_export.calibration import field, read_records
from upwell_export.distill.recipe import UNLABELLED
from upwell_export.errors import ExportError


def read_examples(path: Path, classes: list[str]) -> list[tuple[str, int]]:
    try:
        if path.suffix.lower() not in (".txt", ".jsonl"):
            raise ValueError("its name must end in .jsonl, or in .txt for one unlabelled text a line")
        return [
            (text, _label(line, field(fields, "label"), classes))
            for line, text, fields in read_records(path)
            if text.strip()
        ]
    except (OSError, ValueError, RecursionError) as error:
        raise ExportError(f"Cannot train on {path}: {error}.") from error


def _label(line: int, label: Any, classes: list[str]) -> int:
    if label is None or label == UNLABELLED:
        return UNLABELLED
    numbers = {name: number for number, name in enumerate(classes)}
    if isinstance(label, str) and (number := field(numbers, label.strip())) is not None:
        return int(number)
    # pandas writes 1.0 for 1 in a column that has gaps.
    if type(label) in (int, float) and label in range(len(classes)):
        if (name := str(int(label))) in classes and classes.index(name) != label:
            raise ValueError(
                f'line {line} has the label {name}, which may be the class "{name}" or the class number '
                f'{name}, "{classes[int(label)]}". Write the class\'s name in quotes'
            )
        return int(label)
    raise ValueError(
        f"line {line} has the label {json.dumps(label)}, which is neither a number from 0 to "
        f"{len(classes) - 1} nor one of the teacher's classes: {', '.join(classes[:20])}"
    )
