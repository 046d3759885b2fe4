"""The gateway as an ASGI application."""

import functools
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from upwell_server.apis.common.dialect import PLAIN, Dialect, dialects
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import explain
from upwell_server.gateway.config import FleetConfig
from upwell_server.gateway.http.bodies import Bodies
from upwell_server.gateway.http.middleware import KEYLESS_PATHS, RequestMiddleware
from upwell_server.gateway.http.responses import error_response, router_for
from upwell_server.gateway.http.routes import canary, conversation, feedback, health, predict, tasks
from upwell_server.gateway.keys import Keys
from upwell_server.gateway.service import Gateway
from upwell_server.gateway.settings import ADMIN_PREFIX, GatewaySettings

OWN_ROUTES = [
    route for each in (conversation, predict, tasks, health, feedback, canary) for route in each.ROUTES
]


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
    spoken = [*dialects(), Dialect(PLAIN.name, OWN_ROUTES)]
    bodies = Bodies(settings, {route.path for each in spoken for route in each.routes if route.takes_images})
    app.add_middleware(RequestMiddleware, keys=keys, gateway=gateway, bodies=bodies)
    if settings.cors_origins:
        # Outermost: a browser's preflight has no key, and a page must be able to read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins.split(","),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id", "X-Upwell-Variant"],
        )
    for dialect in spoken:
        app.include_router(router_for(dialect, gateway))
    app.add_route("/", health.greet)
    describe = app.openapi
    app.openapi = functools.cache(lambda: _completed(describe(), bool(keys)))  # type: ignore[method-assign]
    return app


async def _refuse_body(request: Request, error: RequestValidationError) -> Response:
    raise explain(error.errors(), error.body) from None


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    failure = HttpError(error.status_code, f"{request.method} {request.scope['path'][:200]}: {error.detail}")
    response = error_response(request.scope["path"], failure)
    response.headers.update(error.headers or {})
    return response


def _completed(description: dict[str, Any], has_keys: bool) -> dict[str, Any]:
    """Declares the keys. And FastAPI makes every bound a float, as which a seed's are written too wide."""
    schemes = description["components"].setdefault("securitySchemes", {})
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            is_admin = path.startswith(ADMIN_PREFIX)
            if is_admin or (has_keys and (method != "get" or path not in KEYLESS_PATHS)):
                name = "admin" if is_admin else "key"
                schemes[name], operation["security"] = {"type": "http", "scheme": "bearer"}, [{name: []}]

    def number(spelled: str) -> float:
        return int(value) if (value := float(spelled)).is_integer() else value

    return json.loads(json.dumps(description), parse_float=number)
