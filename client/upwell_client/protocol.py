"""The seam between what a call means and how it travels.

A codec turns a call into an `Exchange` and does no I/O, so blocking and asyncio transports share it.
"""

from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from upwell_client.errors import InvalidArgument
from upwell_client.tensors import RawTensor

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_TIMEOUT = 10.0
MAX_TIMEOUT = 86400

Inputs = dict[str, str | bool | list[int] | list[str]]
"""An LLM request: one string, one flag, a row of token ids or a row of images for each input tensor."""
Outputs = dict[str, list[Any]]
"""An LLM response: each output tensor as a flat list, with strings decoded."""


class Exchange(NamedTuple):
    request: Any
    decode: Callable[[Any], Any]
    """Reads the reply, or each message of a streamed one."""


class Codec(Protocol):
    must_stream_to_cancel: bool
    """Whether the server notices a caller's leaving only once it has sent a response."""

    def generate(self, model: str, inputs: Inputs) -> Exchange:
        """Streams `Outputs`."""

    def infer(
        self, model: str, version: str, inputs: list[RawTensor], outputs: Sequence[str], classes: int = 0
    ) -> Exchange:
        """Gives a list of `RawTensor`. With `classes`, they hold that many of Triton's labelled scores."""

    def ready(self, model: str | None) -> Exchange:
        """Gives a bool."""

    def models(self) -> Exchange:
        """Gives the name of each ready model, once for each version."""

    def metadata(self, model: str) -> Exchange:
        """Gives KServe's model metadata as a dict."""

    def config(self, model: str) -> Exchange:
        """Gives a `ModelConfig`."""


class ModelConfig(NamedTuple):
    max_batch_size: int
    parameters: dict[str, str]
    inputs: list[str]


class Transport(Protocol):
    codec: Codec

    def call(self, exchange: Exchange, timeout: float | None) -> Any: ...
    def stream(self, exchange: Exchange, timeout: float | None) -> Generator[Any, None, None]: ...
    def close(self) -> None: ...


class AsyncTransport(Protocol):
    codec: Codec

    async def call(self, exchange: Exchange, timeout: float | None) -> Any: ...
    def stream(self, exchange: Exchange, timeout: float | None) -> AsyncGenerator[Any, None]: ...
    async def close(self) -> None: ...


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= MAX_TIMEOUT):
        raise InvalidArgument(f"timeout must be above 0 and at most {MAX_TIMEOUT} seconds, not {timeout!r}")
    return timeout


def is_grpc(url: str) -> bool:
    """Also refuses a URL that neither protocol can use."""
    try:
        parts = urlsplit(url)
        has_port = parts.port is not None
    except ValueError as error:
        raise InvalidArgument(f"{url!r} is not a valid URL: {error}") from None
    if parts.hostname and not (parts.query or parts.fragment) and url.isprintable() and " " not in url:
        if parts.scheme in ("http", "https"):
            return False
        if parts.scheme == "grpc" and has_port and not parts.path.strip("/"):
            return True
    raise InvalidArgument(f"the URL must look like http://host:8000 or grpc://host:8001, not {url!r}")
