"""What the host costs with the model taken out. A GPU sits idle if this is slower than its own step.

    python benchmarks/host_cost.py [step] [triton]

`step` times the engine's loop, with a step in flight and Llama 3's size of vocabulary. Only the kernels are
left out, and for the fixed mask llguidance too. `triton` serves the smallest possible model on the CPU, so
its figure includes that model, the server and the client. Its chat streams have their replies parsed for tool
calls.
"""

import asyncio
import gc
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.checkpoints import EOS, byte_tokenizer, write_tiny_checkpoint
from tests.support.serving import serve
from upwell_client import AsyncClient
from upwell_engine import SamplingParams
from upwell_engine.engine import Engine
from upwell_engine.generation.job import RequestProcessor
from upwell_engine.kernels.interface import Draws
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.request import Request
from upwell_engine.runtime.runner import Runner
from upwell_engine.sampling.grammar import Grammar, _compute_masks
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.text.tokenizer import Tokenizer

STREAMS, PROMPT, REPLY, PAGE = 256, 128, 512, 16
SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "ignore_eos": True, "max_tokens": REPLY}
LETTERS = range(67, 93)
SMALLEST_MODEL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
TOOLS = {"tools": [{"type": "function", "function": {"name": "look_up"}}], "tool_choice": "auto"}
VOCABULARY, LONG_PROMPT = 128_256, 100_000
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
GRAMMAR = {"structured_outputs": {"regex": "[a-z]*"}, "ignore_eos": False}
FIXED_MASK = GRAMMAR | {"structured_outputs": {"regex": ".*"}}
# What the first streams add to SAMPLING, how many do, and the length of their prompts if it is special.
CASES = {
    "plain": ({}, 0, None),
    "penalties on all": (PENALTIES, STREAMS, None),
    "logprobs=1 on all": ({"logprobs": 1}, STREAMS, None),
    "logprobs=5 on all": ({"logprobs": 5}, STREAMS, None),
    "a grammar on one": (GRAMMAR, 1, None),
    "a grammar on all": (GRAMMAR, STREAMS, None),
    "a fixed mask on all": (FIXED_MASK, STREAMS, None),
    "one of 100,000 tokens": ({}, 1, LONG_PROMPT),
}


class NoKernels(ReferenceKernels):
    tokens = torch.tensor(random.choices(LETTERS, k=STREAMS), dtype=torch.int32)
    rivals = torch.tensor([random.sample(LETTERS, 20) for _ in range(STREAMS)])
    values = torch.rand(STREAMS, 20)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return self.tokens[: len(logits)]

    def penalize(self, *arguments: object) -> None:
        pass

    mask = penalize

    def rank(self, logprobs: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        rows = len(tokens)
        return tokens, self.values[:rows, :1], self.tokens[:rows], self.rivals[:rows], self.values[:rows]


class AnyToken:
    """Stands in for llguidance's compiler and matchers. Our own `Grammar` still follows each stream."""

    try_consume_tokens, is_error = len, bool

    def compile(self, *ignored: object) -> Grammar:
        return Grammar(self, VOCABULARY // 8, frozenset([EOS]))

    def deep_copy(self) -> "AnyToken":
        return AnyToken()


def compute_masks(rows: dict[Any, int], allowed: np.ndarray) -> None:
    if isinstance(next(iter(rows)), AnyToken):
        allowed.fill(255)
    else:
        _compute_masks(rows, allowed)


def prompts() -> list[list[int]]:
    """Of several lengths, so that sequences need new pages at different steps."""
    return [random.choices(LETTERS, k=PROMPT - index % PAGE) for index in range(STREAMS)]


def busy_engine(extra: dict[str, object], streams: int, length: int | None) -> Engine:
    """Past its prompts, with every stream decoding."""
    tokenizer, context = Tokenizer(byte_tokenizer().backend_tokenizer), LONG_PROMPT + REPLY
    logits, pages = torch.empty(STREAMS, VOCABULARY), (STREAMS * (PROMPT + REPLY) + context) // PAGE
    runner = Runner(
        NoKernels(), lambda batch: logits[: len(batch.logit_rows)], [torch.empty(1, pages, 1)], PAGE
    )
    processor = RequestProcessor(tokenizer, VOCABULARY, frozenset([EOS]), context, "max_model_len")
    if extra is FIXED_MASK:
        processor._grammars = AnyToken()
    engine = Engine(
        None, processor, Scheduler(pages, PAGE, STREAMS, 8192), runner, max_queue_size=0, plan_ahead=True
    )
    for index, prompt in enumerate(prompts()):
        special = index < streams
        params = SamplingParams(**SAMPLING | (extra if special else {}))
        tokens = random.choices(LETTERS, k=length) if special and length else prompt
        engine.submit(Request(str(index), tokens, params))
    while len(engine.step()) < STREAMS:
        pass
    return engine


@mock.patch("upwell_engine.runtime.runner.widen", lambda pages, firsts, width: pages)
@mock.patch("upwell_engine.sampling.sampler.logprobs_of", lambda logits, rows: logits)
@mock.patch("upwell_engine.sampling.scores.rank", NoKernels().rank)
@mock.patch("upwell_engine.sampling.grammar._compute_masks", compute_masks)
def step_milliseconds() -> dict[str, list[tuple[float, float]]]:
    """Each step's wall time and CPU time. The cases take turns, so that the machine's moods touch all."""
    gc.freeze()  # Both as the engine process does once it has loaded.
    gc.set_threshold(20_000)
    engines = {name: busy_engine(*case) for name, case in CASES.items()}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in CASES}
    for _ in range(REPLY // PAGE - 2):
        for name, engine in engines.items():
            for _ in range(PAGE):
                wall, cpu = time.perf_counter(), time.thread_time()
                if len(engine.step()) != STREAMS:
                    raise RuntimeError(f"{name}: a stream ended early")
                times[name].append((1000 * (time.perf_counter() - wall), 1000 * (time.thread_time() - cpu)))
    return times


async def streamed_tokens_per_second(url: str, chat: bool = False) -> float:
    async with AsyncClient(url) as client:

        async def stream(prompt: list[int]) -> int:
            if chat:
                chunks = client.stream_chat(bytes(prompt).hex()[:PROMPT], **TOOLS, **SAMPLING)
            else:
                chunks = client.stream(prompt, **SAMPLING)
            return sum([len(chunk.token_ids) async for chunk in chunks])

        await stream([3])
        began = time.perf_counter()
        counts = await asyncio.gather(*map(stream, prompts()))
        if set(counts) != {REPLY}:
            raise RuntimeError(f"each stream should have had {REPLY} tokens, not {sorted(set(counts))}")
        return sum(counts) / (time.perf_counter() - began)


def report_step() -> None:
    means = {name: np.mean(times, axis=0) for name, times in step_milliseconds().items()}
    print(f"host only: a decode step of {STREAMS} sequences, on average (bars: 1.5 ms, and 1.5x of plain)")
    for name, (wall, cpu) in means.items():
        ratio, cpu_ratio = means[name] / means["plain"]
        print(f"  {name:22} {wall:5.2f} ms {ratio:5.2f}x   CPU time {cpu:5.2f} ms {cpu_ratio:5.2f}x")


def report_triton() -> None:
    flags = [
        "--device=cpu",
        f"--max-num-seqs={STREAMS}",
        "--max-num-batched-tokens=8192",
        "--speculative=none",
    ]
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_checkpoint(folder, **SMALLEST_MODEL)
        with serve(model, *flags, models=["llm", "chat"], env={"OMP_NUM_THREADS": "1"}) as server:
            urls = {"gRPC": server.grpc_url, "HTTP": server.http_url}
            rates = {name: asyncio.run(streamed_tokens_per_second(url)) for name, url in urls.items()}
            rates["gRPC chat"] = asyncio.run(streamed_tokens_per_second(server.grpc_url, chat=True))
    for name, rate in rates.items():
        print(f"host only: Triton carries {rate:,.0f} tokens/s to {STREAMS} {name} streams (bar: 20,000)")


if __name__ == "__main__":
    reports = {"step": report_step, "triton": report_triton}
    if not set(sys.argv[1:]) <= set(reports):
        sys.exit(__doc__)
    for name in sys.argv[1:] or reports:
        reports[name]()
