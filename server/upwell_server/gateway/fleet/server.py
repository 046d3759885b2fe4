"""One Triton server: its LLMs, which may come and go, and its exported models."""

import asyncio
from contextlib import suppress
from typing import Any

from upwell_client import UnknownModel
from upwell_server.gateway.fleet.backend import CHECK_EVERY_SECONDS, PROBE_SECONDS, Backend, Health
from upwell_server.gateway.fleet.remembered import Remembered
from upwell_server.llm_client import is_named_llm, served_name
from upwell_server.model_client import ModelClient, Task


class Server:
    def __init__(self, url: str) -> None:
        self.client = ModelClient(url)
        self.first = Backend(self.client)
        """That of `llm`, `chat` and `llm_info`. It also counts the requests to exported models."""
        self.named: Remembered[dict[str, Backend]] = Remembered(self._fetch_named, {})
        self.exported: Remembered[dict[str, Task]] = Remembered(self._fetch_exported, {})
        self.served_names: dict[str, str] = {}
        """Of the exported models that `upwell serve` was given by a name that Triton cannot take."""
        self._is_llm: dict[str, bool] = {}

    @property
    def backends(self) -> list[Backend]:
        return [self.first, *self.named.value.values()]

    @property
    def llms(self) -> list[Backend]:
        """One for each LLM. `first` wins over that LLM's named model, so `chat` has its conversations."""
        by_name: dict[str, Backend] = {}
        for backend in self.backends:
            if backend.llm.value:
                by_name.setdefault(backend.llm.value["model"], backend)
        return list(by_name.values())

    @property
    def sources(self) -> list[Remembered[Any]]:
        return [self.named, *(backend.llm for backend in self.backends)]

    def holder(self, name: str | None) -> Backend | None:
        """Of the LLM or the adapter with that name. None is its first LLM."""
        if name is None:
            # One that has yet to answer is still the first: another must not take its requests.
            return self.first if self.first.llm.error else next(iter(self.llms), self.first)
        holders = [each for each in self.llms if name in each.names]
        return min(holders, key=lambda each: each.names.index(name) > 0, default=None)

    async def watch(self, is_alone: bool) -> None:
        """A lone server gets every request anyway, so it is left in peace while it is well."""
        while True:
            # None waits for another, since a silent engine holds its check up.
            for backend in self.backends:
                if not is_alone or backend.state.value != "ready":
                    backend.state.refresh()
                backend.log_change()
            if not is_alone and self.named.is_old:
                self.named.refresh()
            await asyncio.sleep(CHECK_EVERY_SECONDS)

    async def health(self, name: str | None = None) -> Health:
        """That of the LLM which serves `name`, or else that of the best."""
        listing = self.named.refresh()
        if name is None and await self._is_ready(self.backends):
            return "ready"
        await listing
        if name is not None:
            await asyncio.gather(*(backend.health() for backend in self.backends))
            return holder.state.value if (holder := self.holder(name)) else self._without_llm()
        states = [backend.state.value for backend in self.llms or [self.first]]
        return next((each for each in ("ready", "restarting") if each in states), "down")

    def _without_llm(self) -> Health:
        return "restarting" if self.first.state.value == "restarting" else "down"

    async def _is_ready(self, backends: list[Backend]) -> bool:
        """The first good answer decides, so that one hung engine does not fail a probe by its slowness."""

        async def serves(backend: Backend) -> bool:
            return await backend.health() == "ready" and bool(backend.llm.value)

        probes = [asyncio.ensure_future(serves(backend)) for backend in backends]
        try:
            for probe in asyncio.as_completed(probes):
                if await probe:
                    return True
            return False
        finally:
            for each in probes:
                each.cancel()

    async def _fetch_named(self) -> dict[str, Backend]:
        known, self._is_llm = self._is_llm, {}
        for name in await self.client.models(timeout=PROBE_SECONDS):
            with suppress(UnknownModel):
                self._is_llm[name] = (
                    known[name] if name in known else await is_named_llm(self.client, name, PROBE_SECONDS)
                )
        named = {
            name: self.named.value.get(name) or Backend(self.client, name)
            for name, is_llm in self._is_llm.items()
            if is_llm
        }
        self.first.may_leave |= bool(named)
        await asyncio.gather(*(each.health() for name, each in named.items() if name not in self.named.value))
        return named

    async def _fetch_exported(self) -> dict[str, Task]:
        tasks = await self.client.exported_models(PROBE_SECONDS)
        names = {}
        for name in tasks:
            with suppress(UnknownModel):
                if served := await served_name(self.client, name, PROBE_SECONDS):
                    names[name] = served
        self.served_names = names
        return tasks
