"""Tasks in Redis, as submitters, workers and the gateway share them.

A task is a hash that expires. It holds `version`, `ttl`, and the `request` until the `outcome` takes its
place. A stream entry holds only the task's id, so no text outlives the hash. The stream decides
which workers may answer.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from upwell_client.errors import InternalError, Overloaded, Unavailable
from upwell_client.redis_connection import RedisConnection

VERSION = 1
TASKS, ROWS = "upwell:queue:tasks", "upwell:queue:rows"
"""Any worker answers these. Each model has a pair of its own too."""
WORKERS = "upwell:workers"
"""Each worker's name, model and revision as a JSON list, scored by when it will count as dead."""
DEFAULT_TTL = 86400
MAX_QUEUED = 100_000
TIMEOUT_SECONDS = 5.0

_SUBMIT = """
if redis.call('xlen', KEYS[1]) >= tonumber(ARGV[1]) then return 0 end
for i = 2, #KEYS do
  if redis.call('exists', KEYS[i]) == 0 then
    redis.call('xadd', KEYS[1], '*', 'id', ARGV[2 * i])
    redis.call('hset', KEYS[i], 'version', ARGV[2], 'ttl', ARGV[3], 'request', ARGV[2 * i + 1])
    redis.call('expire', KEYS[i], ARGV[3])
  end
end
return 1
"""
_READ = """
local records = {}
for i, key in ipairs(KEYS) do records[i] = redis.call('hmget', key, 'version', 'outcome') end
return records
"""
_LIVE_WORKERS = "return redis.call('zrangebyscore', KEYS[1], redis.call('time')[1], '+inf')"


class Model(NamedTuple):
    name: str
    revision: str
    """Changes with the weights, and with any setting that alters answers."""


@dataclass(slots=True)
class Task:
    id: str
    status: Literal["queued", "done", "failed"]
    """A task that a worker is answering still counts as queued."""
    result: dict[str, Any] | None = None
    error: dict[str, Any] | None = None


def task_stream(model: str | None) -> str:
    return TASKS if model is None else f"{TASKS}:{model}"


def tenants_key(stream: str) -> str:
    """The set of the streams that tenants have in place of this one, so that none waits behind another."""
    return f"upwell:tenants:{stream}"


def row_stream(model: Model) -> str:
    return f"{ROWS}:{model.name}@{model.revision}"


def record_key(task_id: str) -> str:
    return f"upwell:task:{task_id}"


def check_version(version: str | None) -> None:
    if version not in (None, str(VERSION)):
        raise InternalError(f"a task in Redis has version {version}, but this Upwell reads only {VERSION}")


class TaskStore(RedisConnection):
    def __init__(self, url: str) -> None:
        super().__init__(url, TIMEOUT_SECONDS, decode_responses=True)

    def submit(self, stream: str, requests: Mapping[str, str], ttl: int, tenant: str = "") -> None:
        """Takes requests as JSON, by id. An id that Redis knows already is left as it is."""
        keys = [f"upwell:tenant:{tenant}:{stream}" if tenant else stream, *map(record_key, requests)]
        pairs = [part for pair in requests.items() for part in pair]
        with self.reaching():
            if tenant:
                self.redis.sadd(tenants_key(stream), keys[0])
            if not self.redis.eval(_SUBMIT, len(keys), *keys, MAX_QUEUED, VERSION, ttl, *pairs):
                raise Overloaded(f"the queue is full at {MAX_QUEUED} tasks; try again")

    def read(self, ids: Sequence[str]) -> list[Task | None]:
        with self.reaching():
            records = self.redis.eval(_READ, len(ids), *map(record_key, ids))
        return [_task(id, *record) for id, record in zip(ids, records, strict=True)]

    def models(self) -> list[Model]:
        """One for each live worker."""
        with self.reaching():
            return [Model(*json.loads(each)[1:]) for each in self.redis.eval(_LIVE_WORKERS, 1, WORKERS)]

    def forget(self, ids: Sequence[str]) -> None:
        if ids:
            with self.reaching():
                self.redis.delete(*map(record_key, ids))

    def _failure(self, error: Exception, cause: str) -> Exception:
        """`Unavailable` for what may pass, and `InternalError` for credentials that Redis refuses."""
        from redis.exceptions import AuthenticationError, NoPermissionError

        if isinstance(error, AuthenticationError | NoPermissionError):
            return InternalError(f"the Redis at {self.place} refuses this user name or password")
        if "maxmemory" in cause:
            return Overloaded("the queue is full, as Redis is at its maxmemory; try again")
        return Unavailable(f"the Redis at {self.place} is not usable now: {cause}")


def _task(id: str, version: str | None, spelled: str | None) -> Task | None:
    check_version(version)
    if spelled is None:
        return None if version is None else Task(id, "queued")
    outcome = json.loads(spelled)
    return Task(id, "done" if "result" in outcome else "failed", outcome.get("result"), outcome.get("error"))
