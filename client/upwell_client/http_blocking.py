"""Blocking HTTP calls, on httpx."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from upwell_client import errors
from upwell_client.http_codec import JSON_LENGTH_HEADER, EventSplitter, HttpCodec, Reply, Request
from upwell_client.protocol import CONNECT_TIMEOUT, Codec, Exchange


class HttpTransport:
    def __init__(self, url: str) -> None:
        self._url = url
        self._codec = HttpCodec(url)
        self.codec: Codec = self._codec
        # Queueing belongs to the server, which batches what it is given.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=60)
        self._client = httpx.Client(limits=limits, trust_env=False, headers={"Accept-Encoding": "identity"})

    def call(self, exchange: Exchange, timeout: float | None) -> Any:
        with self._send(exchange.request, timeout) as response:
            reply = Reply(response.status_code, response.read(), response.headers.get(JSON_LENGTH_HEADER))
        return exchange.decode(reply)

    def stream(self, exchange: Exchange, timeout: float | None) -> Generator[Any, None, None]:
        deadline = time.monotonic() + (timeout or math.inf)
        with self._send(exchange.request, timeout) as response:
            if response.status_code != httpx.codes.OK:
                raise self._codec.refusal(Reply(response.status_code, response.read()))
            events = EventSplitter()
            for received in response.iter_raw():
                # httpx's timeout bounds each read, not their sum.
                if time.monotonic() > deadline:
                    raise errors.timed_out(self._url, timeout)
                for event in events.feed(received):
                    yield exchange.decode(event)

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _send(self, request: Request, timeout: float | None) -> Iterator[httpx.Response]:
        method, url, body, headers = request
        limits = httpx.Timeout(timeout, connect=min(timeout or math.inf, CONNECT_TIMEOUT))
        try:
            with self._client.stream(method, url, content=body, headers=headers, timeout=limits) as response:
                yield response
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise errors.timed_out(self._url, timeout) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise errors.unreachable(self._url, error) from error
