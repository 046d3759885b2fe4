"""The Triton servers behind the gateway. `Fleet.pick` is the one place where a generation gets its server."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from upwell_server.gateway.backend import TEXT_SUFFIX, Backend, Info, Remembered, Task
from upwell_server.gateway.errors import Refusal, invalid
from upwell_server.gateway.request import GenerationRequest

Found = TypeVar("Found")
_NOUNS = {"embed": "embedding model", "classify": "classifier"}
# TGI serves one model, so its clients send a placeholder for the name.
_PLACEHOLDERS = ("tgi", "dummy")


class Fleet:
    def __init__(self, urls: Sequence[str]) -> None:
        self.backends = [Backend(url) for url in dict.fromkeys(urls)]
        self._llms = [backend.llm for backend in self.backends]
        self._exported = [backend.exported for backend in self.backends]

    async def pick(self, request: GenerationRequest) -> Backend:
        holders = await self._holders(request.model)
        if request.session_id is not None:
            # Without Redis, a conversation lives on one server. Every gateway picks the same one.
            session = request.session_id
            return max(
                holders, key=lambda each: hashlib.sha256(f"{each.client.url} {session}".encode()).digest()
            )
        return min(holders, key=lambda each: (each.llm.error is not None, each.open_requests))

    async def pick_exported(self, model: str | None, task: Task) -> tuple[Backend, str]:
        """Also gives the model's full name. `model` may lack the suffix, or be None if there is one only."""

        def names() -> list[str]:
            return sorted(
                {name for each in self._exported for name in each.value if each.value[name] == task}
            )

        def find() -> list[str]:
            return [name for name in names() if model in (None, name, name.removesuffix(TEXT_SUFFIX))]

        found = await _look_up(self._exported, find)
        if not found:
            raise _not_found(self._exported, _NOUNS[task], model, names())
        if model is None and len(found) > 1:
            raise invalid("model", f"is required, to choose among {', '.join(found)}")
        holders = [each for each in self.backends if found[0] in each.exported.value]
        return min(holders, key=lambda each: (each.exported.error is not None, each.open_requests)), found[0]

    async def describe(self, model: str | None) -> Info:
        return (await self._holders(model))[0].llm.value or {}

    async def llms(self) -> list[Info]:
        await _refresh_all(self._llms)
        return list({each.value["model"]: each.value for each in self._llms if each.value}.values())

    async def exported_names(self) -> list[str]:
        await _refresh_all(self._exported)
        return sorted({name for each in self._exported for name in each.value})

    async def close(self) -> None:
        await asyncio.gather(*(backend.client.close() for backend in self.backends))

    async def _holders(self, model: str | None) -> list[Backend]:
        def names() -> list[str]:
            return list(dict.fromkeys(each.value["model"] for each in self._llms if each.value))

        def find() -> list[Backend]:
            is_unnamed = model is None or (model in _PLACEHOLDERS and model not in names())
            wanted = next(iter(names()), None) if is_unnamed else model
            return [each for each in self.backends if each.llm.value and each.llm.value["model"] == wanted]

        if holders := await _look_up(self._llms, find):
            return holders
        raise _not_found(self._llms, "LLM", model, names())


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
    return Refusal(404, f"there is no {noun}{called}{served}", "model", "model_not_found")
