"""Errors that a user can act on. `code` is the name of the matching Triton or gRPC status."""

from typing import Any


class EngineError(Exception):
    code = "INTERNAL"
    results: list[Any] | None = None
    """When prompts of `LLM.generate` fail in mid-run: each prompt's `Result` or `EngineError`, in order."""


class InvalidArgument(EngineError, ValueError):
    """One request, or one setting, is wrong."""

    code = "INVALID_ARG"


class Unavailable(EngineError):
    """The request is fine, but there is no room for it now."""

    code = "UNAVAILABLE"


class DeadlineExceeded(EngineError):
    code = "DEADLINE_EXCEEDED"


class LoadError(EngineError):
    """The model cannot be served: it is missing, damaged, unsupported or too large."""


def from_code(code: str, message: str) -> EngineError:
    kinds = {kind.code: kind for kind in (InvalidArgument, Unavailable, DeadlineExceeded)}
    return kinds.get(code, EngineError)(message)
