"""Signs answers' ids, and takes one rating for each. Gateways that share a ledger take each other's ids.

A ledger holds the signing secret beside the rated ids, so one that is lost takes its ids with it. It keeps
only the newest of them, and refuses any that is older than those, so none is ever counted twice.
"""

import asyncio
import hmac
import logging
import secrets
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from upwell_engine.errors import Unavailable
from upwell_server.apis.common.errors import HttpError
from upwell_server.gateway import metrics
from upwell_server.gateway.config import FleetConfig
from upwell_server.redis_client import RedisClient

REMEMBERED_RATINGS = 2**16
SYNC_SECONDS = 5.0
# Both hold the format's version.
REDIS_KEY, FILE_SUFFIX = "upwell:feedback:v1", ".feedback-v1"

# One sorted set: the secret comes first, by its score, and then the serials, by their text.
_SECRET = """
if redis.call('exists', KEYS[1]) == 0 then redis.call('zadd', KEYS[1], -1, ARGV[1]) end
return redis.call('zrange', KEYS[1], 0, 0)[1]
"""
_ADD = """
if not redis.call('zscore', KEYS[1], ARGV[1]) or redis.call('zadd', KEYS[1], 0, ARGV[2]) == 0 then
  return 0
end
redis.call('zremrangebyrank', KEYS[1], 1, -1 - ARGV[3])
return redis.call('zscore', KEYS[1], ARGV[2]) and 1 or 0
"""

log = logging.getLogger(__name__)


class RedisLedger:
    def __init__(self, url: str) -> None:
        self._client = RedisClient(url, "the ratings'")

    def secret(self) -> str:
        with self._client.reaching() as redis:
            return str(redis.eval(_SECRET, 1, REDIS_KEY, secrets.token_hex()).decode())

    def add(self, secret: str, serial: str) -> bool:
        with self._client.reaching() as redis:
            return bool(redis.eval(_ADD, 1, REDIS_KEY, secret, serial, REMEMBERED_RATINGS))


class SqliteLedger:
    def __init__(self, path: Path | None) -> None:
        if path:
            path.touch(0o600)
        self._db = sqlite3.connect(path or ":memory:", check_same_thread=False)
        with self._db:
            self._db.execute("CREATE TABLE IF NOT EXISTS secret (id PRIMARY KEY, value)")
            self._db.execute("CREATE TABLE IF NOT EXISTS rated (serial PRIMARY KEY) WITHOUT ROWID")
            self._db.execute("INSERT OR IGNORE INTO secret VALUES (0, ?)", [secrets.token_hex()])
            (self._secret,) = self._db.execute("SELECT value FROM secret").fetchone()

    def secret(self) -> str:
        return str(self._secret)

    def add(self, secret: str, serial: str) -> bool:
        too_old = "SELECT serial FROM rated ORDER BY serial DESC LIMIT -1 OFFSET ?"
        try:
            with self._db as db:
                is_new = db.execute("INSERT OR IGNORE INTO rated VALUES (?)", [serial]).rowcount
                db.execute(f"DELETE FROM rated WHERE serial IN ({too_old})", [REMEMBERED_RATINGS])
                return bool(
                    is_new and db.execute("SELECT 1 FROM rated WHERE serial = ?", [serial]).fetchone()
                )
        except sqlite3.Error as error:
            raise Unavailable(f"the ratings' file is not usable: {error}") from None


class Ratings:
    def __init__(self, config: FleetConfig, redis: str | None) -> None:
        self._variants = config.variants
        self._ledger = RedisLedger(redis) if redis else _ledger_beside(config.state_file)
        self._thread = ThreadPoolExecutor(1)
        self._secret = secrets.token_hex()
        with suppress(Unavailable):
            self._secret = self._ledger.secret()

    def issue(self, variant: str, caller: str) -> str:
        """Serials sort by time."""
        return self._signed(variant, f"{time.time_ns():016x}{secrets.token_hex(6)}", caller)

    async def add(self, id: str, rating: metrics.Rating, caller: str) -> str:
        """Returns the variant."""
        self._secret = await self._ask(self._ledger.secret)
        variant, _, serial = id.rpartition(".")[0].rpartition(".")
        is_ours = hmac.compare_digest(id.encode(), self._signed(variant, serial, caller).encode())
        if not is_ours or variant not in self._variants:
            raise HttpError(
                404, "there is no answer with this id; send the answer's x-request-id header", "id"
            )
        if not await self._ask(self._ledger.add, self._secret, serial):
            older = f"is older than the last {REMEMBERED_RATINGS} that were"
            raise HttpError(409, f"this answer has been rated already, or {older}", "id")
        metrics.FEEDBACK.labels(variant, rating).inc()
        return variant

    async def keep_in_step(self) -> None:
        """Redis may have been away at start-up, or have lost its data since."""
        while isinstance(self._ledger, RedisLedger):
            await asyncio.sleep(SYNC_SECONDS)
            with suppress(Unavailable):
                self._secret = await self._ask(self._ledger.secret)

    def _signed(self, variant: str, serial: str, caller: str) -> str:
        signature = hmac.digest(self._secret.encode(), f"{variant} {serial} {caller}".encode(), "sha256")
        return f"{variant}.{serial}.{signature[:16].hex()}"

    async def _ask(self, call: Callable[..., Any], *arguments: str) -> Any:
        return await asyncio.wrap_future(self._thread.submit(call, *arguments))


def _ledger_beside(state_file: Path | None) -> SqliteLedger:
    try:
        return SqliteLedger(state_file and state_file.with_name(state_file.name + FILE_SUFFIX))
    except (OSError, sqlite3.Error) as error:
        # A gateway that only follows the canary's state needs no right to write.
        log.warning("/feedback takes only this run's ids, as %s cannot be kept: %s", state_file, error)
        return SqliteLedger(None)
