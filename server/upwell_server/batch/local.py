"""Answers from an engine in this process. It steps on a thread of its own, while requests come and go."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from upwell_client import Choice, Completion, Embeddings, Logprob, ToolCall
from upwell_client.task_store import Model
from upwell_engine import errors
from upwell_engine.request import Delta, Failure, Request, Result
from upwell_engine.settings import EngineSettings
from upwell_server.batch.backend import Backend
from upwell_server.batch.errors import EngineFailed

if TYPE_CHECKING:
    from upwell_engine.engine import Engine

log = logging.getLogger(__name__)


class Local(Backend):
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._open: dict[str, tuple[list[Delta], Future[None]]] = {}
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
        self.info = asdict(engine.info) | {"max_answer_tokens": self._settings.max_answer_tokens}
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

    async def complete(self, request: Request) -> Completion:
        if request.tokenize_only:
            ids = self._engine.processor.tokenized(request).token_ids
            return Completion([Choice(0, "", ids, "length")], len(ids))
        async with self._room:
            deltas, finished = self._open[request.id] = list[Delta](), _under_way()
            try:
                prompt_tokens = self._engine.submit(request)
                await asyncio.wrap_future(finished)
            except asyncio.CancelledError:
                self._engine.cancel(request.id)
                raise
            finally:
                del self._open[request.id]
        result = Result.of(request)
        for delta in deltas:
            result.add(delta)
        choices = [
            Choice(
                index,
                each.text,
                each.token_ids,
                each.finish_reason,
                _positions(each.logprobs),
                tool_calls=[ToolCall(**asdict(call)) for call in each.tool_calls],
                reasoning=each.reasoning,
                num_reasoning_tokens=each.num_reasoning_tokens,
                stop_reason=each.stop_reason,
            )
            for index, each in enumerate(result.outputs)
        ]
        return Completion(
            choices,
            prompt_tokens,
            _positions(result.prompt_logprobs),
            num_cached_tokens=result.num_cached_tokens,
        )

    async def tokenize(self, request: Request, text: str) -> list[int]:
        return self._engine.tokenizer.encode(text)

    async def detokenize(self, request: Request, ids: list[int]) -> str:
        return self._engine.tokenizer.decode(ids)

    async def embed(
        self, model: str | None, texts: str | list[str], **options: Any
    ) -> tuple[Embeddings, str]:
        raise errors.InvalidArgument("embeddings need a server with an exported model; see `upwell export`")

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

    def _gather(self, output: Delta | Failure) -> None:
        if not (waiting := self._open.get(output.request_id)):
            return
        deltas, finished = waiting
        if isinstance(output, Failure):
            finished.set_exception(errors.from_code(output.code, output.message))
            return
        deltas.append(output)
        if output.last:
            finished.set_result(None)


def _positions(scored: Any) -> Any:
    """The engine's logprobs, as the client has them."""
    return scored and [
        position
        and [Logprob(t.token_id, t.logprob, t.rank, t.decoded_token, t.token_bytes) for t in position]
        for position in scored
    ]


def _under_way() -> Future:
    """A future that its waiter cannot cancel, so the engine's thread may always set it."""
    future: Future = Future()
    future.set_running_or_notify_cancel()
    return future
