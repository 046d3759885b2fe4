"""This gateway's part in canaries. Each gateway adds what it has seen to the stored state, and judges it."""

import asyncio
import copy
import logging
import secrets
import time
from collections.abc import Callable
from typing import get_args

import msgspec

from upwell_engine.errors import Unavailable
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.gateway import metrics
from upwell_server.gateway.canary.state import Canary, Plan, State, Status, Tally
from upwell_server.gateway.canary.stores import FileStore, RedisStore, decode
from upwell_server.gateway.config import FleetConfig, Route

SYNC_SECONDS = 0.5

Change = Callable[[State], None]

log = logging.getLogger(__name__)


class Rollout:
    def __init__(self, config: FleetConfig, redis: str | None) -> None:
        """Raises if the state cannot be read: without it, traffic might go to a variant that was retired."""
        self._config = config
        self._store: FileStore | RedisStore | None = None
        if len(config.variants) > 1 and config.state_file:
            self._store = RedisStore(redis) if redis else FileStore(config.state_file)
        self._lock = asyncio.Lock()
        self._seen = Tally()
        self._is_cut_off = False
        self.state = State()
        self._adopt(self._apply(lambda state: None))

    @property
    def running(self) -> Canary | None:
        """A canary that cannot be judged, because the store is away, gets no traffic."""
        canary = self.state.running
        return canary if canary and not self._is_cut_off and canary.variant in self._config.variants else None

    def holders(self, route: Route, state: State | None = None) -> dict[str, str]:
        """For each name with a weight in the route's split, the variant that gets its traffic."""
        promoted = (state or self.state).promotions.get(route.key, {})
        return {
            name: promoted[name] if promoted.get(name) in self._config.variants else name
            for name, weight in route.split.items()
            if weight
        }

    def in_service(self, state: State | None = None) -> list[str]:
        held = (variant for route in self._config.routes for variant in self.holders(route, state).values())
        return list(dict.fromkeys(held))

    def is_canary(self, variant: str) -> bool:
        return (canary := self.running) is not None and canary.variant == variant

    def observe_failure(self, variant: str) -> None:
        if self.is_canary(variant):
            self._seen += Tally(requests=1, errors=1)

    def observe_wait(self, variant: str, seconds: float, first_token_seconds: float, is_whole: bool) -> None:
        """An answer that its client left counts only if it was late already, or a hang would go unseen."""
        if (canary := self.running) and canary.variant == variant:
            is_slow = seconds > canary.plan.max_p99 or first_token_seconds > canary.plan.max_p99_first_token
            if is_whole or is_slow:
                self._seen += Tally(requests=1, slow=int(is_slow))

    async def start(self, variant: str, replaces: str | None, plan: Plan) -> None:
        canary_id, now = secrets.token_hex(8), time.time()

        def begin(state: State) -> None:
            if running := state.running:
                if running.id == canary_id:
                    return  # Redis took it, but its answer was lost.
                raise HttpError(409, f"a canary of {running.variant} is running; wait, or roll it back")
            others = [name for name in self.in_service(state) if name != variant]
            if not others:
                raise HttpError(409, f"{variant} has all the traffic already")
            if replaces not in others and (replaces or len(others) > 1):
                raise invalid("replaces", f"must name another variant that has traffic: {', '.join(others)}")
            old = replaces or others[0]
            # Promotions in routes that the file no longer has are dropped here.
            before = {route.key: self.holders(route, state) for route in self._config.routes}
            after = {
                key: {name: variant if holder == old else holder for name, holder in holders.items()}
                for key, holders in before.items()
            }
            state.promotions = before
            state.canary = Canary(canary_id, variant, old, plan, now, before, after)

        await self._change(begin)

    async def roll_back(self) -> None:
        def end(state: State) -> None:
            if not state.canary:
                raise HttpError(404, "there has been no canary")
            state.roll_back("an operator asked for it")

        await self._change(end)

    async def sync(self) -> None:
        seen, self._seen, seen_of = self._seen, Tally(), self.state.canary

        def judge(state: State) -> None:
            if state.canary and seen_of and state.canary.id == seen_of.id:
                state.judge(seen, time.time())

        await self._change(judge)

    async def keep_in_step(self) -> None:
        while self._store:
            await asyncio.sleep(SYNC_SECONDS)
            try:
                await self.sync()
            except Unavailable as error:
                if not self._is_cut_off:
                    log.warning("%s; any canary is paused", error)
                self._is_cut_off = True
                self._show()

    async def _change(self, change: Change) -> None:
        async with self._lock:
            self._adopt(await asyncio.to_thread(self._apply, change))

    def _apply(self, change: Change) -> State:
        store, state = self._store, self.state

        def edit(stored: bytes | None) -> bytes | None:
            nonlocal state
            found = decode(stored, store.place) if store and stored is not None else State()
            # A store that has lost the state, as Redis may in a restart, gets this gateway's copy.
            state = copy.deepcopy(self.state if stored is None else found)
            change(state)
            return None if state == found else msgspec.json.encode(state)

        if store:
            store.update(edit)
        else:
            edit(None)
        return state

    def _adopt(self, state: State) -> None:
        old, new = self.state.canary, state.canary
        self.state, self._is_cut_off = state, False
        if new and not (old and (old.id, old.status, old.share) == (new.id, new.status, new.share)):
            if not old or old.id != new.id:
                self._seen = Tally()
            news = {"running": f"gets {new.share:.1%} of the traffic of", "promoted": "has replaced"}
            log.info(
                "canary: %s %s %s%s",
                new.variant,
                news.get(new.status, "was rolled back to"),
                new.replaces,
                f": {new.reason}" if new.reason else "",
            )
        self._show()

    def _show(self) -> None:
        latest, running = self.state.canary, self.running
        for name in self._config.variants:
            metrics.CANARY_SHARE.labels(name).set(running.share if running and running.variant == name else 0)
            for status in get_args(Status):
                is_so = latest is not None and (latest.variant, latest.status) == (name, status)
                metrics.CANARY_STATE.labels(name, status).set(is_so)
