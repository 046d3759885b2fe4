"""Answers from a Triton server, which may be full, restarting or down."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from upwell_client import Completion, DeadlineExceeded, Embeddings, InvalidArgument, UnknownModel, UpwellError
from upwell_client.errors import Overloaded
from upwell_client.task_store import Model
from upwell_engine.chat.messages import Chat
from upwell_engine.request import Prompt, Request, SamplingParams, new_id
from upwell_server.apis.common.service import Info, whole
from upwell_server.batch.backend import RETRY_SECONDS, Backend, Reply, patiently
from upwell_server.batch.errors import BatchError, difference
from upwell_server.batch.throttle import Throttle
from upwell_server.llm_client import LlmClient
from upwell_server.llm_names import Llm, find_llm, llm_names
from upwell_server.model_client import ModelClient, called

WATCH_SECONDS = 10.0
FRESH_SECONDS = 1.0
"""No server comes back with another model this soon after it was last asked which it has."""
LEAST_TIMEOUT_SECONDS = 10.0
TRIES_IN_COMPANY = 2
TRIES = 4
EMBEDDINGS_AT_ONCE = 32
_PROBES: dict[str, Prompt] = {"llm": "Hi", "chat": Chat([{"role": "user", "content": "Hi"}])}


class Served(Backend):
    def __init__(self, url: str, patience: float, name: str | None = None) -> None:
        """`patience` is how many seconds the server may stay away. `name` is an LLM's or an adapter's."""
        self._server, self._patience, self._name = ModelClient(url), patience, name
        self._client = self._server
        self._llm: Llm | None = None
        self._timeout = min(max(patience, LEAST_TIMEOUT_SECONDS), 86400)
        self._turns = itertools.count()
        self._probing = asyncio.Lock()
        self._last_worked: defaultdict[str, float] = defaultdict(float)
        self._embedders: list[str] = []
        self._gave_up: str | None = None
        self._checked: float | None = None

    async def start(self) -> Model:
        await self._wait_for_server()
        self._throttle = Throttle(self.info.get("max_num_seqs", EMBEDDINGS_AT_ONCE))
        self.capacity = self._throttle.ceiling
        return self.model

    async def watch(self) -> None:
        """Notices a server that is away, or has another model, even while no request fails."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            await self._confirm_model()

    async def aclose(self) -> None:
        await self._server.close()

    async def refresh(self) -> None:
        await self._confirm_working("")

    async def complete(self, request: Request) -> Completion:
        completion = await self._insist(
            lambda: self._send(request), "chat" if isinstance(request.prompt, Chat) else "llm"
        )
        if self._llm and self._llm.adapter:  # Its weights can change while the server runs.
            await self.refresh()
        return completion

    async def tokenize(self, request: Request, text: str) -> list[int]:
        return await self._insist(lambda: self._client.tokenize(text))

    async def detokenize(self, request: Request, ids: list[int]) -> str:
        return await self._insist(lambda: self._client.detokenize(ids))

    async def embed(
        self, model: str | None, texts: str | list[str], **options: Any
    ) -> tuple[Embeddings, str]:
        async def ask() -> tuple[Embeddings, str]:
            if len(found := called(model, self._embedders or await self._find_embedders())) != 1:
                listed = ", ".join(self._embedders) or "none"
                raise InvalidArgument(
                    f"model must name one of the server's embedding models: it has {listed}"
                )
            return await self._client.embed(found[0], texts, **options), found[0]

        return await self._insist(ask)

    async def _insist(self, call: Callable[[], Awaitable[Reply]], probe: str = "") -> Reply:
        """A request is blamed only if it keeps failing alone, on a server that answers others in between."""
        turn, failures = next(self._turns), 0
        while True:
            async with self._throttle.place(turn, alone=failures >= TRIES_IN_COMPANY):
                await self._confirm_model()
                try:
                    reply = await call()
                except (InvalidArgument, DeadlineExceeded):
                    raise
                except UpwellError as error:
                    if not isinstance(error, Overloaded):
                        await self._confirm_working(probe)
                        if (failures := failures + 1) == TRIES:
                            raise type(error)(f"the request failed {TRIES} times: {error}") from None
                        continue
                    self._throttle.refused()
                    if self._throttle.limit == 1:
                        # Others have filled the queue. Keeping the place holds the rest back too.
                        await asyncio.sleep(RETRY_SECONDS)
                else:
                    self._throttle.answered()
                    return reply

    async def _send(self, request: Request) -> Completion:
        return await whole(self._client.send(request))

    async def _find_embedders(self) -> list[str]:
        tasks = await self._client.exported_models(self._timeout)
        self._embedders = [name for name, task in tasks.items() if task == "embed"]
        return self._embedders

    async def _confirm_model(self) -> None:
        async with self._probing:
            if self._gave_up or time.monotonic() - (self._checked or 0) > FRESH_SECONDS:
                await self._wait_for_server()

    async def _confirm_working(self, probe: str) -> None:
        """One probe serves all the requests that failed before it."""
        failed = time.monotonic()
        async with self._probing:
            if self._last_worked[probe] <= failed:
                began = time.monotonic()
                await self._wait_for_server(_PROBES.get(probe))
                self._last_worked[probe] = time.monotonic() if probe else began

    async def _wait_for_server(self, probe: Prompt | None = None) -> None:
        if not self._gave_up:
            try:
                return await patiently(
                    lambda: self._check_server(probe), UpwellError, "the server", self._patience
                )
            except BatchError as error:
                self._gave_up = str(error)
        raise BatchError(self._gave_up)

    async def _describe_llm(self) -> Info:
        if self._llm is None:
            llm = await find_llm(self._server, self._name, self._timeout)
            info = llm.info
            own = {self._name} if llm.adapter else {info["model"], *info.get("adapters", ())}
            others = await llm_names(self._server, self._timeout) | {info["model"], *info.get("adapters", ())}
            self.other_names = others.difference(own)
            self._llm, self._client = llm, LlmClient(self._server, llm.model, llm.adapter)
        else:
            info = await self._client.info(timeout=self._timeout)
        if not (adapter := self._llm.adapter):
            return info
        if adapter not in info["adapters"]:
            raise UnknownModel(f"the adapter {adapter} has been removed")
        # It is then a model like any other, with a revision that covers its weights.
        revision = f"{info['revision']}+{info['adapters'][adapter]}"
        return info | {"model": adapter, "revision": revision, "adapters": {}}

    async def _check_server(self, probe: Prompt | None) -> None:
        try:
            info = await self._describe_llm()
            model = Model(info["model"], info["revision"])
        except UnknownModel as error:
            if self._name and not self._checked and await self._server.is_ready(timeout=self._timeout):
                raise BatchError(str(error)) from None
            if self._name or (self._checked and self.info) or not (names := await self._find_embedders()):
                raise
            # A server without an LLM is known by its embedding models.
            versions = [
                (await self._client.metadata(name, timeout=self._timeout))["versions"] for name in names
            ]
            info, model = {}, Model(",".join(names), ",".join(each[-1] for each in versions))
        if self._checked is not None and model != self.model:
            raise BatchError(f"the server has changed: it began with {difference(self.model, model)}")
        self.model, self.info, self._checked = model, info, time.monotonic()
        if probe:
            with suppress(InvalidArgument):
                params = SamplingParams(max_tokens=1, priority=-1000, timeout=self._timeout)
                await self._send(Request(new_id(), probe, params))
