"""The engine and transformers' continuous batching, behind one interface, so that they get the same load."""

import itertools
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol
from unittest import mock

import transformers

from benchmarks.gpu.card import Card
from benchmarks.gpu.model import load_transformers
from upwell_engine import SamplingParams
from upwell_engine.engine import Engine
from upwell_engine.request import Delta, Failure, Request

SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}


class Progress(NamedTuple):
    """A request has gained one token."""

    id: str
    finished: bool


class Server(Protocol):
    def submit(self, prompt: list[int], reply: int, **options: Any) -> str: ...
    def poll(self) -> list[Progress]: ...
    def cancel(self, ids: Iterable[str]) -> None: ...


class Scored(NamedTuple):
    """A prompt with one reply, and the logprobs that came with them, by (position, token)."""

    tokens: list[int]
    logprobs: dict[tuple[int, int], float]


class Upwell:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._ids = engine, map(str, itertools.count())

    def submit(self, prompt: list[int], reply: int, **options: Any) -> str:
        params = SamplingParams(max_tokens=reply, **SAMPLING | {"ignore_eos": True} | options)
        self.engine.submit(Request(request_id := next(self._ids), prompt, params))
        return request_id

    def poll(self) -> list[Progress]:
        return [Progress(delta.request_id, delta.last) for delta in self._step() for _ in delta.token_ids]

    def cancel(self, ids: Iterable[str]) -> None:
        for request_id in ids:
            self.engine.cancel(request_id)
        while self.engine.wait(0):
            self.engine.step()

    def score(self, prompts: list[list[int]], reply: int, n: int = 1, **options: Any) -> list[Scored]:
        """Each choice of each prompt, all run together."""
        options |= {"n": n, "logprobs": 20, "temperature": 1, "seed": 0}
        ids = {self.submit(prompt, reply, **options): prompt for prompt in prompts}
        choices = {(each, index): Scored(list(ids[each]), {}) for each in ids for index in range(n)}
        while self.engine.wait(0):
            for delta in self._step():
                tokens, logprobs = choices[delta.request_id, delta.index]
                positions = [*enumerate(delta.prompt_logprobs or ()), *enumerate(delta.logprobs, len(tokens))]
                logprobs |= {(at, each.token_id): each.logprob for at, top in positions for each in top or ()}
                tokens += delta.token_ids
        if any(len(scored.tokens) != len(ids[each]) + reply for (each, _), scored in choices.items()):
            raise RuntimeError(f"not every choice got its {reply} tokens")
        return list(choices.values())

    def _step(self) -> list[Delta]:
        outputs = self.engine.step()
        for output in outputs:
            if isinstance(output, Failure):
                raise RuntimeError(output.message)
        return outputs


class Transformers:
    def __init__(self, card: Card) -> None:
        sizes, network = card.sizes, load_transformers(card, card.dtype)
        self._manager = network.init_continuous_batching(
            transformers.GenerationConfig(do_sample=True, eos_token_id=-1, **SAMPLING),
            transformers.ContinuousBatchingConfig(
                num_blocks=sizes.transformers_blocks,
                max_batch_tokens=sizes.prefill,
                max_requests_per_batch=sizes.streams,
            ),
        )
        self.attention = network.config._attn_implementation
        # Without psutil it finds no memory on a CPU.
        name = "transformers.generation.continuous_batching.cache.get_device_and_memory_breakdown"
        with nullcontext() if card.is_real else mock.patch(name, lambda: (None, 2**30, 0, 0), create=True):
            self._manager.warmup()
        self._manager.start()

    def submit(self, prompt: list[int], reply: int) -> str:
        return self._manager.add_request(prompt, max_new_tokens=reply, streaming=True)

    def poll(self) -> list[Progress]:
        if not self._manager.is_running():
            raise RuntimeError("transformers' generation loop has ended; the log says why")
        progress = []
        while output := self._manager.get_result(timeout=0 if progress else 1):
            if output.error:
                raise RuntimeError(output.error)
            progress.append(Progress(output.request_id, output.is_finished()))
        return progress

    def cancel(self, ids: Iterable[str]) -> None:
        for request_id in ids:
            self._manager.cancel_request(request_id)
        # It cancels between steps. Once a later request is through, none of theirs is left to time.
        last = self.submit([1], 1)
        while (last, True) not in self.poll():
            pass
