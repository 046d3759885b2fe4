"""Probes and metrics."""

import asyncio

import prometheus_client
from starlette.responses import PlainTextResponse, Response

from upwell_server.apis.common.dialect import PLAIN
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import JsonObject
from upwell_server.gateway.fleet.backend import Health
from upwell_server.gateway.service import CurrentGateway, Gateway

router = PLAIN.router()


@router.get("/health")
@router.get("/health/ready")
async def ready(gateway: CurrentGateway) -> JsonObject:
    """Whether at least one engine answers now, among those that are given traffic."""
    return await _require(gateway, "ready")


@router.get("/health/live")
async def live(gateway: CurrentGateway) -> JsonObject:
    """As /health/ready, but an engine that its server is restarting also passes."""
    return await _require(gateway, "ready", "restarting")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics() -> Response:
    return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


async def _require(gateway: Gateway, *wanted: Health) -> JsonObject:
    fleet = gateway.fleet
    serving = {each for name in filter(fleet.has_traffic, fleet.variants) for each in fleet.variants[name]}
    # The first good answer decides, so that one hung server does not fail a probe by its slowness.
    probes = [asyncio.ensure_future(backend.health()) for backend in serving]
    try:
        for probe in asyncio.as_completed(probes):
            if (state := await probe) in wanted:
                return {"status": state}
    finally:
        for each in probes:
            each.cancel()
    raise HttpError(503, f"the model's server is {state}")
