"""Answers from a Triton server, which may be full, restarting or down."""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

from upwell_client import Completion, DeadlineExceeded, InvalidArgument, UpwellError
from upwell_client.errors import Overloaded
from upwell_client.task_store import Model
from upwell_client.watched import WatchedClient
from upwell_engine.request import SamplingParams
from upwell_server.batch.backend import Backend
from upwell_server.batch.errors import BatchError, difference
from upwell_server.batch.recipe import Request
from upwell_server.batch.throttle import Throttle

RETRY_SECONDS = 0.25
WATCH_SECONDS = 10.0
FRESH_SECONDS = 1.0
"""No server comes back with another model this soon after it was last asked which it has."""
LEAST_TIMEOUT_SECONDS = 10.0
TRIES_IN_COMPANY = 2
TRIES = 4
_PROBES: dict[bool, Request] = {
    False: {"prompt": "Hi"},
    True: {"messages": [{"role": "user", "content": "Hi"}]},
}

log = logging.getLogger(__name__)


class Served(Backend):
    def __init__(self, url: str, patience: float) -> None:
        """`patience` is how many seconds the server may stay away."""
        self._client, self._patience = WatchedClient(url), patience
        self._timeout = min(max(patience, LEAST_TIMEOUT_SECONDS), 86400)
        self._turns = itertools.count()
        self._probing = asyncio.Lock()
        self._last_worked: defaultdict[bool, float] = defaultdict(float)
        self._batch_size = 0
        self._gave_up: str | None = None
        self._checked: float | None = None

    async def start(self) -> Model:
        await self._wait_for_server(None)
        self._throttle = Throttle(self._batch_size)
        self.capacity = self._throttle.ceiling
        return self.model

    async def watch(self) -> None:
        """Notices a server that is away, or has another model, even while no request fails."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            await self._confirm_model()

    async def aclose(self) -> None:
        await self._client.close()

    async def _complete(self, request: Request, params: SamplingParams) -> Completion:
        """A request is blamed only if it keeps failing alone, on a server that answers others in between."""
        turn, failures = next(self._turns), 0
        while True:
            async with self._throttle.place(turn, alone=failures >= TRIES_IN_COMPANY):
                await self._confirm_model()
                try:
                    completion = await self._send(request, params)
                except (InvalidArgument, DeadlineExceeded):
                    raise
                except UpwellError as error:
                    if not isinstance(error, Overloaded):
                        await self._confirm_working("messages" in request)
                        if (failures := failures + 1) == TRIES:
                            raise type(error)(f"the request failed {TRIES} times: {error}") from None
                        continue
                    self._throttle.refused()
                    if self._throttle.limit == 1:
                        # Others have filled the queue. Keeping the place holds the rest back too.
                        await asyncio.sleep(RETRY_SECONDS)
                else:
                    self._throttle.answered()
                    return completion

    async def _send(self, request: Request, params: SamplingParams) -> Completion:
        sampling: dict[str, Any] = params.to_dict() | {"max_tokens": params.max_tokens}
        if "messages" in request:
            return await self._client.chat(request["messages"], **sampling)
        return await self._client.generate(request["prompt"], **sampling)

    async def _confirm_model(self) -> None:
        async with self._probing:
            if self._gave_up or time.monotonic() - (self._checked or 0) > FRESH_SECONDS:
                await self._wait_for_server(None)

    async def _confirm_working(self, is_chat: bool) -> None:
        """One probe serves all the requests that failed before it."""
        failed = time.monotonic()
        async with self._probing:
            if self._last_worked[is_chat] <= failed:
                await self._wait_for_server(_PROBES[is_chat])
                self._last_worked[is_chat] = time.monotonic()

    async def _wait_for_server(self, probe: Request | None) -> None:
        began = time.monotonic()
        for attempt in itertools.count():
            if self._gave_up:
                raise BatchError(self._gave_up)
            try:
                await self._check_server(probe)
                break
            except UpwellError as error:
                if time.monotonic() - began >= self._patience:
                    self._gave_up = f"gave up on the server after {self._patience:g} s: {error}"
                    continue
                if not attempt:
                    log.warning("Waiting up to %g s for the server: %s", self._patience, error)
            await asyncio.sleep(RETRY_SECONDS)
        if attempt:
            log.info("The server answers.")

    async def _check_server(self, probe: Request | None) -> None:
        info = await self._client.info(timeout=self._timeout)
        model = Model(info["model"], info["revision"])
        if self._checked is not None and model != self.model:
            self._gave_up = f"the server has changed: it began with {difference(self.model, model)}"
            raise BatchError(self._gave_up)
        self.model, self._batch_size, self._checked = model, info["max_num_seqs"], time.monotonic()
        if probe:
            with suppress(InvalidArgument):
                await self._send(probe, SamplingParams(max_tokens=1, priority=-1000, timeout=self._timeout))
