class ExportError(Exception):
    """The model cannot be exported as asked. The repository is as it was."""


class CheckFailed(ExportError):
    """The exported model does not compute what its source does."""


def cause_of(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return f"{type(error).__name__}: {str(error).strip()[:600]}"
