"""Errors that a user can act on. `code` is the name of the matching Triton or gRPC status."""

import traceback
from collections.abc import Collection
from typing import Any


class EngineError(Exception):
    code = "INTERNAL"
    results: list[Any] | None = None
    """When prompts of `LLM.generate` fail in mid-run: each prompt's `Result` or `EngineError`, in order."""


class InvalidArgument(EngineError, ValueError):
    """One request, or one setting, is wrong."""

    code = "INVALID_ARG"

    def __init__(self, message: str, param: str | None = None) -> None:
        """`param` names the field at fault."""
        super().__init__(message)
        self.param = param


class ContextLengthExceeded(InvalidArgument):
    """The prompt is too long. Triton has no such status, and sends it as INVALID_ARG."""

    code = "CONTEXT_LENGTH_EXCEEDED"


class Unavailable(EngineError):
    """The request is fine, but cannot be served now."""

    code = "UNAVAILABLE"


class Overloaded(Unavailable):
    """The server is well, but full. Triton has no such status, and sends it as UNAVAILABLE."""

    code = "OVERLOADED"


class ConversationFull(Overloaded):
    """One client has filled its own conversation's line, whatever the server's load."""

    code = "CONVERSATION_FULL"


class Cancelled(EngineError):
    code = "CANCELLED"

    def __init__(self, message: str = "the client cancelled the request") -> None:
        super().__init__(message)


class DeadlineExceeded(EngineError):
    code = "DEADLINE_EXCEEDED"


class LoadError(EngineError):
    """The model cannot be served: it is missing, damaged, unsupported or too large."""


class NotNative(LoadError):
    """None of Upwell's own model families would run this config rightly."""

    @classmethod
    def option(cls, option: str, value: Any, supported: Collection[str] = ()) -> "NotNative":
        remedy = f"; the supported values are {', '.join(supported)}" if supported else ""
        return cls(f"the model's config sets {option} to {value!r}, which Upwell does not support{remedy}")


def from_code(code: str, message: str) -> EngineError:
    kinds = InvalidArgument, ContextLengthExceeded, Unavailable, Overloaded, Cancelled, DeadlineExceeded
    return next((kind for kind in kinds if kind.code == code), EngineError)(message)


def as_engine_error(error: Exception) -> EngineError:
    """Anything unexpected is logged, and fails its own request only."""
    if isinstance(error, EngineError):
        return error
    traceback.print_exception(error)
    return EngineError(f"{type(error).__name__}: {error}")
