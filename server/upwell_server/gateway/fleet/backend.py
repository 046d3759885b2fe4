"""One LLM on one Triton server, and what was last seen of it."""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Literal

from upwell_client import (
    DeadlineExceeded,
    InvalidArgument,
    Unavailable,
    UnknownModel,
    UpwellError,
)
from upwell_client.errors import Overloaded, unreachable
from upwell_server.apis.common.service import Info
from upwell_server.gateway.fleet.remembered import Remembered
from upwell_server.llm_client import LlmClient
from upwell_server.model_client import ModelClient

PROBE_SECONDS = 5.0
CHECK_EVERY_SECONDS = 1.0
# A server that passes its checks, but fails this many requests in a row, is the last choice for this long.
FAILURES_IN_A_ROW, LAST_CHOICE_SECONDS = 3, 5.0

Health = Literal["ready", "restarting", "down"]

log = logging.getLogger(__name__)


class Gone(UnknownModel):
    """The LLM or the adapter has been unloaded since it was last seen."""


class Backend:
    def __init__(self, client: ModelClient, model: str | None = None) -> None:
        """`model` is its Triton model, unless it has `llm`, `chat` and the rest."""
        self.client, self.model = client, model
        self.may_leave = model is not None
        """Whether being unloaded is no fault, as it is on a server that has no other LLM."""
        self.llm: Remembered[Info | None] = Remembered(self._fetch_llm, None)
        self.state: Remembered[Health] = Remembered(self._check, "ready")
        self._logged: Health = "ready"
        self.open_requests = 0
        self._failures, self._last_failure = 0, -math.inf
        self._impatient: set[asyncio.Timeout] = set()

    @property
    def is_failing(self) -> bool:
        """Without this, a server that fails at once would always look the least loaded."""
        is_recent = time.monotonic() - self._last_failure < LAST_CHOICE_SECONDS
        return self._failures >= FAILURES_IN_A_ROW and is_recent

    @property
    def names(self) -> list[str]:
        """The LLM's, and then its adapters'."""
        return [info["model"], *info.get("adapters", ())] if (info := self.llm.value) else []

    def has(self, adapter: str | None) -> bool:
        """None is the LLM itself."""
        return adapter in self.names[1:] if adapter else bool(self.names)

    def describe(self, adapter: str | None = None) -> Info:
        """An adapter looks like a model, whose revision changes with its own weights too."""
        info = self.llm.value or {}
        if adapter is None or not self.has(adapter):
            return info
        revision = hashlib.sha256(f"{info['revision']} {info['adapters'][adapter]}".encode()).hexdigest()[:16]
        return info | {"model": adapter, "parent": info["model"], "revision": revision, "adapters": {}}

    def log_change(self) -> None:
        if self.state.value != self._logged:
            self._logged = self.state.value
            log.info("%s%s is %s", f"{self.model} on " if self.model else "", self.client.url, self._logged)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Counts a request as load. If the server fails it, the next check comes at once."""
        self.open_requests += 1
        try:
            yield
        except UpwellError as error:
            if not (isinstance(error, InvalidArgument | Overloaded)):
                self._failures, self._last_failure = self._failures + 1, time.monotonic()
                self.state.refresh()
            raise
        else:
            self._failures = 0
        finally:
            self.open_requests -= 1

    @asynccontextmanager
    async def until_silent(self) -> AsyncIterator[None]:
        """Ends the block if one check goes unanswered, long before the client would give the server up."""
        try:
            async with asyncio.timeout(None) as wait:
                self._impatient.add(wait)
                try:
                    yield
                finally:
                    self._impatient.discard(wait)
        except TimeoutError:
            raise unreachable(self.client.url, f"it was silent for {PROBE_SECONDS:g} s") from None

    @asynccontextmanager
    async def unless_gone(self, adapter: str | None) -> AsyncIterator[None]:
        """Tells an unloading from the request's own fault, and from the server's."""
        try:
            yield
        except (UnknownModel, InvalidArgument) as error:
            if adapter or (self.may_leave and isinstance(error, UnknownModel)):
                await self.llm.refresh_from_now()
                if not self.has(adapter):
                    raise Gone(f"{adapter or 'that LLM'} has been unloaded") from None
            raise

    async def health(self) -> Health:
        await self.state.refresh()
        return self.state.value

    async def _check(self) -> Health:
        """Triton's own routes stay green beside a dead engine, so this asks the engine."""
        await self.llm.refresh()
        if isinstance(self.llm.error, DeadlineExceeded):
            while self._impatient:
                self._impatient.pop().reschedule(0)
        if self.llm.error:
            return "restarting" if isinstance(self.llm.error, Unavailable) else "down"
        with suppress(UpwellError):
            model = self.model or ("llm" if self.llm.value else None)
            if await self.client.is_ready(model, timeout=PROBE_SECONDS):
                return "ready"
        return "down"

    async def _fetch_llm(self) -> Info | None:
        try:
            return await LlmClient(self.client, self.model).info(timeout=PROBE_SECONDS)
        except UnknownModel:
            if self.llm.value and not self.may_leave:
                raise
            return None  # Unloaded, or a server of other models only.
