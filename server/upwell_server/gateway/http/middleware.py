"""What every request passes through: keys, limits, the client's leaving, errors and metrics.

It is plain ASGI, because each streamed chunk goes through it.
"""

import asyncio
import logging
import re
import time
from contextlib import ExitStack, suppress

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from upwell_client import (
    DeadlineExceeded,
    InternalError,
    InvalidArgument,
    UnknownModel,
    Unreachable,
    UpwellError,
)
from upwell_client.errors import ContextLengthExceeded, Overloaded
from upwell_engine import errors
from upwell_server.apis.common.dialect import dialect_of
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.request import CONTEXT, RequestContext
from upwell_server.gateway import metrics
from upwell_server.gateway.http.bodies import Bodies, discard
from upwell_server.gateway.http.responses import ON_FAILURE, PARSED_BODY, error_response
from upwell_server.gateway.keys import Keys
from upwell_server.gateway.quota import OutOfSockets
from upwell_server.gateway.service import Gateway
from upwell_server.gateway.settings import ADMIN_PREFIX

KEYLESS_PATHS = {"/", "/health", "/health/live", "/health/ready", "/metrics", "/docs", "/openapi.json"}
"""Anyone may GET these."""
CLIENT_LEFT = 499
LINGER_SECONDS = 1
KEYLESS_TENANT = "anonymous"
_ADDRESS = re.compile(r"\b\w{1,16}://\S+|(?<![\w.-])(?:\[[\w:.%]+\]|[\w.-]+):\d{2,5}\b")

log = logging.getLogger(__name__)


class RequestMiddleware:
    def __init__(self, app: ASGIApp, keys: Keys, gateway: Gateway, bodies: Bodies) -> None:
        self._app, self._keys, self._gateway, self._settings = app, keys, gateway, gateway.settings
        self._bodies = bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, exchange = time.perf_counter(), _Exchange(self._gateway, receive, send)
        CONTEXT.set(exchange.context)
        metrics.OPEN_REQUESTS.inc()
        try:
            with ExitStack() as held:
                await exchange.run(self._app, scope, await self._admit(scope, receive, held))
        except ClientDisconnect:
            exchange.status = CLIENT_LEFT
        except Exception as error:
            await exchange.fail(scope, as_http_error(error))
        finally:
            # A path that is not a route is the client's text, and would make a series each time.
            route = getattr(scope.get("route"), "path", "other")
            metrics.OPEN_REQUESTS.dec()
            metrics.REQUESTS.labels(route, exchange.status or CLIENT_LEFT).inc()
            metrics.REQUEST_SECONDS.labels(route).observe(time.perf_counter() - began)

    async def _admit(self, scope: Scope, receive: Receive, held: ExitStack) -> bytes:
        headers = dict(scope["headers"])
        context, path, caller = CONTEXT.get(), scope["path"], None
        authorization = headers.get(b"authorization", b"")
        if path.startswith(ADMIN_PREFIX):
            caller = self._keys.admin(authorization)
        elif scope["method"] not in ("GET", "HEAD") or path not in KEYLESS_PATHS:
            caller = self._keys.caller(
                authorization, headers.get((dialect_of(path).key_header or "").encode())
            )
        context.caller, context.user = (
            caller or "",
            headers.get(b"x-upwell-user", b"").decode(errors="replace"),
        )
        context.sampling = {
            "tenant": caller or KEYLESS_TENANT,
            "global_priority": self._settings.global_priority,
        }
        length = int(headers.get(b"content-length", 0))
        try:
            # A probe is always let in, unless it could hold its socket with a slow body.
            if caller is not None or length or b"transfer-encoding" in headers:
                held.enter_context(self._gateway.requests.hold(context.caller))
        except OutOfSockets:
            with suppress(TimeoutError):
                await asyncio.wait_for(discard(receive), LINGER_SECONDS)
            raise
        body, scope[PARSED_BODY] = await self._bodies.read(path, receive, length, held)
        # `curl -d` calls its JSON a form. But so could any web page, which may not send JSON here unasked.
        if b"origin" not in headers:
            scope["headers"] = list((headers | {b"content-type": b"application/json"}).items())
        elif body and not headers.get(b"content-type", b"").startswith(b"application/json"):
            raise HttpError(415, "a request from a web page must have the content type application/json")
        return body


class _Exchange:
    def __init__(self, gateway: Gateway, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._ratings = gateway.ratings
        self.context = RequestContext()
        self._unread: list[Message] = []
        self._complete = False
        self.status = 0

    async def run(self, app: ASGIApp, scope: Scope, body: bytes) -> None:
        """Cancels the app if the client leaves, whatever it is waiting for."""
        self._unread.append({"type": "http.request", "body": body})
        work = asyncio.ensure_future(app(scope, self._replay, self._pass_on))
        self._gone = asyncio.ensure_future(self._receive())
        self._gone.add_done_callback(lambda _: self._complete or work.cancel())
        try:
            await work
        except asyncio.CancelledError:
            if not self._gone.done():
                raise
            raise ClientDisconnect from None
        finally:
            self._gone.cancel()

    async def fail(self, scope: Scope, failure: HttpError) -> None:
        if not self.status:
            response = error_response(scope["path"], failure)
            if isinstance(failure, OutOfSockets):
                response.headers["Connection"] = "close"
            await response(scope, self._receive, self._pass_on)
        elif not self._complete:
            self.status, dialect = failure.status, dialect_of(scope["path"])
            failed = scope.get(ON_FAILURE)
            events = failed(failure) if failed else [dialect.error.of(failure).model_dump()]
            await self._send({"type": "http.response.body", "body": b"".join(map(dialect.frame, events))})

    async def _replay(self) -> Message:
        return self._unread.pop() if self._unread else await asyncio.shield(self._gone)

    async def _pass_on(self, message: Message) -> None:
        if "status" in message and (variant := self.context.variant):
            named = self._ratings.issue(variant, self.context.caller)
            added = [(b"x-upwell-variant", variant.encode()), (b"x-request-id", named.encode())]
            message["headers"] = [*message["headers"], *added]
        await self._send(message)
        if "status" in message:
            self.status = message["status"]
        else:
            self._complete = not message.get("more_body")


def as_http_error(error: Exception) -> HttpError:
    # Whatever failed behind the gateway may say where it is.
    said = _ADDRESS.sub("[address]", str(error))
    match error:
        case HttpError():
            return error
        case ContextLengthExceeded():
            # LiteLLM and Claude Code know this failure by these words, and then shorten the history.
            known = "prompt is too long, so this model's maximum context length is exceeded"
            return HttpError(400, f"{known}: {error}", code="context_length_exceeded")
        case errors.InvalidArgument():
            return HttpError(400, str(error), error.param)
        case InvalidArgument():
            return HttpError(400, str(error))
        case DeadlineExceeded():
            return HttpError(504, "the model did not answer in time")
        case Unreachable():
            log.warning("%s", error)
            return HttpError(503, "the model's server does not answer; try again")
        case UnknownModel():
            # The client's name for the model was known, so it is one of the server's own that is missing.
            return HttpError(503, f"the model's server is not fully loaded: {said}")
        case InternalError():
            log.warning("a request failed: %s", error)
            return HttpError(502, f"the model failed: {said}")
        case UpwellError() | errors.Unavailable():
            return HttpError(429 if isinstance(error, Overloaded) else 503, said)
    log.error("a request failed", exc_info=error)
    return HttpError(500, "the gateway failed; its log says why")
