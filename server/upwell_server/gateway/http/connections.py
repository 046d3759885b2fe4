"""Accepts only as many connections as the process can hold, and closes those that bring no request.

Out of file descriptors, libuv closes new connections unanswered, and gRPC aborts the process.
"""

import asyncio
import functools
import resource
import socket
import time
from contextlib import suppress
from typing import Any, cast

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS_WHEN_FULL = 2.0
PAUSE_SECONDS = 0.02
# macOS reports no hard limit, and yet refuses more than this.
OPEN_MAX = 10240


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = max(soft, OPEN_MAX) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


class Connection(H11Protocol):
    """On h11, which limits the size of headers, as httptools does not. This limits their time.

    uvicorn's only timer runs from an answer to the next byte.
    """

    def __init__(self, client_timeout: float, *state: Any) -> None:
        super().__init__(*state)
        self._client_timeout = client_timeout
        self._deadline: asyncio.TimerHandle | None = None
        self._idle_since = time.monotonic()

    @property
    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def close_if_idle_for(self, seconds: float) -> None:
        if self.is_idle and time.monotonic() - self._idle_since > seconds:
            self.transport.close()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._set_deadline(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._set_deadline(self.is_idle)

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()
        self._set_deadline(self.is_idle and bool(self.conn.trailing_data[0]))

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_deadline(False)
        super().connection_lost(exc)

    def _set_deadline(self, is_awaiting_header: bool) -> None:
        """More bytes do not extend it."""
        if is_awaiting_header:
            self._deadline = self._deadline or self.loop.call_later(
                self._client_timeout, self.transport.close
            )
        elif self._deadline:
            self._deadline.cancel()
            self._deadline = None


class Server(uvicorn.Server):
    """Connections that it has no room for wait in the kernel's backlog."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = asyncio.gather(*map(self._accept, sockets or ()))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        with suppress(asyncio.CancelledError):
            await self._accepting
        await super().shutdown(sockets)

    async def _accept(self, listener: socket.socket) -> None:
        loop, gateway = asyncio.get_running_loop(), cast(FastAPI, self.config.app).state.gateway
        state = self.config, self.server_state, self.lifespan.state
        new = functools.partial(Connection, gateway.settings.client_timeout, *state)
        held = cast(set[Connection], self.server_state.connections)
        opening: set[asyncio.Future[Any]] = set()
        listener.setblocking(False)
        while True:
            while len(held) + len(opening) >= gateway.max_connections:
                for connection in list(held):
                    connection.close_if_idle_for(IDLE_SECONDS_WHEN_FULL)
                await asyncio.sleep(PAUSE_SECONDS)
            try:
                try:
                    # uvloop's own waits a turn of the loop for each, which is long beside many streams.
                    client, _ = listener.accept()
                except BlockingIOError:
                    client, _ = await loop.sock_accept(listener)
            except OSError:
                await asyncio.sleep(PAUSE_SECONDS)
            else:
                opening.add(task := asyncio.ensure_future(loop.connect_accepted_socket(new, client)))
                task.add_done_callback(opening.discard)
