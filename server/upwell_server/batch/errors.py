"""What goes wrong with a job, and with one row."""

from typing import Any

Outcome = dict[str, Any]
"""`{"result": {...}}` or `{"error": {"code": ..., "message": ...}}`."""


class BatchError(Exception):
    """The job cannot start or go on. What it has written stays good."""


class EngineFailed(BatchError):
    """The engine in this process broke, and one of the open requests may be the cause."""


def failure(code: str, message: object) -> Outcome:
    return {"error": {"code": code, "message": str(message)}}
