"""What a call can raise, and how the server's messages map onto it."""

import re


class UpwellError(Exception):
    """The base of every error that the client raises. `code` is the name of the server's status."""

    code = "INTERNAL"


class InvalidArgument(UpwellError, ValueError):
    """The request is wrong. Sending it again will not help."""

    code = "INVALID_ARG"


class ContextLengthExceeded(InvalidArgument):
    """The prompt does not fit the model's context."""


class UnknownModel(UpwellError):
    """The server has no ready model of that name and version."""

    code = "NOT_FOUND"


class Unavailable(UpwellError):
    """The server cannot take the request now. It may be sent again later."""

    code = "UNAVAILABLE"


class Overloaded(Unavailable):
    """The server is well, but full."""


class ConversationFull(Overloaded):
    """Too many requests are open in this conversation, whatever the server's load."""


class Unreachable(UpwellError):
    """No Triton server answers at the URL, or the connection broke."""

    code = "UNREACHABLE"


class DeadlineExceeded(UpwellError):
    code = "DEADLINE_EXCEEDED"


class Cancelled(UpwellError):
    """The server gave the request up."""

    code = "CANCELLED"


class InternalError(UpwellError):
    """The server failed."""


_BY_CODE = {
    kind.code: kind
    for kind in (InvalidArgument, UnknownModel, Unavailable, DeadlineExceeded, Cancelled, InternalError)
}
# A stream's errors have no status over gRPC, and always 400 over HTTP, so Triton's own go by how they start.
_BY_OPENING = {
    "Request for unknown model": UnknownModel,
    "Server not ready": Unavailable,
    "Server exiting": Unavailable,
    "Exceeds maximum queue size": Overloaded,
    "This protocol is restricted": InternalError,
    "Stub process": InternalError,
    "Failed to process the request": InternalError,
    "[request id:": InvalidArgument,
    "unexpected inference input": InvalidArgument,
}
_BY_MARK = {
    " [OVERLOADED]": Overloaded,
    " [CONVERSATION_FULL]": ConversationFull,
    " [CONTEXT_LENGTH_EXCEEDED]": ContextLengthExceeded,
}
"""Triton has too few statuses to tell these apart, so Upwell's models add a mark."""
_ENSEMBLE_PREFIX = re.compile(r"^(in ensemble '[^']*', )+")


def error_from(message: str, otherwise: type[UpwellError] = InternalError) -> UpwellError:
    """The error that a server's message stands for. `otherwise` is what its status suggests."""
    message = _ENSEMBLE_PREFIX.sub("", message)
    code, _, reason = message.partition(": ")
    for mark, kind in _BY_MARK.items():
        if code == kind.code and reason.endswith(mark):
            return kind(reason.removesuffix(mark))
    if code in _BY_CODE:
        return _BY_CODE[code](reason or message)
    kinds = (kind for opening, kind in _BY_OPENING.items() if message.startswith(opening))
    return next(kinds, otherwise)(message)


def unreachable(url: str, cause: object) -> Unreachable:
    return Unreachable(f"no answer from {url}: {cause}")


def timed_out(url: str, timeout: float | None) -> DeadlineExceeded:
    return DeadlineExceeded(f"{url} did not finish within {timeout} s")
