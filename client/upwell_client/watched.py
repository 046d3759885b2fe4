"""The client of the gateway and of batch jobs, whose calls end if their server falls silent.

A host that hangs or vanishes closes no connection, and a call may honestly wait for hours. So a server that
has said nothing for a while is asked something that Triton answers by itself, however busy the engine is.
gRPC's pings cannot do this: Triton drops a connection that sends more than one in five minutes of quiet.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from typing import Any

from upwell_client import errors
from upwell_client.async_client import AsyncClient, transport_for
from upwell_client.plans import INFO_MODEL
from upwell_client.protocol import AsyncTransport, Exchange

SILENCE_SECONDS = 30
PROBE_EVERY_SECONDS = 3
_END = object()


class WatchedClient(AsyncClient):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._transport = WatchedTransport(url, self._transport)


class WatchedTransport:
    def __init__(self, url: str, transport: AsyncTransport) -> None:
        self._url, self._transport = url, transport
        self.codec = transport.codec
        self._waits: set[asyncio.Timeout] = set()
        self._probes: set[asyncio.Task[None]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._quiet_seconds = 0

    async def call(self, exchange: Exchange, timeout: float | None) -> Any:
        return await self._hear(self._transport.call(exchange, timeout))

    async def stream(self, exchange: Exchange, timeout: float | None) -> AsyncGenerator[Any, None]:
        transport = self._transport
        async with aclosing(transport.stream(exchange, timeout)) as replies:
            while (reply := await self._hear(anext(replies, _END))) is not _END:
                yield reply
                if transport is not self._transport:  # It was given up while the reader was away.
                    raise self._silence()

    async def close(self) -> None:
        tasks = [*self._probes, *filter(None, [self._watcher])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._transport.close()

    async def _hear(self, coming: Awaitable[Any]) -> Any:
        if self._watcher is None or self._watcher.done():
            self._quiet_seconds, self._watcher = 0, asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    reply = await coming
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            raise self._silence() from None
        except errors.UpwellError as error:
            if not isinstance(error, errors.Unreachable | errors.DeadlineExceeded):
                self._quiet_seconds = 0
            raise
        self._quiet_seconds = 0
        return reply

    async def _watch(self) -> None:
        """It counts ticks and reads no clock, so a pause of this process is not the server's silence."""
        while True:
            await self._tick()
            if not self._waits:
                return
            self._quiet_seconds += 1
            if self._quiet_seconds > SILENCE_SECONDS:
                await self._give_up()
            elif self._quiet_seconds % PROBE_EVERY_SECONDS == 0:
                # Earlier ones stay open: however late an answer is, it shows life.
                self._probes.add(probe := asyncio.create_task(self._probe()))
                probe.add_done_callback(self._probes.discard)

    async def _tick(self) -> None:
        await asyncio.sleep(1)

    async def _probe(self) -> None:
        with suppress(errors.UpwellError):
            await self.call(self.codec.metadata(INFO_MODEL), 2 * SILENCE_SECONDS)

    async def _give_up(self) -> None:
        """Later calls get new connections, because it may be only the old ones that are dead."""
        old, self._transport, self._quiet_seconds = self._transport, transport_for(self._url), 0
        try:
            while self._waits:
                self._waits.pop().reschedule(0)
            # They must expire first, or closing a gRPC channel would look like their tasks' cancellation.
            await asyncio.sleep(0)
        finally:
            await old.close()

    def _silence(self) -> errors.Unreachable:
        return errors.unreachable(self._url, f"it was silent for {SILENCE_SECONDS} s")
