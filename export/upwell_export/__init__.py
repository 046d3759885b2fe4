"""Export a model as a Triton model, with proof that it computes the same thing."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from upwell_export.errors import CheckFailed, ExportError

if TYPE_CHECKING:
    from upwell_export.distill.module import distill_module
    from upwell_export.pipeline import export
    from upwell_export.prune.module import Pruned, prune_module
    from upwell_export.report import Report

__all__ = ["CheckFailed", "ExportError", "Pruned", "Report", "distill_module", "export", "prune_module"]

# ONNX Runtime would otherwise report its use to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "Pruned": "prune.module",
    "Report": "report",
    "distill_module": "distill.module",
    "export": "pipeline",
    "prune_module": "prune.module",
}


def __getattr__(name: str) -> Any:
    # `upwell serve` imports this package to tell a model's kind, and may lack the [export] extra.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
