"""One worker's side of the consumer group: taking entries, keeping them, and giving them up. It blocks."""

import json
import os
import secrets
import socket
from collections.abc import Iterable
from typing import NamedTuple

from upwell_client import InternalError
from upwell_client.task_store import (
    ROWS,
    TASKS,
    WORKERS,
    Model,
    TaskStore,
    check_version,
    record_key,
    row_stream,
    task_stream,
    tenants_key,
)
from upwell_server.batch.errors import Outcome

GROUP = "workers"
BLOCK_MILLISECONDS = 200

# A full Redis refuses a script whose first write may take memory, and lets any other script run to its end.
# So both of these start with a write that frees some, or a full Redis would never drain.
_JOIN = """
local now = redis.call('time')[1]
redis.call('zremrangebyscore', KEYS[1], '-inf', now - 1)
redis.call('zadd', KEYS[1], now + ARGV[3], ARGV[2])
for i = 2, #KEYS do
  local reply = redis.pcall('xgroup', 'create', KEYS[i], ARGV[1], '0', 'mkstream')
  if reply.err and not reply.err:find('BUSYGROUP') then return reply end
end
"""
# The first outcome stands: a worker that only stalled may finish a task after another has.
_FINISH = """
redis.call('xack', KEYS[1], ARGV[1], ARGV[2])
redis.call('xdel', KEYS[1], ARGV[2])
if ARGV[3] ~= '' and redis.call('hdel', KEYS[2], 'request') == 1 then
  redis.call('hset', KEYS[2], 'outcome', ARGV[3])
  redis.call('expire', KEYS[2], redis.call('hget', KEYS[2], 'ttl'))
end
"""


class Entry(NamedTuple):
    stream: str
    id: str
    deaths: int
    """How many workers have died holding it."""


class Claim(NamedTuple):
    entry: Entry
    task_id: str
    request: str | None
    """None if the task has expired, or is finished already."""


class Claims:
    def __init__(self, store: TaskStore, model: Model, claim_seconds: float, has_llm: bool = True) -> None:
        self._store, self._redis = store, store.redis
        self._claim_milliseconds = round(claim_seconds * 1000)
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
        self._streams = {task_stream(model.name), row_stream(model), *([TASKS, ROWS] if has_llm else [])}
        self._tenants_key = tenants_key(task_stream(model.name))
        self._member = json.dumps([self.name, *model])

    def join(self) -> None:
        """Shows this worker as alive for as long as a claim lasts. Redis may have lost all else, too."""
        keys, seconds = (WORKERS, *self._streams), self._claim_milliseconds / 1000
        with self._store.reaching():
            self._redis.eval(_JOIN, len(keys), *keys, GROUP, self._member, seconds)

    def leave(self) -> None:
        with self._store.reaching():
            self._redis.zrem(WORKERS, self._member)

    def take_new(self, count: int) -> list[Claim]:
        """Up to `count` from each stream, so tasks never queue behind a job's rows or another tenant's."""
        with self._store.reaching():
            if new := self._redis.smembers(self._tenants_key) - self._streams:
                self._streams = self._streams | new
                self.join()
            streams = dict.fromkeys(self._streams, ">")
            read = self._redis.xreadgroup(GROUP, self.name, streams, count, BLOCK_MILLISECONDS)
            return self._load({Entry(stream, id, 0): body for stream, items in read for id, body in items})

    def abandoned(self, count: int) -> list[Entry]:
        with self._store.reaching():
            return [
                Entry(stream, pending["message_id"], pending["times_delivered"])
                for stream in self._streams
                for pending in self._redis.xpending_range(
                    stream, GROUP, "-", "+", count, idle=self._claim_milliseconds
                )
            ]

    def take_over(self, entries: list[Entry]) -> list[Claim]:
        """Those that no other worker has taken meanwhile."""
        with self._store.reaching():
            calls = self._redis.pipeline(transaction=False)
            for entry in entries:
                calls.xclaim(entry.stream, GROUP, self.name, self._claim_milliseconds, [entry.id])
            replies = zip(entries, calls.execute(), strict=True)
            return self._load({entry: body for entry, won in replies for _, body in won if body})

    def keep(self, entries: Iterable[Entry]) -> None:
        self.join()
        self._mark_idle(entries, 0, 1)

    def give_back(self, entries: Iterable[Entry]) -> None:
        """Others may take them at once, and the delivery does not count as a death."""
        self._mark_idle(entries, 86_400_000, 0)

    def finish(self, outcomes: list[tuple[Claim, Outcome | None]]) -> None:
        with self._store.reaching():
            calls = self._redis.pipeline(transaction=False)
            for (entry, task_id, _), outcome in outcomes:
                spelled = json.dumps(outcome) if outcome else ""
                calls.eval(_FINISH, 2, entry.stream, record_key(task_id), GROUP, entry.id, spelled)
            calls.execute()

    def _mark_idle(self, entries: Iterable[Entry], milliseconds: int, deliveries: int) -> None:
        with self._store.reaching():
            calls = self._redis.pipeline(transaction=False)
            for stream, id, deaths in entries:
                count = deaths + deliveries
                calls.xclaim(stream, GROUP, self.name, 0, [id], milliseconds, retrycount=count, justid=True)
            calls.execute()

    def _load(self, bodies: dict[Entry, dict[str, str]]) -> list[Claim]:
        ids = {entry: body.get("id", "") for entry, body in bodies.items()}
        calls = self._redis.pipeline(transaction=False)
        for id in ids.values():
            calls.hmget(record_key(id), "version", "request")
        claims = []
        for (entry, id), (version, request) in zip(ids.items(), calls.execute(), strict=True):
            try:
                check_version(version)
            except InternalError:
                self.give_back(ids)
                raise
            claims.append(Claim(entry, id, request))
        return claims
