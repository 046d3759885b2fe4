from collections.abc import Iterator
from contextlib import contextmanager


class ExportError(Exception):
    """The model cannot be exported as asked. The repository is as it was."""


class CheckFailed(ExportError):
    """The exported model does not compute what its source does."""


@contextmanager
def explained(what: str, kind: type[ExportError] = ExportError, *, keep_ours: bool = False) -> Iterator[None]:
    """Says `what` went wrong, and quotes the start of the error that a user's code or a library raised."""
    try:
        yield
    except Exception as error:
        if keep_ours and isinstance(error, ExportError):
            raise
        raise kind(f"{what} {type(error).__name__}: {' '.join(str(error).split())[:600]}") from error
