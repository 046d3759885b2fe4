"""The gateway as an ASGI application."""

import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from upwell_server.apis import ollama, tgi
from upwell_server.apis.common.dialect import dialect_of
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import explain, with_exact_bounds
from upwell_server.apis.openai import chat, completions, embeddings, models
from upwell_server.gateway.config import FleetConfig
from upwell_server.gateway.http.middleware import KEYLESS_PATHS, RequestMiddleware
from upwell_server.gateway.http.routes import canary, conversation, feedback, health, predict, tasks
from upwell_server.gateway.keys import Keys
from upwell_server.gateway.service import Gateway
from upwell_server.gateway.settings import GatewaySettings

ROUTERS = [
    each.router
    for each in (chat, completions, embeddings, models, tgi, ollama, conversation, predict, tasks, health)
] + [feedback.router, canary.router]


def create_app(fleet: FleetConfig, settings: GatewaySettings, keys: Keys) -> FastAPI:
    gateway = Gateway(fleet, settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        gateway.start()
        yield
        await gateway.close()

    app = FastAPI(
        title="Upwell gateway",
        version=gateway.version,
        lifespan=lifespan,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={RequestValidationError: _refuse_body, HTTPException: _refuse_route},
    )
    app.state.gateway = gateway
    app.add_middleware(RequestMiddleware, keys=keys, gateway=gateway)
    for router in ROUTERS:
        app.include_router(router)
    describe = app.openapi
    app.openapi = functools.cache(lambda: with_exact_bounds(describe()))  # type: ignore[method-assign]
    if keys:
        _declare_keys(app.openapi())
    return app


async def _refuse_body(request: Request, error: RequestValidationError) -> Response:
    raise explain(error) from None


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    failure = HttpError(error.status_code, f"{request.method} {request.scope['path'][:200]}: {error.detail}")
    response = dialect_of(request.scope["path"]).error_response(failure)
    response.headers.update(error.headers or {})
    return response


def _declare_keys(schema: dict[str, Any]) -> None:
    schema["components"]["securitySchemes"]["key"] = {"type": "http", "scheme": "bearer"}
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            if method != "get" or path not in KEYLESS_PATHS:
                operation.setdefault("security", [{"key": []}])
