"""What answers requests: a server, or an engine in this process."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any

from upwell_client import Completion, Embeddings, UpwellError
from upwell_client.task_store import Model
from upwell_engine.chat.messages import Chat
from upwell_engine.errors import EngineError, InvalidArgument
from upwell_engine.request import Prompt, Request, new_id
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.service import Chunks, Info
from upwell_server.batch import openai_rows
from upwell_server.batch.errors import Outcome, failure
from upwell_server.batch.recipe import Recipe, StoredRequest, checked_sampling


class Backend(ABC):
    model: Model
    info: Info
    """Empty for a server without an LLM."""
    capacity: int
    """The most requests that it sends on at once. More may be asked of it, and wait their turn."""

    @abstractmethod
    async def start(self) -> Model: ...

    @abstractmethod
    async def watch(self) -> None:
        """Runs beside the requests, and raises once they can no longer be answered."""

    @abstractmethod
    async def aclose(self) -> None: ...

    @abstractmethod
    async def complete(self, request: Request) -> Completion:
        """This and the three below raise UpwellError or EngineError only for a fault of the request's own."""

    @abstractmethod
    async def tokenize(self, request: Request, text: str) -> list[int]: ...

    @abstractmethod
    async def detokenize(self, request: Request, ids: list[int]) -> str: ...

    @abstractmethod
    async def embed(self, model: str | None, texts: str | list[str]) -> tuple[Embeddings, str]: ...

    async def describe(self, model: str | None) -> Info:
        """Of the one LLM that there is, whatever a row calls it."""
        if not self.info:
            raise InvalidArgument("the server has no LLM")
        return self.info

    async def answer(self, request: StoredRequest) -> Outcome:
        try:
            return {"result": await (self._respond(request) if "url" in request else self._result(request))}
        except (UpwellError, EngineError, HttpError) as error:
            return failure("INVALID_ARG" if isinstance(error, HttpError) else error.code, error)

    async def _respond(self, request: StoredRequest) -> dict[str, Any]:
        recipe = Recipe(system=request["system"], chat=request["chat"])
        response = await openai_rows.respond(_RowService(self, recipe), request)
        return {"completion_tokens": 0, "model": self.model.name, "response": response} | response["usage"]

    async def _result(self, request: StoredRequest) -> dict[str, Any]:
        await self.describe(None)
        completion = await self.complete(
            Request(new_id(), _prompt(request), checked_sampling(request["sampling"]))
        )
        choices = [{"text": each.text, "finish_reason": each.finish_reason} for each in completion.choices]
        result = choices[0] | {
            "prompt_tokens": completion.num_input_tokens,
            "completion_tokens": completion.num_output_tokens,
            "model": self.model.name,
        }
        return result | {"choices": choices} if len(choices) > 1 else result


class _RowService:
    """The `Service` that an OpenAI row runs on. It applies --system and --chat."""

    def __init__(self, backend: Backend, recipe: Recipe) -> None:
        self._complete, self._recipe = backend.complete, recipe
        self.describe, self.embed = backend.describe, backend.embed
        self.tokenize, self.detokenize = backend.tokenize, backend.detokenize

    async def generate(self, request: Request) -> Chunks:
        if isinstance(prompt := request.prompt, Chat):
            request.prompt = prompt.with_messages(self._recipe.ask(prompt.messages, {})["messages"])
        else:
            request.prompt = _prompt(self._recipe.ask(prompt, {}))
        yield await self._complete(request)


def _prompt(request: StoredRequest) -> Prompt:
    return Chat(request["messages"]) if "messages" in request else request["prompt"]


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
