"""Probes and metrics."""

import asyncio

import prometheus_client
from starlette.responses import PlainTextResponse, Response

from upwell_server.apis.common.dialect import Route
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import JsonObject
from upwell_server.gateway.fleet.backend import Health
from upwell_server.gateway.service import Gateway


async def ready(gateway: Gateway) -> JsonObject:
    """Whether at least one engine answers now, among those that are given traffic."""
    return await _require(gateway, "ready")


async def live(gateway: Gateway) -> JsonObject:
    """As /health/ready, but an engine that its server is restarting also passes."""
    return await _require(gateway, "ready", "restarting")


async def metrics(gateway: Gateway) -> Response:
    return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


async def greet(request: object) -> Response:
    """Ollama's clients look at / to see whether a server is running."""
    return PlainTextResponse("Upwell is running")


async def _require(gateway: Gateway, *wanted: Health) -> JsonObject:
    fleet = gateway.fleet
    # The first good answer decides, so that one hung server does not fail a probe by its slowness.
    probes = [asyncio.ensure_future(each) for each in fleet.probes(filter(fleet.has_traffic, fleet.variants))]
    try:
        for probe in asyncio.as_completed(probes):
            if (state := await probe) in wanted:
                return {"status": state}
    finally:
        for each in probes:
            each.cancel()
    raise HttpError(503, f"the model's server is {state}")


ROUTES = [
    Route("GET", "/health", ready),
    Route("GET", "/health/ready", ready),
    Route("GET", "/health/live", live),
    Route("GET", "/metrics", metrics, media_type="text/plain"),
]
