"""HTTP calls under asyncio, on aiohttp, whose cost per event stays low with hundreds of streams open."""

import math
import socket
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any

import aiohttp

from upwell_client import errors
from upwell_client.http_codec import JSON_LENGTH_HEADER, EventSplitter, HttpCodec, Reply, Request
from upwell_client.protocol import CONNECT_TIMEOUT, Codec, Exchange

# Each call has a connection of its own, and sends nothing while it waits. Without these it would never learn
# that a host which was restarted has forgotten it. macOS has another name for the first.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *arguments: Any, **keywords: Any) -> Any:
        connection = await super().connect(*arguments, **keywords)
        if connection.transport and (stream := connection.transport.get_extra_info("socket")):
            # If it is closed already, the request says so.
            with suppress(OSError):
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in _KEEP_ALIVE.items():
                    if hasattr(socket, name):
                        stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return connection


class AsyncHttpTransport:
    def __init__(self, url: str) -> None:
        self._url = url
        self._codec = HttpCodec(url)
        self.codec: Codec = self._codec
        self._session: aiohttp.ClientSession | None = None

    async def call(self, exchange: Exchange, timeout: float | None) -> Any:
        async with self._send(exchange.request, timeout) as response:
            reply = Reply(response.status, await response.read(), response.headers.get(JSON_LENGTH_HEADER))
        return exchange.decode(reply)

    async def stream(self, exchange: Exchange, timeout: float | None) -> AsyncGenerator[Any, None]:
        async with self._send(exchange.request, timeout) as response:
            if response.status != HTTPStatus.OK:
                raise self._codec.refusal(Reply(response.status, await response.read()))
            events = EventSplitter()
            while received := await response.content.readany():
                for event in events.feed(received):
                    yield exchange.decode(event)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    @asynccontextmanager
    async def _send(self, request: Request, timeout: float | None) -> AsyncIterator[aiohttp.ClientResponse]:
        # A session belongs to the loop that it is made in, which may not have run when the client was made.
        self._session = self._session or aiohttp.ClientSession(
            connector=_Connector(limit=0, keepalive_timeout=60),
            headers={"Accept-Encoding": "identity"},
        )
        method, url, body, headers = request
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_TIMEOUT, ceil_threshold=math.inf)
        try:
            async with self._session.request(
                method, url, data=body, headers=headers, timeout=limits, allow_redirects=False
            ) as response:
                yield response
        except aiohttp.ClientError as error:
            raise errors.unreachable(self._url, " ".join(str(error).split())) from error
        except TimeoutError:
            raise errors.timed_out(self._url, timeout) from None
