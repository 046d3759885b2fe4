"""Calls an Upwell server over HTTP or gRPC. docs/reference/client.md is the manual."""

from upwell_client.async_client import AsyncClient
from upwell_client.client import Client
from upwell_client.errors import (
    Cancelled,
    ContextLengthExceeded,
    DeadlineExceeded,
    InternalError,
    InvalidArgument,
    Overloaded,
    Unavailable,
    UnknownModel,
    Unreachable,
    UpwellError,
)
from upwell_client.results import Choice, Classification, Completion, Embeddings, Logprob, Ranked, ToolCall
from upwell_client.task_store import Task
from upwell_client.tasks import Tasks

__all__ = [
    "AsyncClient",
    "Cancelled",
    "Choice",
    "Classification",
    "Client",
    "Completion",
    "ContextLengthExceeded",
    "DeadlineExceeded",
    "Embeddings",
    "InternalError",
    "InvalidArgument",
    "Logprob",
    "Overloaded",
    "Ranked",
    "Task",
    "Tasks",
    "ToolCall",
    "Unavailable",
    "UnknownModel",
    "Unreachable",
    "UpwellError",
]
