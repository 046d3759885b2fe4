"""The timed stages. Each figure comes with the bytes or operations that its work cannot do without."""

import gc
import importlib.util
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.gpu import workloads
from benchmarks.gpu.card import Card
from benchmarks.gpu.model import open_source, start_engine
from benchmarks.gpu.report import BATCH_1, NEIGHBOUR, PREFILL, STREAMS
from benchmarks.gpu.results import Results
from benchmarks.gpu.servers import Server, Transformers, Upwell
from benchmarks.gpu.sizes import Sizes
from upwell_engine.checkpoints.source import Source

PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
GRAMMAR = {"structured_outputs": {"regex": "[a-m]+"}, "ignore_eos": False}


class FixedMask:
    """Stands in for the grammar compiler and its grammars. It allows every odd token."""

    def __init__(self, vocabulary: int) -> None:
        self.mask_bytes = 4 * -(-vocabulary // 32)

    def compile(self, *ignored: object) -> "FixedMask":
        return self

    copy = compile

    def write_masks(self, rows: list[Any], allowed: np.ndarray) -> None:
        allowed[:] = 0b10101010

    def check(self, tokens: list[int], start: int, end: int) -> None:
        if tokens[end - 1] % 2 == 0:
            raise ValueError(f"the mask let token {tokens[end - 1]} through")


@dataclass
class Timer:
    server: Server
    sizes: Sizes
    results: Results
    weight_bytes: tuple[int, int]

    def batch_1(self) -> None:
        with self.results.row(BATCH_1) as row:
            prompts = [self.sizes.short]
            seconds = min(workloads.step_seconds(self.server, self.sizes, prompts) for _ in range(2))
            row |= self._decoding(prompts, seconds)

    def neighbour(self) -> None:
        """It takes a short one's place, so that both steps replay the same graph."""
        with self.results.row(NEIGHBOUR) as row:
            sizes = self.sizes
            loads = [[length] + [sizes.short] * sizes.neighbours for length in (sizes.short, sizes.long)]
            without, beside = (workloads.step_seconds(self.server, sizes, prompts) for prompts in loads)
            row |= self._decoding(loads[1], beside) | {"added ms": 1e3 * (beside - without)}

    def prefill(self) -> None:
        with self.results.row(PREFILL) as row:
            sizes, seconds = self.sizes, workloads.prefill_seconds(self.server, self.sizes)
            attention = 2 * sizes.prefill**2 * sizes.hidden * sizes.layers
            rate = (self._operations(sizes.prefill, 1) + attention) / seconds
            row |= {"tokens/s": sizes.prefill / seconds, "ms": 1e3 * seconds, "TFLOP/s": rate / 1e12}

    def streams(self, name: str = STREAMS, **options: Any) -> None:
        with self.results.row(name) as row:
            done = workloads.streams(self.server, self.sizes, **options)
            rate = (
                self._operations(done.prompt_tokens + done.output_tokens, done.output_tokens) / done.seconds
            )
            row |= {"tokens/s": done.output_tokens / done.seconds, "TFLOP/s": rate / 1e12}
            row["prompt tokens/s"] = done.prompt_tokens / done.seconds

    def _decoding(self, prompts: list[int], seconds: float) -> dict[str, float]:
        """A step reads the contexts' keys and values, and every weight but the embedding's."""
        sizes = self.sizes
        cache = 4 * sizes.layers * sizes.kv_heads * sizes.head_dim * sum(prompts)
        read = sum(self.weight_bytes) - 2 * sizes.vocabulary * sizes.hidden + cache
        return {"tokens/s": len(prompts) / seconds, "ms": 1e3 * seconds, "GB/s": read / seconds / 1e9}

    def _operations(self, tokens: int, logits: int) -> int:
        sizes = self.sizes
        layers = sizes.layers * sum(outputs * inputs for outputs, inputs in sizes.matrices)
        return 2 * (layers * tokens + sizes.vocabulary * sizes.hidden * logits)


def warm_engine(card: Card, source: Source, quantization: str | None = None) -> Upwell:
    """As it is once it has served for a while."""
    engine = start_engine(card, source, quantization)
    for token in range(card.sizes.vocabulary):
        source.tokenizer.token_bytes(token)
    gc.freeze()
    gc.set_threshold(20_000)
    return Upwell(engine)


def time_engine(card: Card, results: Results) -> None:
    quantization = None if results.stage == "plain" else results.stage
    if quantization == "fp8" and not card.gpu.multiplies_fp8:
        print("not timed: this GPU has no fp8 matmul")
        return
    source = open_source(card)
    server = warm_engine(card, source, quantization)
    timer = Timer(server, card.sizes, results, source.build().weight_bytes(quantization))
    timer.batch_1()
    timer.streams()
    timer.prefill()
    if quantization:
        return
    timer.neighbour()
    timer.streams(f"{STREAMS}, penalties", **PENALTIES)
    if importlib.util.find_spec("llguidance"):
        timer.streams(f"{STREAMS}, a grammar", **GRAMMAR)
    server.engine.processor._grammars = FixedMask(card.sizes.vocabulary)
    timer.streams(f"{STREAMS}, a fixed mask", **GRAMMAR)


def time_transformers(card: Card, results: Results) -> None:
    server = Transformers(card)
    Results(results.folder, "card").add("transformers", attention=server.attention)
    timer = Timer(server, card.sizes, results, open_source(card).build().weight_bytes(None))
    gc.freeze()
    gc.set_threshold(20_000)
    timer.batch_1()
    timer.prefill()
    timer.streams()
    timer.neighbour()
