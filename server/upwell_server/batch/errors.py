"""What goes wrong with a job, and with one row."""

from typing import Any

from upwell_client.task_store import Model

Outcome = dict[str, Any]
"""`{"result": {...}}` or `{"error": {"code": ..., "message": ...}}`."""


class BatchError(Exception):
    """The job cannot start or go on. What it has written stays good."""


class EngineFailed(BatchError):
    """The engine in this process broke, and one of the open requests may be the cause."""


def difference(before: Model, now: Model) -> str:
    if before.name != now.name:
        return f"the model {before.name}, not {now.name}"
    return f"other weights or engine flags for {now.name} (revision {before.revision}, not {now.revision})"


def failure(code: str, message: object) -> Outcome:
    return {"error": {"code": code, "message": str(message)}}
