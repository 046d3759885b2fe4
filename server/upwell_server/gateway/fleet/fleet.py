"""The Triton servers behind the gateway. `Fleet.pools` is the one place where a generation gets servers."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from upwell_client import AsyncClient, InvalidArgument, Unreachable, UpwellError
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.request import ApiRequest
from upwell_server.apis.common.service import DEFAULT_TAG, Info
from upwell_server.gateway import metrics
from upwell_server.gateway.canary.rollout import Rollout
from upwell_server.gateway.config import FleetConfig, Route
from upwell_server.gateway.fleet import splits
from upwell_server.gateway.fleet.backend import Backend, Health
from upwell_server.gateway.fleet.balancer import Balancer
from upwell_server.gateway.fleet.remembered import Remembered, first_error, look_up, refresh
from upwell_server.gateway.fleet.server import Server
from upwell_server.llm_client import LlmClient
from upwell_server.model_client import Task, called

MAX_ATTEMPTS = 3
"""For one request on one variant. A request that brings servers down must not reach them all."""

Found = TypeVar("Found")
_NOUNS = {
    "embed": "embedding model",
    "rerank": "reranker",
    "classify": "classifier",
    "classify_image": "image classifier",
    "classify_ids": "classifier of token ids",
}
# TGI serves one model, so its clients send a placeholder for the name.
_PLACEHOLDERS = ("tgi", "dummy")


class Target(NamedTuple):
    backend: Backend
    adapter: str | None
    client: LlmClient


class Pool(NamedTuple):
    variant: str
    targets: dict[Backend, Target]
    is_canary: bool = False

    @property
    def backends(self) -> list[Backend]:
        return list(self.targets)


class Fleet:
    def __init__(self, config: FleetConfig, redis: str | None) -> None:
        self.config = config
        by_url = {url: Server(url) for urls in config.variants.values() for url in urls}
        self.servers = list(by_url.values())
        self.variants = {name: [by_url[url] for url in urls] for name, urls in config.variants.items()}
        self.balancer = Balancer(config.shared_conversations)
        self.rollout = Rollout(config, redis)
        self._routes: dict[str, list[Route]] = {}
        for route in config.routes:
            self._routes.setdefault(route.model, []).append(route)
        self._exported = [server.exported for server in self.servers]
        for name, servers in self.variants.items():
            count_ready = functools.partial(self._count_ready, name)
            metrics.add_variant(name, len(servers), count_ready, functools.partial(self.has_traffic, name))

    def chores(self) -> list[Coroutine[None, None, None]]:
        """What must run for as long as the gateway does."""
        is_alone = len(self.servers) == 1 and not self.config.models
        return [*(server.watch(is_alone) for server in self.servers), self.rollout.keep_in_step()]

    def probes(self, variants: Iterable[str]) -> list[Coroutine[None, None, Health]]:
        """A check of each of their replicas."""
        asked = {(each, self.config.models.get(name)) for name in variants for each in self.variants[name]}
        return [server.health(model) for server, model in asked]

    async def pools(self, request: ApiRequest) -> list[Pool]:
        """The servers of the request's own variant. Then those of a healthy one to fall back on, if any."""
        if not self._routes:
            return [await self._holders(request.model)]
        names = [request.variant] if request.variant else self._variants_for(request)
        if not any(backend.llm.value for backend in self.pool_of(names[0]).backends):
            sources = _sources(self.variants[names[0]])
            await refresh(each for each in sources if each.is_old and not each.error)
        own, *others = map(self.pool_of, names)
        if self.rollout.is_canary(own.variant) and not self.balancer.is_tied(request):
            own = own._replace(is_canary=True)
        return [own, *[each for each in others if self.balancer.usable(each.backends, request)][:1]]

    def pool_of(self, variant: str) -> Pool:
        return self._pool(variant, self.config.models.get(variant))

    def order(self, pool: Pool, request: ApiRequest) -> list[Target]:
        """The best first."""
        if not pool.targets:
            raise Unreachable(f"no server of {pool.variant} has {self.config.models[pool.variant]}")
        return [pool.targets[backend] for backend in self.balancer.order(pool.backends, request)]

    async def pick(self, request: ApiRequest) -> Target:
        """A server for other work, such as tokenising. It holds the request to that server's variant."""
        own, *others = await self.pools(request)
        pool = others[0] if others and not self.balancer.usable(own.backends, request) else own
        request.variant = pool.variant
        return self.order(pool, request)[0]

    async def ask_exported(
        self, model: str | None, task: Task, ask: Callable[[AsyncClient, str], Awaitable[Found]]
    ) -> tuple[Found, str]:
        """Also gives its listed name. `model` may lack the suffix, or be None if there is one only."""
        name = await self._exported_name(model, task)
        serving = {server.first for variant in self.rollout.in_service() for server in self.variants[variant]}
        holders = sorted(
            (each.first for each in self.servers if name in each.exported.value),
            key=lambda each: (
                each.state.value == "down",
                each not in serving,
                each.is_failing,
                each.open_requests,
            ),
        )
        *earlier, last = holders[:MAX_ATTEMPTS]
        for backend in earlier:
            try:
                with backend.busy():
                    async with backend.until_silent():
                        return await ask(backend.client, name), self._served_name(name)
            except InvalidArgument:
                raise
            except UpwellError:
                continue
        with last.busy():
            return await ask(last.client, name), self._served_name(name)

    async def describe(self, model: str | None) -> Info:
        if not self._routes:
            backend, adapter, _ = next(iter((await self._holders(model)).targets.values()))
            return backend.describe(adapter)
        routes, variants = self._routes_of(model), []
        # The last route has the longest context. While it is unknown, the others must still be usable.
        for route in reversed(routes):
            holders = self.rollout.holders(route)
            variants += [holders[name] for name in sorted(holders, key=route.split.__getitem__, reverse=True)]
            if (canary := self.rollout.running) and canary.replaces in holders.values():
                variants.append(canary.variant)

        def find() -> list[Target]:
            targets = (each for name in variants for each in self.pool_of(name).targets.values())
            return [each for each in targets if each.backend.llm.value]

        servers = [server for name in variants for server in self.variants[name]]
        likely = [backend.llm for name in variants for backend in self.pool_of(name).backends]
        if known := await look_up(_sources(servers), find, likely if find() else ()):
            info = known[0].backend.describe(known[0].adapter) | {"model": routes[0].model}
            return {key: value for key, value in info.items() if key != "parent"}
        error = first_error(server.first.llm for server in servers)
        raise error or HttpError(503, f"no server of {routes[0].model} has its LLM")

    def has_traffic(self, variant: str) -> bool:
        """Not so for one that waits for its roll-out, or has been replaced."""
        return not self._routes or variant in self.rollout.in_service() or self.rollout.is_canary(variant)

    async def llms(self) -> list[Info]:
        if not self._routes:
            await refresh(_sources(self.servers))
            _require_an_answer(self._infos())
            infos = (each.describe(name) for each in self._llms() for name in each.names)
            return list({info["model"]: info for info in infos}.values())
        found = await asyncio.gather(*map(self.describe, self._routes), return_exceptions=True)
        if all(isinstance(each, BaseException) for each in found) and isinstance(found[0], BaseException):
            raise found[0]
        return [each for each in found if isinstance(each, dict)]

    async def exported_names(self) -> list[str]:
        await refresh(self._exported)
        _require_an_answer(self._exported)
        return sorted({self._served_name(name) for each in self._exported for name in each.value})

    async def close(self) -> None:
        await asyncio.gather(*(server.client.close() for server in self.servers))

    def _routes_of(self, model: str | None) -> list[Route]:
        if name := _meant(model, list(self._routes), next(iter(self._routes))):
            return self._routes[name]
        raise _not_found([], "LLM", model, list(self._routes))

    def _variants_for(self, request: ApiRequest) -> list[str]:
        route = splits.route_for(self._routes_of(request.model), request)
        is_tied = self.balancer.is_tied(request)
        named = None if is_tied else request.user or request.context.user
        user = f"{request.context.caller} {named or request.session_id or request.context.nonce}"
        holders, canary = self.rollout.holders(route), self.rollout.running
        names = [holders[name] for name in splits.ranked(route, user)]
        # A tied conversation would lose its history on the way there, and again on the way back.
        if (
            canary
            and not is_tied
            and names[0] == canary.replaces
            and splits.draw(canary.id, user) < canary.share
        ):
            names.insert(0, canary.variant)
        return list(dict.fromkeys(names))

    async def _exported_name(self, model: str | None, task: Task) -> str:
        def names() -> list[str]:
            return sorted(
                {name for each in self._exported for name in each.value if each.value[name] == task}
            )

        def find() -> list[str]:
            given = (model, model and model.removesuffix(DEFAULT_TAG))
            return [name for name in names() if self._served_name(name) in given] or called(model, names())

        found = await look_up(self._exported, find)
        if not found:
            raise _not_found(self._exported, _NOUNS[task], model, list(map(self._served_name, names())))
        if model is None and len(found) > 1:
            raise invalid("model", f"is required, to choose among {', '.join(map(self._served_name, found))}")
        return found[0]

    def _served_name(self, exported: str) -> str:
        names = (server.served_names.get(exported) for server in self.servers)
        return next(filter(None, names), exported)

    async def _holders(self, model: str | None) -> Pool:
        (variant,) = self.variants

        def names() -> list[str]:
            return list(dict.fromkeys(name for each in self._llms() for name in each.names))

        def find() -> dict[Backend, Target]:
            firsts = (server.holder(None) for server in self.servers)
            first = next((each.names[0] for each in firsts if each and each.names), None)
            wanted = _meant(model, names(), first)
            return self._pool(variant, wanted).targets if wanted else {}

        # A first LLM that is yet to be heard of must not lose its requests to another.
        unheard = [server.first for server in self.servers if not server.first.names]
        likely = [each.llm for each in (*find(), *unheard)]
        if targets := await look_up(_sources(self.servers), find, likely):
            return Pool(variant, targets)
        raise _not_found(self._infos(), "LLM", model, names())

    def _pool(self, variant: str, name: str | None) -> Pool:
        targets = {}
        for server in self.variants[variant]:
            if backend := server.holder(name):
                adapter = name if name in backend.names[1:] else None
                is_shared = self.config.shared_conversations and bool(self._routes)
                client = LlmClient(server.client, backend.model, adapter, is_shared)
                targets[backend] = Target(backend, adapter, client)
        return Pool(variant, targets)

    def _llms(self) -> list[Backend]:
        return [backend for server in self.servers for backend in server.llms]

    def _infos(self) -> list[Remembered[Info | None]]:
        return [backend.llm for server in self.servers for backend in server.backends]

    def _count_ready(self, variant: str) -> int:
        return sum(each.state.value == "ready" for each in self.pool_of(variant).backends)


def _sources(servers: Iterable[Server]) -> list[Remembered[Any]]:
    return [source for server in dict.fromkeys(servers) for source in server.sources]


def _meant(model: str | None, names: list[str], first: str | None) -> str | None:
    """The one of `names` that a caller's `model` stands for."""
    if model is None or (model in _PLACEHOLDERS and model not in names):
        return first
    return next((name for name in (model, model.removesuffix(DEFAULT_TAG)) if name in names), None)


def _require_an_answer(sources: Sequence[Remembered[Any]]) -> None:
    """If nothing is known and no server answered, an empty list would not be true."""
    if all(each.error and not each.value for each in sources) and (error := first_error(sources)):
        raise error


def _not_found(
    sources: Sequence[Remembered[Any]], noun: str, model: str | None, names: list[str]
) -> Exception:
    # The model may be on a server that has never answered.
    if error := first_error([each for each in sources if not each.value]):
        return error
    served = f"; there is {', '.join(names)}" if names else ""
    called = f" called {model[:200]!r}" if model else ""
    return HttpError(404, f"there is no {noun}{called}{served}", "model", "model_not_found")
