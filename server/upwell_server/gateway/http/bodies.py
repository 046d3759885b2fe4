"""Reads a request's body within the limits, and lets through only JSON that can be written again."""

import asyncio
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import parse_json
from upwell_server.apis.common.request import current_context
from upwell_server.gateway.settings import GatewaySettings
from upwell_server.inline_images import MAX_SPELLED_BYTES, aside, size_without_images

IMAGE_ROOM_BYTES = 2**30
"""For all that open requests' bodies have beyond --max-body-mb."""


class Bodies:
    def __init__(self, settings: GatewaySettings, image_paths: Collection[str]) -> None:
        self._limit, self._timeout = settings.max_body_mb * 2**20, settings.client_timeout
        self._image_paths = image_paths
        self._held: Counter[str] = Counter()

    async def read(
        self, path: str, receive: Receive, declared_length: int, request: ExitStack
    ) -> tuple[bytes, Any]:
        """As it came, and parsed. A large body keeps its room until `request` ends."""
        most = self._limit + (MAX_SPELLED_BYTES if path in self._image_paths else 0)
        if declared_length > most:
            raise self._too_large(most)
        body, room = bytearray(), self._limit
        try:
            async with asyncio.timeout(self._timeout):
                async for piece in (pieces := _pieces(receive)):
                    body += piece
                    if len(body) > most:
                        raise self._too_large(most)
                    if len(body) > room:
                        room = declared_length or most
                        if not request.enter_context(self._hold(room - self._limit)):
                            body.clear()
                            async for _ in pieces:  # As in `discard`.
                                pass
                            raise HttpError(429, "the gateway holds as many images as it can; try again")
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive within {self._timeout} s") from None
        is_large = len(body) > self._limit
        if is_large and await aside(True, size_without_images, body) > self._limit:
            raise self._too_large(most)
        return await aside(is_large, _parsed, body)

    @contextmanager
    def _hold(self, size: int) -> Iterator[bool]:
        """A key may hold as much as stays free, so some is left for the next."""
        caller = current_context().caller
        taken = size if self._held[caller] + size <= IMAGE_ROOM_BYTES - self._held.total() - size else 0
        self._held[caller] += taken
        try:
            yield bool(taken)
        finally:
            self._held[caller] -= taken

    def _too_large(self, most: int) -> HttpError:
        more = f", and {MAX_SPELLED_BYTES >> 20} MiB of images in base64" if most > self._limit else ""
        return HttpError(413, f"the body may have at most {self._limit >> 20} MiB (--max-body-mb){more}")


async def discard(receive: Receive) -> None:
    """Closing a socket with a body unread resets it, and the client would lose its refusal."""
    async for _ in _pieces(receive):
        pass


async def _pieces(receive: Receive) -> AsyncIterator[bytes]:
    while (message := await receive())["type"] != "http.disconnect":
        yield message["body"]
        if not message.get("more_body"):
            return
    raise ClientDisconnect


def _parsed(given: bytearray) -> tuple[bytes, Any]:
    body = bytes(given).removeprefix(BOM_UTF8)
    try:
        return body, parse_json(body) if body else None
    except ValueError as error:
        raise HttpError(400, f"the body cannot be read as JSON: {error}") from None
