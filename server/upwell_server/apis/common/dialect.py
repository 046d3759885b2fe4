"""What an API dialect is: its routes, how it frames a stream and words a failure, and where its key is."""

import functools
import importlib
import pkgutil
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import msgspec
from pydantic import BaseModel

from upwell_client.pacing import paced
from upwell_server.apis.common.errors import HttpError

EVENT_STREAM = "text/event-stream"
JSON_LINES = "application/x-ndjson"

Events = AsyncGenerator[list[Any], None]
"""Each list is sent in one piece."""

encode = msgspec.json.Encoder().encode


async def encode_each(items: Iterable[Any]) -> list[msgspec.Raw]:
    """For lists that grow with the request, and could hold up everyone if built and encoded in one go."""
    return [msgspec.Raw(encode(item)) async for item in paced(items)]


class PlainError(BaseModel):
    error: str

    @classmethod
    def of(cls, failure: HttpError) -> "PlainError":
        return cls(error=failure.message)


def server_sent_event(value: Any) -> bytes:
    return b"data: %b\n\n" % on_one_line(encode(value))


def named_event(value: Any) -> bytes:
    """A server-sent event, which has the name of its `type` if it has one."""
    name = value.get("type") if isinstance(value, dict) else None
    return (b"event: %b\n" % name.encode() if name else b"") + server_sent_event(value)


def json_line(value: Any) -> bytes:
    return on_one_line(encode(value)) + b"\n"


def on_one_line(json: bytes) -> bytes:
    if not json.isascii():
        # JSON leaves these as they are, but Python's clients end a line at each.
        for character in "\x85\u2028\u2029":
            json = json.replace(character.encode(), b"\\u%04x" % ord(character))
    return json


class Stream(NamedTuple):
    """A streamed answer. `events` reads `source`, and both are closed however the response ends."""

    source: AsyncGenerator[Any, None]
    events: Events
    failed: Callable[[HttpError], list[Any]] | None = None
    """The last events after a failure, where they are not just the dialect's error."""


class Route(NamedTuple):
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    """Takes a `Service`, then a `body` or the path's parameters. Returns JSON data or a `Stream`."""
    may_stream: bool = False
    status: int = 200
    media_type: str | None = None
    """Of an answer that is neither JSON nor a stream."""
    takes_images: bool = False
    """They do not count towards the limit on its body."""


@dataclass(frozen=True)
class Dialect:
    name: str
    routes: Sequence[Route] = ()
    other_paths: Sequence[str] = ()
    """Patterns of further paths whose failures it words."""
    error: Any = PlainError
    """A model with the class method `of`."""
    statuses: Mapping[int, int] = field(default_factory=dict)
    stream_type: str = EVENT_STREAM
    frame: Callable[[Any], bytes] = server_sent_event
    key_header: str | None = None
    """One that holds the bare API key, in lower case. `Authorization: Bearer` is always taken too."""


PLAIN = Dialect("Upwell")


@functools.cache
def dialects() -> list[Dialect]:
    """The `DIALECT` of each module in `upwell_server.apis`."""
    apis = importlib.import_module(__name__.rsplit(".", 2)[0])
    names = [each.name for each in pkgutil.iter_modules(apis.__path__) if each.name != "common"]
    return [importlib.import_module(f"{apis.__name__}.{name}").DIALECT for name in names]


def dialect_of(path: str) -> Dialect:
    exact = (each for each in dialects() for route in each.routes if route.path == path)
    near = (each for each in dialects() for pattern in each.other_paths if fnmatchcase(path, pattern))
    return next(exact, None) or next(near, PLAIN)
