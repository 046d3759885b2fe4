"""A dialect's routes, answers and failures, as FastAPI's."""

import functools
import inspect
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from upwell_server.apis.common.dialect import Dialect, Route, Stream, dialect_of, encode
from upwell_server.apis.common.errors import HttpError

ON_FAILURE = "upwell.on_failure"
"""The key of `Stream.failed` in the ASGI scope, for the middleware, which catches failures."""
PARSED_BODY = "upwell.parsed_body"
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class _ParsedRequest(Request):
    async def json(self) -> Any:
        return self.scope[PARSED_BODY]


class _ParsedRoute(APIRoute):
    """The middleware has parsed the body. FastAPI would do so again, and on the event loop."""

    def get_route_handler(self) -> Any:
        handle = super().get_route_handler()

        async def with_parsed_body(request: Request) -> Response:
            return await handle(_ParsedRequest(request.scope, request.receive))

        return with_parsed_body


def router_for(dialect: Dialect, service: object) -> APIRouter:
    failure = {"model": dialect.error, "description": "The request was refused, or failed."}
    router = APIRouter(
        tags=[dialect.name], responses={"4XX": failure, "5XX": failure}, route_class=_ParsedRoute
    )
    for route in dialect.routes:
        other_type = dialect.stream_type if route.may_stream else route.media_type
        router.add_api_route(
            route.path,
            _endpoint(dialect, route, service),
            methods=[route.method],
            status_code=route.status,
            responses={200: {"content": {other_type: {}}}} if other_type else None,
        )
    return router


def _endpoint(dialect: Dialect, route: Route, service: object) -> Any:
    handler = functools.partial(route.handler, service)

    async def endpoint(**arguments: Any) -> Response:
        answer = await handler(**arguments)
        if isinstance(answer, Stream):
            return StreamResponse(dialect, answer)
        if answer is None or isinstance(answer, Response):
            return answer or Response(status_code=route.status)
        return Json(answer, route.status)

    endpoint.__name__, endpoint.__doc__ = route.handler.__name__, route.handler.__doc__
    signature = inspect.signature(handler).replace(return_annotation=Response)
    endpoint.__signature__ = signature  # type: ignore[attr-defined]
    return endpoint


def error_response(path: str, error: HttpError) -> Response:
    dialect = dialect_of(path)
    status = dialect.statuses.get(error.status, error.status)
    return Json(dialect.error.of(error).model_dump(), status, _ERROR_HEADERS.get(status))


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


class StreamResponse(Response):
    """Sends its status with the first frame, so that an earlier failure gets its own.

    The next frame is not asked for until the socket has room, so a stalled reader piles nothing up here.
    """

    def __init__(self, dialect: Dialect, stream: Stream) -> None:
        self._frame, self._stream = dialect.frame, stream
        self.background = None
        self.raw_headers = [
            (b"content-type", dialect.stream_type.encode()),
            (b"cache-control", b"no-cache"),
            # Or nginx would hold the stream back.
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[ON_FAILURE] = self._stream.failed
        async with aclosing(self._stream.source), aclosing(self._stream.events) as events:
            piece: list[Any] | None = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while piece is not None:
                if body := b"".join(map(self._frame, piece)):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                piece = await anext(events, None)
        await send({"type": "http.response.body", "body": b""})
