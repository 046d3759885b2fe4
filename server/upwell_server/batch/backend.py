"""What answers requests: a server, or an engine in this process."""

import asyncio
import logging
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

from upwell_client import Completion, UpwellError
from upwell_client.task_store import Model
from upwell_engine.chat.messages import Chat
from upwell_engine.errors import EngineError, InvalidArgument
from upwell_engine.request import Request, SamplingParams, new_id
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.request import ApiRequest
from upwell_server.apis.common.service import Chunks, Info, Service
from upwell_server.batch import openai_rows
from upwell_server.batch.errors import BatchError, Outcome, failure
from upwell_server.batch.recipe import Recipe, StoredRequest, checked_sampling

RETRY_SECONDS = 0.25
Reply = TypeVar("Reply")
_RECIPE: ContextVar[Recipe] = ContextVar("recipe")
_ADAPTER: ContextVar[str | None] = ContextVar("adapter", default=None)

log = logging.getLogger(__name__)


class Backend(Service):
    """Its calls raise UpwellError or EngineError only for a fault of the request's own."""

    model: Model
    info: Info
    """Empty for a server without an LLM."""
    capacity: int
    """The most requests that it sends on at once. More may be asked of it, and wait their turn."""
    other_names: Collection[str] = ()
    """Of the server's other LLMs and their adapters."""

    @abstractmethod
    async def start(self) -> Model: ...

    @abstractmethod
    async def watch(self) -> None:
        """Runs beside the requests, and raises once they can no longer be answered."""

    @abstractmethod
    async def aclose(self) -> None: ...

    @abstractmethod
    async def complete(self, request: Request) -> Completion: ...

    async def refresh(self) -> None:
        """Afterwards `info` is no older than this call."""

    async def describe(self, model: str | None) -> Info:
        """Of the LLM or the adapter that answers the row, whatever the row calls it."""
        if not self.info:
            raise InvalidArgument("the server has no LLM")
        return self.info | {"model": _ADAPTER.get() or self.info["model"]}

    async def generate(self, request: ApiRequest) -> Chunks:
        """For an OpenAI row, to which it applies --system and --chat."""
        prompt, recipe = request.prompt, _RECIPE.get()
        if recipe.chat or recipe.system is not None:
            messages = recipe.ask(getattr(prompt, "messages", prompt), {})["messages"]
            request.prompt = prompt.with_messages(messages) if isinstance(prompt, Chat) else Chat(messages)
        yield await self.complete(request)

    async def answer(self, request: StoredRequest) -> Outcome:
        try:
            _ADAPTER.set(adapter := await self._adapter_for(request))
            if adapter is None:
                return {"result": await self._run_row(request)}
            request = request | {"sampling": request["sampling"] | {"lora_name": adapter}}
            return await self._with_adapter(request, adapter)
        except (UpwellError, EngineError, HttpError) as error:
            return failure(
                "INVALID_ARG" if isinstance(error, HttpError | InvalidArgument) else error.code, error
            )

    @property
    def _adapters(self) -> dict[str, str]:
        return dict(self.info.get("adapters", {}))

    async def _adapter_for(self, request: StoredRequest) -> str | None:
        given = SamplingParams(lora_name=request["sampling"].get("lora_name")).lora_name
        if (model := openai_rows.llm_of(request)) is None or model == self.info.get("model"):
            return given
        if model in self.other_names:
            raise InvalidArgument(f"model names {model}, but the job's is {self.model.name}; see --model")
        # Files made for OpenAI name its models. But among adapters, an unknown name is a slip.
        return model if model in self._adapters or (self._adapters and not given) else given

    async def _with_adapter(self, request: StoredRequest, name: str) -> Outcome:
        """An adapter can be replaced at any time. Its digest, before and after, tells which one answered."""
        if name not in self._adapters:
            await self.refresh()
        while digest := self._adapters.get(name):
            try:
                result = await self._run_row(request)
            except (UpwellError, EngineError):
                await self.refresh()
                if self._adapters.get(name) == digest:
                    raise
            else:
                await self.refresh()
                if self._adapters.get(name) == digest:
                    return {"result": result | {"adapter": name, "adapter_revision": digest}}
        known = ", ".join(self._adapters) or "none"
        outcome = failure("INVALID_ARG", f"there is no adapter named {name!r}; {self.model.name} has {known}")
        return {"error": outcome["error"] | {"adapter": name}}

    async def _run_row(self, request: StoredRequest) -> dict[str, Any]:
        return await (self._respond(request) if "url" in request else self._result(request))

    async def _respond(self, request: StoredRequest) -> dict[str, Any]:
        _RECIPE.set(Recipe(system=request["system"], chat=request["chat"]))
        response = await openai_rows.respond(self, request)
        counts = {name: count for name, count in response["usage"].items() if isinstance(count, int)}
        return {"completion_tokens": 0, "model": self.model.name, "response": response} | counts

    async def _result(self, request: StoredRequest) -> dict[str, Any]:
        await self.describe(None)
        prompt = Chat(request["messages"]) if "messages" in request else request["prompt"]
        completion = await self.complete(Request(new_id(), prompt, checked_sampling(request["sampling"])))
        choices = [
            {"text": each.text, "finish_reason": each.finish_reason}
            | ({"reasoning": each.reasoning} if each.reasoning else {})
            for each in completion.choices
        ]
        result = choices[0] | {
            "prompt_tokens": completion.num_input_tokens,
            "completion_tokens": completion.num_output_tokens,
            "model": self.model.name,
        }
        # A table has no column for reasoning, and shows it among the choices.
        return result | {"choices": choices} if len(choices) > 1 or "reasoning" in result else result


async def patiently(
    call: Callable[[], Awaitable[Reply]], away: type[Exception], what: str, seconds: float
) -> Reply:
    """Calls again while `what` is away, for up to `seconds`."""
    began, has_warned = time.monotonic(), False
    while True:
        try:
            reply = await call()
        except away as error:
            if time.monotonic() - began >= seconds:
                raise BatchError(f"gave up on {what} after {seconds:g} s: {error}") from None
            if not has_warned:
                log.warning("Waiting up to %g s for %s: %s", seconds, what, error)
            has_warned = True
            await asyncio.sleep(RETRY_SECONDS)
        else:
            if has_warned:
                log.info("Now %s answers.", what)
            return reply


async def race(*coroutines: Coroutine[Any, Any, Any]) -> None:
    """Runs them until one ends, then cancels the others. Raises what the first raised."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        await cancel_all(tasks)


async def cancel_all(futures: list[Any]) -> None:
    for future in futures:
        future.cancel()
    await asyncio.gather(*futures, return_exceptions=True)
