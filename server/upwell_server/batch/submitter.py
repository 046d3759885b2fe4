"""Answers from workers, by way of Redis. Each row is a task, whose id the job and the row decide.

Submitting an id that Redis knows does nothing. So a resumed job, or one whose Redis has lost its data,
just submits its open rows again.
"""

import asyncio
import itertools
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from upwell_client import Unavailable
from upwell_client.task_store import ROWS, TaskStore
from upwell_server.batch.errors import BatchError, Outcome
from upwell_server.batch.recipe import Request

ROUND_SIZE = 512
POLL_SECONDS = 0.1
QUIET_SECONDS = 30.0

log = logging.getLogger(__name__)


class Submitter:
    def __init__(self, store: TaskStore, ttl: int, patience: float) -> None:
        """`patience` is how many seconds Redis may stay away."""
        self._store, self._ttl, self._patience = store, ttl, patience
        self._open: dict[str, tuple[str, asyncio.Future[Outcome]]] = {}
        self._unsent: dict[str, None] = {}
        self._in_redis: list[str] = []
        self._keeps_outcomes = True

    async def answer(self, id: str, request: Request) -> Outcome:
        outcome = asyncio.get_running_loop().create_future()
        self._open[id], self._unsent[id] = (json.dumps(request), outcome), None
        self._in_redis.append(id)
        return await outcome

    async def watch(self) -> None:
        heard, has_warned = time.monotonic(), False
        while True:
            await self._submit()
            spent = self._spent()
            await self._patiently(self._store.forget, spent)
            del self._in_redis[: len(spent)]
            if await self._collect():
                heard, has_warned = time.monotonic(), False
                continue
            if not has_warned and time.monotonic() - heard > QUIET_SECONDS:
                log.warning("No answer for %g s. Is an `upwell worker` running on this Redis?", QUIET_SECONDS)
                has_warned = True
            await asyncio.sleep(POLL_SECONDS)

    def discard_outcomes(self) -> None:
        """Closing will then leave no row in Redis, so a resumed job has its open rows answered anew."""
        self._keeps_outcomes = False

    async def aclose(self) -> None:
        if not (self._open and self._keeps_outcomes):
            with suppress(Unavailable):  # They expire.
                self._store.forget(self._in_redis)
        self._store.close()

    async def _submit(self) -> None:
        while ids := list(itertools.islice(self._unsent, ROUND_SIZE)):
            requests = {id: self._open[id][0] for id in ids}
            await self._patiently(self._store.submit, ROWS, requests, self._ttl)
            for id in ids:
                del self._unsent[id]

    async def _collect(self) -> bool:
        """Whether any of the oldest open rows has its outcome. Later ones could not be written yet."""
        ids = [id for id in itertools.islice(self._open, ROUND_SIZE) if id not in self._unsent]
        tasks = await self._patiently(self._store.read, ids)
        finished = [task for task in tasks if task and task.status != "queued"]
        for task in finished:
            _, outcome = self._open.pop(task.id)
            if not outcome.cancelled():
                outcome.set_result({"result": task.result} if task.result else {"error": task.error})
        if None in tasks:
            self._unsent = dict.fromkeys(self._open)
        return bool(finished)

    def _spent(self) -> list[str]:
        """An outcome stays in Redis while an earlier row is open, for the sake of a resumed job."""
        return list(itertools.takewhile(lambda id: id not in self._open, self._in_redis))

    async def _patiently(self, call: Callable[..., Any], *arguments: Any) -> Any:
        began = time.monotonic()
        for attempt in itertools.count():
            try:
                return await asyncio.to_thread(call, *arguments)
            except Unavailable as error:
                if time.monotonic() - began >= self._patience:
                    raise BatchError(f"gave up after {self._patience:g} s: {error}") from None
                if not attempt:
                    log.warning("Waiting up to %g s: %s", self._patience, error)
            await asyncio.sleep(POLL_SECONDS)
