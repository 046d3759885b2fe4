"""Tasks in Redis, as submitters, workers and the gateway share them.

A task is a hash that expires. It holds `version`, `ttl`, and the `request` until the `outcome` takes its
place. A stream entry holds only the task's id, so no text outlives the hash. The stream decides
which workers may answer.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from upwell_client.errors import InternalError, InvalidArgument, Unavailable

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


def row_stream(model: Model) -> str:
    return f"{ROWS}:{model.name}@{model.revision}"


def record_key(task_id: str) -> str:
    return f"upwell:task:{task_id}"


def check_version(version: str | None) -> None:
    if version not in (None, str(VERSION)):
        raise InternalError(f"a task in Redis has version {version}, but this Upwell reads only {VERSION}")


class TaskStore:
    def __init__(self, url: str) -> None:
        """Does not connect yet. No error quotes `url`, which may hold a password."""
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise InternalError("this needs the redis package. Add it with: pip install redis") from None
        try:
            # An @ after the host means that a password was cut at a character which needed escaping.
            if any(mark in url.partition("://")[2].rpartition("@")[0] for mark in "/?#"):
                raise ValueError
            self.redis: Any = redis.Redis.from_url(
                url,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
                decode_responses=True,
                protocol=2,
            )
            options = self.redis.connection_pool.connection_kwargs
            self.redis.connection_pool.connection_class(**options)
        except (TypeError, ValueError, AttributeError, redis.RedisError):
            raise InvalidArgument(
                "the Redis URL must look like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], with the password "
                "percent-encoded and only options that redis-py takes"
            ) from None
        self._place = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
        self._password = options.get("password")

    def submit(self, stream: str, requests: Mapping[str, str], ttl: int) -> None:
        """Takes requests as JSON, by id. An id that Redis knows already is left as it is."""
        keys = [stream, *map(record_key, requests)]
        pairs = [part for pair in requests.items() for part in pair]
        with self.reaching():
            if not self.redis.eval(_SUBMIT, len(keys), *keys, MAX_QUEUED, VERSION, ttl, *pairs):
                raise Unavailable(f"the queue is full at {MAX_QUEUED} tasks; try again")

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

    def close(self) -> None:
        self.redis.close()

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Raises `Unavailable` for what may pass, and `InternalError` for credentials that Redis refuses."""
        import redis

        try:
            yield
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError):
            raise InternalError(f"the Redis at {self._place} refuses this user name or password") from None
        except (redis.RedisError, OSError) as error:
            # Redis quotes the arguments of a command that it does not know, even those of AUTH.
            cause = str(error).rpartition("caused error: ")[2].partition(", with args")[0]
            if "maxmemory" in cause:
                raise Unavailable("the queue is full, as Redis is at its maxmemory; try again") from None
            cause = cause.replace(self._password, "***") if self._password else cause
            raise Unavailable(f"the Redis at {self._place} is not usable now: {cause}") from None


def _task(id: str, version: str | None, spelled: str | None) -> Task | None:
    check_version(version)
    if spelled is None:
        return None if version is None else Task(id, "queued")
    outcome = json.loads(spelled)
    return Task(id, "done" if "result" in outcome else "failed", outcome.get("result"), outcome.get("error"))
