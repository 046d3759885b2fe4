import os
import sys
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
        text = str(error).strip()
        if "Traceback of TorchScript" in text:  # It puts the model's source before the cause.
            text = text.splitlines()[-1].removeprefix("RuntimeError: ")
        raise kind(f"{what} {type(error).__name__}: {' '.join(text.split())[:600]}") from error


@contextmanager
def silenced(descriptor: int) -> Iterator[None]:
    """For a library whose C++ logs straight to standard output or standard error."""
    stream = sys.stdout if descriptor == 1 else sys.stderr
    stream.flush()
    kept = os.dup(descriptor)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        stream.flush()
        os.dup2(kept, descriptor)
        os.close(kept)
