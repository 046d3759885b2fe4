"""Streamed responses."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from upwell_client import Completion
from upwell_server.apis.common.dialect import Dialect
from upwell_server.gateway.service import Chunks

Frames = AsyncGenerator[bytes, None]


class Stream(Response):
    """Sends its status with the first frame, so that an earlier failure gets its own.

    The next frame is not asked for until the socket has room, so a stalled reader piles nothing up here.
    """

    def __init__(self, dialect: Dialect, source: AsyncGenerator[Any, None], frames: Frames) -> None:
        """`frames` reads `source`. Both are closed however the response ends."""
        self._source, self._frames = source, frames
        self.background = None
        self.raw_headers = [
            (b"content-type", dialect.stream_type.encode()),
            (b"cache-control", b"no-cache"),
            # Or nginx would hold the stream back.
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source), aclosing(self._frames) as frames:
            first = await anext(frames)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for frame in frames:
                if frame:
                    await send({"type": "http.response.body", "body": frame, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


async def merge(streams: Sequence[Chunks]) -> AsyncGenerator[tuple[int, Completion], None]:
    """Each chunk with its stream's index. None comes until all have begun, so any refusal comes first."""
    if len(streams) == 1:
        async with aclosing(streams[0]) as only:
            async for chunk in only:
                yield 0, chunk
        return
    reads = {asyncio.ensure_future(anext(stream, None)): index for index, stream in enumerate(streams)}
    try:
        await asyncio.gather(*reads)
        while reads:
            done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            for read in sorted(done, key=reads.__getitem__):
                index = reads.pop(read)
                if (next_chunk := read.result()) is not None:
                    reads[asyncio.ensure_future(anext(streams[index], None))] = index
                    yield index, next_chunk
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
