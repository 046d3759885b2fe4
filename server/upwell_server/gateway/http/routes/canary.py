"""/admin/canary, which `upwell canary` calls. `RequestMiddleware` has checked the admin key."""

import asyncio
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from pydantic import ConfigDict

from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import Route
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.fields import JsonObject
from upwell_server.gateway.canary.state import Plan
from upwell_server.gateway.config import VariantName
from upwell_server.gateway.service import Gateway
from upwell_server.gateway.settings import CANARY_PATH

_Plan: Any = fields.body_with(*Plan.schema(), of=Plan)


class CanaryBody(_Plan):
    # A plan that lost a limit would roll out unguarded.
    model_config = ConfigDict(extra="forbid")

    variant: VariantName
    replaces: VariantName | None = None


async def start_canary(gateway: Gateway, body: CanaryBody) -> JsonObject:
    """Needs the admin key. The gateway then judges the steps by itself."""
    fleet, plan = gateway.fleet, Plan(**body.options_given())
    if body.variant not in fleet.variants:
        raise invalid("variant", f"must be one of those in the gateway's config: {', '.join(fleet.variants)}")
    await asyncio.gather(*fleet.probes([body.variant]))
    backends = fleet.pool_of(body.variant).backends
    if not any(backend.state.value == "ready" and backend.llm.value for backend in backends):
        raise HttpError(409, f"{body.variant} has no server whose LLM is ready")
    await fleet.rollout.start(body.variant, body.replaces, plan)
    return _report(gateway)


async def read_canary(gateway: Gateway) -> JsonObject:
    """Needs the admin key. The latest canary, and each route's split after promotions."""
    await gateway.fleet.rollout.sync()
    return _report(gateway)


async def roll_back_canary(gateway: Gateway) -> JsonObject:
    """Needs the admin key. Ends the running canary, or undoes the latest one's promotion."""
    await gateway.fleet.rollout.roll_back()
    return _report(gateway)


def _report(gateway: Gateway) -> JsonObject:
    rollout, routes = gateway.fleet.rollout, []
    for route in gateway.fleet.config.routes:
        split: dict[str, float] = defaultdict(float)
        for name, holder in rollout.holders(route).items():
            split[holder] += route.split[name]
        routes.append(route.model_dump() | {"split": split})
    shown = ("id", "variant", "replaces", "plan", "tallies", "status", "reason")
    canary = rollout.state.canary and asdict(rollout.state.canary)
    return {"canary": canary and {name: canary[name] for name in shown}, "routes": routes}


ROUTES = [
    Route("POST", CANARY_PATH, start_canary, status=202),
    Route("GET", CANARY_PATH, read_canary),
    Route("DELETE", CANARY_PATH, roll_back_canary),
]
