"""Refuses new requests once the gateway is told to stop, and ends those that outlast the wait."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from upwell_server.apis.common.errors import HttpError
from upwell_server.control import CUT_SHORT, REFUSAL
from upwell_server.gateway.http.responses import Json, error_response


class Admission:
    def __init__(self) -> None:
        self._refusing = False
        self.is_restarting = False
        """`upwell serve` is restarting Triton, and a failed liveness probe would kill it midway."""
        self.idle = asyncio.Event()
        self.idle.set()
        self._open: set[asyncio.Timeout] = set()

    def around(self, app: ASGIApp) -> ASGIApp:
        """Belongs inside `RequestMiddleware`, which counts each request and words its failure."""

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or scope["path"] == "/metrics":
                await app(scope, receive, send)
            elif scope["path"] == "/health/live" and (self._refusing or self.is_restarting):
                await Json({"status": "draining" if self._refusing else "restarting"})(scope, receive, send)
            elif not self._refusing:
                await self._run(app, scope, receive, send)
            else:
                response = error_response(scope["path"], HttpError(503, REFUSAL))
                # A client's next connection may then reach another gateway.
                response.headers["Connection"] = "close"
                await response(scope, receive, send)

        return serve

    def refuse_new_requests(self) -> None:
        self._refusing = True

    def fail_open_requests(self) -> None:
        for limit in self._open:
            if not limit.expired():
                limit.reschedule(0)

    async def _run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._open.add(limit)
                self.idle.clear()
                await app(scope, receive, send)
        except TimeoutError:
            if limit.expired():
                raise HttpError(503, CUT_SHORT) from None
            raise
        finally:
            self._open.discard(limit)
            if not self._open:
                self.idle.set()
