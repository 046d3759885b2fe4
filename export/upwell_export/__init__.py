"""Export a PyTorch or Hugging Face model as a Triton model, with proof that it computes the same thing."""

from upwell_export.distill.module import distill_module
from upwell_export.errors import CheckFailed, ExportError
from upwell_export.pipeline import export
from upwell_export.prune.module import Pruned, prune_module
from upwell_export.report import Report

__all__ = ["CheckFailed", "ExportError", "Pruned", "Report", "distill_module", "export", "prune_module"]
