"""The HTML report: one file, which loads nothing and runs nothing."""

import os
import tempfile
from pathlib import Path

import jinja2

from upwell_export.compare import charts, table
from upwell_export.compare.recommendation import Recommendation, describe
from upwell_export.compare.results import Comparison, Limits, Weights
from upwell_export.compression.account import NOT_COMPARABLE
from upwell_export.errors import ExportError

MARK = b'<meta name="generator" content="upwell compare">'


def require_writable(path: Path) -> None:
    """An earlier report may be replaced, but nothing else."""
    try:
        if os.path.lexists(path) and not _is_report(path):
            raise ExportError(f"{path} exists, and is not an earlier report; choose another --output")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}") from None


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK in file.read(1024)


def write_report(path: Path, comparison: Comparison, limits: Limits, recommendation: Recommendation) -> None:
    page = _render(comparison, limits, recommendation)
    require_writable(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".upwell-partial-", dir=path.parent) as folder:
            staged = Path(folder, path.name)
            staged.write_text(page, encoding="utf-8", errors="replace")
            staged.replace(path)
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}") from None


def _render(comparison: Comparison, limits: Limits, recommendation: Recommendation) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    variants = [
        {
            "number": number,
            "name": result.name,
            "colour": charts.colour(number),
            "recommended": result is recommendation.result,
            "cells": table.cells(comparison, result),
            **_weight_figures(number, result.weights, comparison.results[0].weights),
        }
        for number, result in enumerate(comparison.results, 1)
    ]
    return template.render(
        variants=variants,
        headings=table.headings(comparison),
        notes=table.notes(comparison),
        reason=recommendation.reason,
        limit=describe(limits),
        cost="speed" if comparison.workloads else "size",
        quality_chart=charts.quality_against_cost(comparison, limits),
        error_chart=charts.error_per_layer(comparison),
    )


def _weight_figures(number: int, weights: Weights | None, reference: Weights | None) -> dict[str, object]:
    if weights is None or reference is None:
        return {"weights": None}
    return {
        "weights": weights,
        "histogram": charts.histogram(number, weights, reference),
        "errors": [_summary(weights.attention_error), _summary(weights.mlp_error)],
    }


def _summary(errors: list[float] | None) -> str:
    if not errors:
        return NOT_COMPARABLE
    if not any(errors):
        return "identical"
    worst = max(errors)
    return f"mean {sum(errors) / len(errors):.1%}, worst {worst:.1%} in layer {errors.index(worst)}"
