"""The Triton servers behind the gateway. `Fleet.pools` is the one place where a generation gets servers."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from upwell_client import AsyncClient, InvalidArgument, UpwellError
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.request import ApiRequest
from upwell_server.apis.common.service import DEFAULT_TAG, Info
from upwell_server.gateway import metrics
from upwell_server.gateway.canary.rollout import Rollout
from upwell_server.gateway.config import FleetConfig, Route
from upwell_server.gateway.fleet import splits
from upwell_server.gateway.fleet.backend import Backend, Remembered
from upwell_server.gateway.fleet.balancer import Balancer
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


class Pool(NamedTuple):
    variant: str
    backends: list[Backend]
    is_canary: bool = False


class Fleet:
    def __init__(self, config: FleetConfig, redis: str | None) -> None:
        self.config = config
        by_url = {url: Backend(url) for urls in config.variants.values() for url in urls}
        self.backends = list(by_url.values())
        self.variants = {name: [by_url[url] for url in urls] for name, urls in config.variants.items()}
        self.balancer = Balancer(config.shared_conversations)
        self.rollout = Rollout(config, redis)
        self._routes: dict[str, list[Route]] = {}
        for route in config.routes:
            self._routes.setdefault(route.model, []).append(route)
        self._llms = [backend.llm for backend in self.backends]
        self._exported = [backend.exported for backend in self.backends]
        for name, backends in self.variants.items():
            count_ready = functools.partial(_count_ready, backends)
            metrics.add_variant(name, len(backends), count_ready, functools.partial(self.has_traffic, name))

    def chores(self) -> list[Coroutine[None, None, None]]:
        """What must run for as long as the gateway does."""
        watchers = [backend.watch(is_alone=len(self.backends) == 1) for backend in self.backends]
        return [*watchers, self.rollout.keep_in_step()]

    async def pools(self, request: ApiRequest) -> list[Pool]:
        """The servers of the request's own variant. Then those of a healthy one to fall back on, if any."""
        if not self._routes:
            return [Pool(next(iter(self.variants)), await self._holders(request.model))]
        names = [request.variant] if request.variant else self._variants_for(request)
        own, *others = (Pool(name, self.variants[name]) for name in names)
        if self.rollout.is_canary(own.variant) and not self.balancer.is_tied(request):
            own = own._replace(is_canary=True)
        return [own, *[each for each in others if self.balancer.usable(each.backends, request)][:1]]

    async def pick(self, request: ApiRequest) -> Backend:
        """A server for other work, such as tokenising. It holds the request to that server's variant."""
        own, *others = await self.pools(request)
        pool = others[0] if others and not self.balancer.usable(own.backends, request) else own
        request.variant = pool.variant
        return self.balancer.order(pool.backends, request)[0]

    async def ask_exported(
        self, model: str | None, task: Task, ask: Callable[[AsyncClient, str], Awaitable[Found]]
    ) -> tuple[Found, str]:
        """Also gives the model's full name. `model` may lack the suffix, or be None if there is one only."""
        name = await self._exported_name(model, task)
        serving = {backend for variant in self.rollout.in_service() for backend in self.variants[variant]}
        holders = sorted(
            (each for each in self.backends if name in each.exported.value),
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
                        return await ask(backend.client, name), name
            except InvalidArgument:
                raise
            except UpwellError:
                continue
        with last.busy():
            return await ask(last.client, name), name

    async def describe(self, model: str | None) -> Info:
        if not self._routes:
            return (await self._holders(model))[0].llm.value or {}
        routes = self._routes_of(model)
        sources: list[Remembered[Info | None]] = []
        # The last route has the longest context. While it is unknown, the others must still be usable.
        for route in reversed(routes):
            holders = self.rollout.holders(route)
            heaviest_first = sorted(holders, key=route.split.__getitem__, reverse=True)
            sources += [backend.llm for name in heaviest_first for backend in self.variants[holders[name]]]
            if (canary := self.rollout.running) and canary.replaces in holders.values():
                sources += [backend.llm for backend in self.variants[canary.variant]]
        if known := await _look_up(sources, lambda: [each.value for each in sources if each.value]):
            return known[0] | {"model": routes[0].model}
        raise _first_error(sources) or HttpError(503, f"no server of {routes[0].model} has an LLM")

    def has_traffic(self, variant: str) -> bool:
        """Not so for one that waits for its roll-out, or has been replaced."""
        return not self._routes or variant in self.rollout.in_service() or self.rollout.is_canary(variant)

    async def llms(self) -> list[Info]:
        if not self._routes:
            await _refresh_all(self._llms)
            return list({each.value["model"]: each.value for each in self._llms if each.value}.values())
        found = await asyncio.gather(*map(self.describe, self._routes), return_exceptions=True)
        if all(isinstance(each, BaseException) for each in found) and isinstance(found[0], BaseException):
            raise found[0]
        return [each for each in found if isinstance(each, dict)]

    async def exported_names(self) -> list[str]:
        await _refresh_all(self._exported)
        return sorted({name for each in self._exported for name in each.value})

    async def close(self) -> None:
        await asyncio.gather(*(backend.client.close() for backend in self.backends))

    def _routes_of(self, model: str | None) -> list[Route]:
        if name := _meant(model, list(self._routes)):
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
            return called(model, names())

        found = await _look_up(self._exported, find)
        if not found:
            raise _not_found(self._exported, _NOUNS[task], model, names())
        if model is None and len(found) > 1:
            raise invalid("model", f"is required, to choose among {', '.join(found)}")
        return found[0]

    async def _holders(self, model: str | None) -> list[Backend]:
        def names() -> list[str]:
            return list(dict.fromkeys(each.value["model"] for each in self._llms if each.value))

        def find() -> list[Backend]:
            wanted = _meant(model, names())
            return [each for each in self.backends if each.llm.value and each.llm.value["model"] == wanted]

        if holders := await _look_up(self._llms, find):
            return holders
        raise _not_found(self._llms, "LLM", model, names())


def _meant(model: str | None, names: list[str]) -> str | None:
    """The one of `names` that a caller's `model` stands for."""
    if model is None or (model in _PLACEHOLDERS and model not in names):
        return next(iter(names), None)
    return next((name for name in (model, model.removesuffix(DEFAULT_TAG)) if name in names), None)


def _count_ready(backends: Sequence[Backend]) -> int:
    return sum(each.state.value == "ready" for each in backends)


async def _look_up(sources: Sequence[Remembered[Any]], find: Callable[[], Found]) -> Found:
    """A miss asks every server again, so a model can be used as soon as it is loaded."""
    asked = []
    for each in sources:
        if each.is_old:
            each.refresh()
            # A server that failed last time must not hold up the requests that others can answer.
            asked += [] if each.error else [each]
    await _refresh(asked)
    if not (found := find()):
        await _refresh(each for each in sources if each not in asked)
    return found or find()


async def _refresh(sources: Iterable[Remembered[Any]]) -> None:
    for fetch in [each.refresh() for each in sources]:
        await fetch


async def _refresh_all(sources: Sequence[Remembered[Any]]) -> None:
    """Raises if nothing is known and no server answered: an empty list would not be true."""
    await _refresh(sources)
    if all(each.error and not each.value for each in sources) and (error := _first_error(sources)):
        raise error


def _first_error(sources: Sequence[Remembered[Any]]) -> Exception | None:
    return next((each.error.with_traceback(None) for each in sources if each.error), None)


def _not_found(
    sources: Sequence[Remembered[Any]], noun: str, model: str | None, names: list[str]
) -> Exception:
    # The model may be on a server that has never answered.
    if error := _first_error([each for each in sources if not each.value]):
        return error
    served = f"; there is {', '.join(names)}" if names else ""
    called = f" called {model[:200]!r}" if model else ""
    return HttpError(404, f"there is no {noun}{called}{served}", "model", "model_not_found")
