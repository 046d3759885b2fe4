"""What answers requests: a server, or an engine in this process."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any

from upwell_client import Completion, UpwellError
from upwell_client.task_store import Model
from upwell_engine.errors import EngineError
from upwell_engine.request import SamplingParams
from upwell_server.batch.errors import Outcome, failure
from upwell_server.batch.recipe import Request, checked_sampling


class Backend(ABC):
    model: Model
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
    async def _complete(self, request: Request, params: SamplingParams) -> Completion:
        """Raises UpwellError or EngineError only for a fault of this request's own."""

    async def answer(self, request: Request) -> Outcome:
        try:
            completion = await self._complete(request, checked_sampling(request["sampling"]))
        except (UpwellError, EngineError) as error:
            return failure(error.code, error)
        choices = [{"text": each.text, "finish_reason": each.finish_reason} for each in completion.choices]
        result = choices[0] | {
            "prompt_tokens": completion.num_input_tokens,
            "completion_tokens": completion.num_output_tokens,
            "model": self.model.name,
        }
        return {"result": result | {"choices": choices} if len(choices) > 1 else result}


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
