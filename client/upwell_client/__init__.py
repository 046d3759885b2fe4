"""Calls an Upwell server over HTTP or gRPC. docs/client.md is the manual."""

from upwell_client.async_client import AsyncClient
from upwell_client.client import Client
from upwell_client.errors import (
    Cancelled,
    DeadlineExceeded,
    InternalError,
    InvalidArgument,
    Unavailable,
    UnknownModel,
    Unreachable,
    UpwellError,
)
from upwell_client.results import Choice, Classification, Completion, Embeddings, Logprob

__all__ = [
    "AsyncClient",
    "Cancelled",
    "Choice",
    "Classification",
    "Client",
    "Completion",
    "DeadlineExceeded",
    "Embeddings",
    "InternalError",
    "InvalidArgument",
    "Logprob",
    "Unavailable",
    "UnknownModel",
    "Unreachable",
    "UpwellError",
]
