"""Reads a classifier's training texts, with or without labels."""

import json
from pathlib import Path
from typing import Any

from upwell_export.calibration import read_texts
from upwell_export.distill.recipe import UNLABELLED
from upwell_export.errors import ExportError


def read_examples(path: Path, classes: list[str]) -> list[tuple[str, int]]:
    try:
        if path.suffix.lower() not in (".txt", ".jsonl"):
            raise ValueError("its name must end in .jsonl, or in .txt for one unlabelled text a line")
        texts = read_texts(path)
        if path.suffix.lower() == ".txt":
            return [(text, UNLABELLED) for text in texts]
        lines = enumerate(map(str.strip, path.read_text("utf-8-sig").split("\n")), 1)
        labels = [_label(number, json.loads(line).get("label"), classes) for number, line in lines if line]
        return [(text, label) for text, label in zip(texts, labels, strict=True) if text.strip()]
    except (OSError, ValueError, RecursionError) as error:
        raise ExportError(f"Cannot train on {path}: {error}.") from error


def _label(line: int, label: Any, classes: list[str]) -> int:
    if label is None or label == UNLABELLED:
        return UNLABELLED
    if label in classes:
        return classes.index(label)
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
