"""Takes tasks and rows from Redis, and answers them."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from contextlib import aclosing, closing, suppress
from typing import Any

from upwell_client import Unavailable, UpwellError
from upwell_client.task_store import TaskStore
from upwell_server.batch.backend import RETRY_SECONDS, Backend, cancel_all, race
from upwell_server.batch.claims import Claim, Claims, Entry
from upwell_server.batch.errors import BatchError, EngineFailed, Outcome, failure

DEATHS_IN_COMPANY = 2
"""After so many, a task runs alone, so that one which kills workers takes no others with it."""
DEATHS = 4

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, store: TaskStore, backend: Backend, claim_seconds: float) -> None:
        """A task goes to another worker once this one has been silent for `claim_seconds`."""
        self._store, self._backend, self._claim_seconds = store, backend, claim_seconds
        self._claims: Claims
        self._held: dict[Entry, asyncio.Task[None]] = {}
        self._finished: asyncio.Queue[tuple[Claim, Outcome | None] | Exception] = asyncio.Queue()
        self._freed = asyncio.Event()
        self._next_search = 0.0
        self._redis_is_away = False

    async def run(self) -> None:
        """Runs until it is cancelled, or its backend fails. Unless it crashed, it gives its tasks back."""
        with closing(self._store):
            async with aclosing(self._backend):
                with suppress(Unavailable):  # A wrong password shows before the model is loaded.
                    await asyncio.to_thread(self._store.models)
                model = await self._backend.start()
                self._claims = Claims(self._store, model, self._claim_seconds, bool(self._backend.info))
                await self._redis(self._claims.join)
                log.info("Worker %s is ready, with %s (revision %s).", self._claims.name, *model)
                try:
                    await race(self._take(), self._report(), self._keep(), self._backend.watch())
                except EngineFailed:
                    # This must count as a death, or a task that breaks engines would go round for ever.
                    raise
                except (asyncio.CancelledError, BatchError, UpwellError):
                    with suppress(Unavailable):
                        self._claims.give_back(self._held)
                    raise
                finally:
                    await cancel_all(list(self._held.values()))
                    with suppress(UpwellError):
                        self._claims.leave()

    async def _take(self) -> None:
        while True:
            await self._until_fewer_than(self._backend.capacity)
            room = self._backend.capacity - len(self._held)
            abandoned = await self._abandoned(room)
            if suspect := next((each for each in abandoned if each.deaths >= DEATHS_IN_COMPANY), None):
                await self._until_fewer_than(1)
                self._start(await self._redis(self._claims.take_over, [suspect]))
                await self._until_fewer_than(1)
            elif abandoned:
                self._start(await self._redis(self._claims.take_over, abandoned))
            else:
                self._start(await self._redis(self._claims.take_new, room))

    async def _abandoned(self, count: int) -> list[Entry]:
        if time.monotonic() < self._next_search:
            return []
        found = await self._redis(self._claims.abandoned, count)
        own = {(entry.stream, entry.id) for entry in self._held}
        others = [entry for entry in found if (entry.stream, entry.id) not in own]
        # Waiting for Redis moves the next search on, and voids this one.
        if not others or time.monotonic() < self._next_search:
            self._next_search = max(self._next_search, time.monotonic() + min(1, self._claim_seconds / 3))
            return []
        return others

    async def _until_fewer_than(self, count: int) -> None:
        while len(self._held) >= count:
            self._freed.clear()
            await self._freed.wait()

    def _start(self, claims: list[Claim]) -> None:
        for claim in claims:
            if claim.entry not in self._held:  # A Redis that went back in time delivers an entry again.
                self._held[claim.entry] = asyncio.create_task(self._work(claim))

    async def _work(self, claim: Claim) -> None:
        try:
            self._finished.put_nowait((claim, await self._outcome(claim)))
        except Exception as error:
            self._finished.put_nowait(error)

    async def _outcome(self, claim: Claim) -> Outcome | None:
        if claim.request is None:
            return None
        if claim.entry.deaths >= DEATHS:
            log.warning("Task %s is set aside.", claim.task_id)
            return failure("SET_ASIDE", f"{claim.entry.deaths} workers died while they worked on it")
        request: Any = None
        with suppress(ValueError, RecursionError):
            request = json.loads(claim.request)
        match request:
            case (
                {"sampling": dict(), "prompt": _}
                | {"sampling": dict(), "messages": _}
                | {"sampling": dict(), "url": str(), "body": _, "system": str() | None, "chat": _}
            ):
                return await self._backend.answer(request)
        return failure("INVALID_ARG", "the task's request in Redis is damaged")

    async def _report(self) -> None:
        while True:
            items = [await self._finished.get()]
            items += [self._finished.get_nowait() for _ in range(self._finished.qsize())]
            outcomes = [item for item in items if not isinstance(item, Exception)]
            await self._redis(self._claims.finish, outcomes)
            for claim, _ in outcomes:
                del self._held[claim.entry]
            self._freed.set()
            for item in items:
                if isinstance(item, Exception):
                    raise item

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(self._claim_seconds / 3)
            await self._redis(self._claims.keep, list(self._held))

    async def _redis(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Waits for as long as Redis is away."""
        must_join = False
        while True:
            try:
                if must_join:
                    await asyncio.to_thread(self._claims.join)
                reply = await asyncio.to_thread(call, *arguments)
            except Unavailable as error:
                if not self._redis_is_away:
                    log.warning("Waiting: %s", error)
                self._redis_is_away = must_join = True
                # No worker could keep its claims meanwhile. Give the living the time to.
                self._next_search = time.monotonic() + self._claim_seconds
                await asyncio.sleep(RETRY_SECONDS)
            else:
                if must_join and self._redis_is_away:
                    self._redis_is_away = False
                    log.info("Redis answers.")
                return reply
