"""Answers from workers, by way of Redis. Each row is a task, whose id the job and the row decide.

Submitting an id that Redis knows does nothing. So a resumed job, or one whose Redis has lost its data,
just submits its open rows again. Only workers with the job's model and revision read their stream.
"""

import asyncio
import itertools
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from upwell_client import Unavailable
from upwell_client.task_store import Model, Task, TaskStore, row_stream, task_stream
from upwell_server.batch.backend import Reply, patiently
from upwell_server.batch.errors import BatchError, Outcome
from upwell_server.batch.recipe import StoredRequest

ROUND_SIZE = 512
POLL_SECONDS = 0.1
QUIET_SECONDS = 30.0

log = logging.getLogger(__name__)


class Submitter:
    def __init__(self, store: TaskStore, ttl: int, patience: float, name: str | None = None) -> None:
        """`patience` is how many seconds Redis may stay away. `name` is the model's, if the user gave one."""
        self._store, self._ttl, self._patience, self._name = store, ttl, patience, name
        self._open: dict[str, tuple[StoredRequest, asyncio.Future[Outcome]]] = {}
        self._unsent: dict[str, None] = {}
        self._in_redis: list[str] = []

    async def start(self, earlier: Model | None, is_finished: bool) -> Model:
        """Waits for a worker, and chooses a model. `earlier` is the one that the job was begun with."""
        began = time.monotonic()
        for attempt in itertools.count():
            live = await self._redis(self._store.models)
            if workers := Counter(each for each in live if self._name in (None, each.name)):
                break
            wanted = f"an `upwell worker` with {self._name or 'any model'} on this Redis"
            if is_finished and time.monotonic() - began >= self._patience:
                raise BatchError(f"every row is written, but to confirm their model takes {wanted}")
            if not attempt:
                log.warning("Waiting for %s. It has workers for %s.", wanted, _names(live) or "none")
            await asyncio.sleep(POLL_SECONDS)
        ranked = sorted(workers, key=lambda each: (each != earlier, -workers[each]))
        fitting = [each for each in ranked if earlier and each.name == earlier.name] or ranked
        if len({each.name for each in fitting}) > 1:
            raise BatchError(f"this Redis has workers for {_names(fitting)}; choose one with --model")
        self.model: Model = fitting[0]
        if others := sum(workers[each] for each in fitting if each != self.model):
            log.warning("Workers with other weights or engine flags take no rows, and there are %d.", others)
        return self.model

    async def try_out(self, request: StoredRequest) -> Outcome:
        """As a task, so that it does not wait behind other jobs' rows."""
        id, stream = f"trial-{secrets.token_hex(16)}", task_stream(self.model.name)
        while True:
            (task,) = await self._redis(self._store.read, [id])
            if task is None:
                await self._redis(self._store.submit, stream, {id: json.dumps(request)}, self._ttl)
            elif task.status != "queued":
                await self._redis(self._store.forget, [id])
                return _outcome(task)
            await asyncio.sleep(POLL_SECONDS)

    async def answer(self, id: str, request: StoredRequest) -> Outcome:
        outcome = asyncio.get_running_loop().create_future()
        self._open[id], self._unsent[id] = (request, outcome), None
        self._in_redis.append(id)
        return await outcome

    async def watch(self) -> None:
        heard, has_warned = time.monotonic(), False
        while True:
            if await patiently(self._exchange, Unavailable, "Redis", self._patience):
                heard, has_warned = time.monotonic(), False
                continue
            if not has_warned and time.monotonic() - heard > QUIET_SECONDS:
                question = "No answer for %g s. Is an `upwell worker` running with %s, revision %s?"
                log.warning(question, QUIET_SECONDS, *self.model)
                has_warned = True
            await asyncio.sleep(POLL_SECONDS)

    async def aclose(self) -> None:
        if not self._open:
            with suppress(Unavailable):  # They expire.
                self._store.forget(self._in_redis)
        self._store.close()

    async def _exchange(self) -> bool:
        """Whether any of the oldest open rows has its outcome. Later ones could not be written yet."""
        # An outcome stays in Redis while an earlier row is open, for the sake of a resumed job.
        spent = list(itertools.takewhile(lambda id: id not in self._open, self._in_redis))
        await asyncio.to_thread(self._store.forget, spent)
        del self._in_redis[: len(spent)]
        ids = list(itertools.islice(self._open, ROUND_SIZE))
        tasks = await asyncio.to_thread(self._store.read, ids)
        if any(task is None and id not in self._unsent for id, task in zip(ids, tasks, strict=True)):
            self._unsent = dict.fromkeys(self._open)
        finished = [task for task in tasks if task and task.status != "queued"]
        if foreign := [task.id for task in finished if self._is_foreign(task)]:
            await asyncio.to_thread(self._store.forget, foreign)
            return False
        for task in finished:
            self._unsent.pop(task.id, None)
            _, outcome = self._open.pop(task.id)
            if not outcome.cancelled():
                outcome.set_result(_outcome(task))
        try:
            await self._submit()
        except Unavailable:
            # A full Redis gets room as the rows in it are collected, so that must go on.
            if not any(tasks):
                raise
        return bool(finished)

    def _is_foreign(self, task: Task) -> bool:
        """Any worker answers the rows that a job of version 1 left queued, and gives no OpenAI response."""
        if not (result := task.result):
            return False
        return result["model"] != self.model.name or ("url" in self._open[task.id][0]) != (
            "response" in result
        )

    async def _submit(self) -> None:
        while ids := list(itertools.islice(self._unsent, ROUND_SIZE)):
            requests = {id: json.dumps(self._open[id][0]) for id in ids}
            await asyncio.to_thread(self._store.submit, row_stream(self.model), requests, self._ttl)
            for id in ids:
                del self._unsent[id]

    async def _redis(self, call: Callable[..., Reply], *arguments: Any) -> Reply:
        return await patiently(
            lambda: asyncio.to_thread(call, *arguments), Unavailable, "Redis", self._patience
        )


def _outcome(task: Task) -> Outcome:
    return {"result": task.result} if task.result else {"error": task.error}


def _names(models: list[Model]) -> str:
    return ", ".join(sorted({each.name for each in models}))
