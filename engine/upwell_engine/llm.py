"""The engine in your own process, for offline work."""

import signal
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from upwell_engine import errors
from upwell_engine.chat.messages import Chat
from upwell_engine.engine import Outputs
from upwell_engine.loading import load_engine
from upwell_engine.request import Failure, Prompt, Request, Result, SamplingParams, new_id
from upwell_engine.settings import DEFAULT_MODEL, EngineSettings

IMAGES_AHEAD = 4


class LLM:
    def __init__(self, model: str = DEFAULT_MODEL, **settings: Any) -> None:
        """`settings` are `upwell serve`'s engine flags, such as `quantization="int8"`."""
        self._engine = load_engine(EngineSettings.from_dict({"model": str(model), **settings}))
        self._one_call_at_a_time = threading.Lock()
        self._broken_by = ""
        for warning in self._engine.info.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)

    def generate(
        self,
        prompts: str | Mapping[str, Any] | Sequence[Prompt | Mapping[str, Any]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[Result]:
        """One result per prompt, in order. A prompt is text, token ids or, with images, as in vLLM:
        `{"prompt": text, "multi_modal_data": {"image": images}}`.

        All prompts are checked first, so a bad one raises before any work is done. If one fails later, the
        others finish. Its error is then raised, and has each prompt's result or error in `results`.
        """
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        params = sampling_params or SamplingParams()
        each = [params] * len(listed) if isinstance(params, SamplingParams) else list(params)
        if len(each) != len(listed):
            raise errors.InvalidArgument(f"there are {len(listed)} prompts but {len(each)} sampling_params")
        checked = [self._checked(index, *pair) for index, pair in enumerate(zip(listed, each, strict=True))]
        results = {request.id: result for request, result in checked}
        with self._one_call_at_a_time, tqdm(total=len(listed), unit="prompt", disable=not use_tqdm) as bar:
            failures = self._run([request for request, _ in checked], results, bar)
        if failures:
            raise _first_error(results, failures)
        return list(results.values())

    def load_adapter(self, name: str, path: str) -> None:
        """Adds a LoRA adapter for `SamplingParams.lora_name`, or replaces the one of that name."""
        with self._one_call_at_a_time:
            self._engine.load_adapter(name, path)

    def unload_adapter(self, name: str) -> None:
        with self._one_call_at_a_time:
            self._engine.unload_adapter(name)

    def _checked(self, index: int, given: Any, params: SamplingParams) -> tuple[Request, Result]:
        try:
            self._engine.adapters.require(params.lora_name)
            prompt, images = _with_images(given) if isinstance(given, Mapping) else (given, [])
            request = Request(new_id(), prompt, params, images=images)
            job = self._engine.processor.prepare(request)
        except errors.InvalidArgument as error:
            raise errors.InvalidArgument(f"prompt {index}: {error}") from None
        result = Result.of(request)
        result.num_prompt_tokens = len(job.prompt)
        encoded = (
            prompt.with_messages(prompt.messages, job.prompt) if isinstance(prompt, Chat) else job.prompt
        )
        return Request(job.id, encoded, job.params, images=request.images), result

    def _run(self, requests: list[Request], results: dict[str, Result], bar: Any) -> dict[str, Failure]:
        engine, unsent, running, tokens = self._engine, deque(requests), set[str](), 0
        failures: dict[str, Failure] = {}
        try:
            while True:
                # A few images ahead keep the tower busy, and never fill its queue.
                while (
                    unsent
                    and len(running) < engine.capacity
                    and not (engine.images and engine.images.backlog >= IMAGES_AHEAD)
                ):
                    running.add(unsent[0].id)
                    engine.submit(unsent.popleft())
                if not running:
                    return failures
                engine.wait(1)
                for output in self._step():
                    if isinstance(output, Failure):
                        failures[output.request_id] = output
                    else:
                        results[output.request_id].add(output)
                        tokens += len(output.token_ids)
                    if isinstance(output, Failure) or output.last:
                        running.remove(output.request_id)
                        bar.set_postfix_str(f"{tokens} tokens", refresh=False)
                        bar.update()
        finally:
            for request_id in running:
                engine.cancel(request_id)
            while not self._broken_by and engine.wait(0):
                self._step()

    def _step(self) -> Outputs:
        """A step that stops halfway leaves pages in the prefix cache that were never written."""
        if self._broken_by:
            raise errors.EngineError(f"an earlier call failed with {self._broken_by}; make a new LLM")
        with _interrupt_put_off():
            try:
                return self._engine.step()
            except BaseException as error:
                self._broken_by = repr(error)
                raise


def _with_images(given: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    media = given.get("multi_modal_data") or {}
    if unknown := sorted(
        {*given} - {"prompt", "prompt_token_ids", "multi_modal_data"} | {*media} - {"image"}
    ):
        raise errors.InvalidArgument(
            f"{unknown[0]} is not supported; give a prompt and multi_modal_data.image"
        )
    images = media.get("image", [])
    return given.get("prompt", given.get("prompt_token_ids")), [*images] if isinstance(
        images, list | tuple
    ) else [images]


@contextmanager
def _interrupt_put_off() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends. A second one does at once."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    put_off: list[tuple[int, Any]] = []

    def note(number: int, frame: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        put_off.append((number, frame))

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if put_off:
        handler(*put_off[0])


def _first_error(results: dict[str, Result], failures: dict[str, Failure]) -> errors.EngineError:
    failed = {
        id: errors.from_code(failures[id].code, f"prompt {index}: {failures[id].message}")
        for index, id in enumerate(results)
        if id in failures
    }
    first = next(iter(failed.values()))
    first.results = list((results | failed).values())
    return first
