"""Upwell's inference engine. `LLM` is its offline interface."""

from typing import TYPE_CHECKING, Any

from upwell_engine.errors import EngineError
from upwell_engine.request import SamplingParams

if TYPE_CHECKING:
    from upwell_engine.llm import LLM

__all__ = ["LLM", "EngineError", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Every Triton model imports this package for its data types, and must not pay for torch.
    if name == "LLM":
        from upwell_engine.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
