"""What goes wrong with a job, and with one row."""

from typing import Any

Outcome = dict[str, Any]
"""`{"result": {...}}` or `{"error": {"code": ..., "message": ...}}`."""


class BatchError(Exception):
    """The job cannot start or go on. What it has written stays good."""


def failure(code: str, message: object) -> Outcome:
    return {"error": {"code": code, "message": str(message)}}
