"""Answers from an engine in this process. It steps on a thread of its own, while requests come and go."""

import asyncio
import itertools
import logging
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

from upwell_client import Choice, Completion
from upwell_client.task_store import Model
from upwell_engine import errors
from upwell_engine import request as messages
from upwell_engine.chat.messages import Chat
from upwell_engine.request import SamplingParams
from upwell_engine.settings import EngineSettings
from upwell_server.batch.backend import Backend
from upwell_server.batch.errors import EngineFailed
from upwell_server.batch.recipe import Request

if TYPE_CHECKING:
    from upwell_engine.engine import Engine

log = logging.getLogger(__name__)


class Local(Backend):
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._ids = map(str, itertools.count())
        self._open: dict[str, tuple[Completion, Future[None]]] = {}
        self._loaded: Future[Engine] = _under_way()
        self._ended: Future[None] = _under_way()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    async def start(self) -> Model:
        self._thread.start()
        self._engine = engine = await asyncio.wrap_future(self._loaded)
        for warning in engine.info.warnings:
            log.warning("Warning: %s", warning)
        self.model = Model(engine.info.model, engine.info.revision)
        # A second batch waits in the engine's queue, so a place is filled in the step after it frees.
        self.capacity = min(2 * engine.info.max_num_seqs, engine.capacity)
        self._room = asyncio.Semaphore(self.capacity)
        return self.model

    async def watch(self) -> None:
        await asyncio.wrap_future(self._ended)

    async def aclose(self) -> None:
        self._closing = True
        if self._loaded.done():
            self._thread.join()

    async def _complete(self, request: Request, params: SamplingParams) -> Completion:
        async with self._room:
            id, finished = next(self._ids), _under_way()
            completion = Completion([Choice(index) for index in range(params.n)], 0)
            self._open[id] = completion, finished
            try:
                prompt = Chat(request["messages"]) if "messages" in request else request["prompt"]
                submitted = messages.Request(id, prompt, params)
                completion.num_input_tokens = self._engine.submit(submitted)
                await asyncio.wrap_future(finished)
            except asyncio.CancelledError:
                self._engine.cancel(id)
                raise
            finally:
                del self._open[id]
            return completion

    def _run(self) -> None:
        """Loads here too, because OpenMP keeps a team of threads for each thread that computes."""
        try:
            from upwell_engine.loading import load_engine

            engine = load_engine(self._settings)
        except Exception as error:
            self._loaded.set_exception(error)
            return
        self._loaded.set_result(engine)
        try:
            while not self._closing:
                if engine.wait(0.1):
                    for output in engine.step():
                        self._gather(output)
        except Exception as error:
            log.exception("The engine failed.")
            self._ended.set_exception(EngineFailed(f"the engine failed: {error}"))
        finally:
            engine.close()

    def _gather(self, output: messages.Delta | messages.Failure) -> None:
        if not (waiting := self._open.get(output.request_id)):
            return
        completion, finished = waiting
        if isinstance(output, messages.Failure):
            finished.set_exception(errors.from_code(output.code, output.message))
            return
        choice = completion.choices[output.index]
        choice.text += output.text
        choice.token_ids += output.token_ids
        choice.finish_reason = output.finish_reason
        if output.last:
            finished.set_result(None)


def _under_way() -> Future:
    """A future that its waiter cannot cancel, so the engine's thread may always set it."""
    future: Future = Future()
    future.set_running_or_notify_cancel()
    return future
