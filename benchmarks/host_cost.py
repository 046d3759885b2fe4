"""What the host costs with the model taken out. A GPU sits idle if this is slower than its own step.

    python benchmarks/host_cost.py [step] [triton]

`step` times the engine's loop with no forward pass and no draw. `triton` serves the smallest possible model
on the CPU, so its figure includes that model, the server and the client.
"""

import asyncio
import gc
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.checkpoints import byte_tokenizer, write_tiny_checkpoint
from tests.support.serving import serve
from upwell_client import AsyncClient
from upwell_engine import SamplingParams
from upwell_engine.engine import Engine
from upwell_engine.generation.job import RequestProcessor
from upwell_engine.kernels.interface import Draws
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.request import Request
from upwell_engine.runtime.runner import Runner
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


class NoDraw(ReferenceKernels):
    tokens = torch.tensor(random.choices(LETTERS, k=STREAMS), dtype=torch.int32)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return self.tokens[: len(logits)]


def prompts() -> list[list[int]]:
    """Of several lengths, so that sequences need new pages at different steps."""
    return [random.choices(LETTERS, k=PROMPT - index % PAGE) for index in range(STREAMS)]


def step_milliseconds() -> list[float]:
    tokenizer, context = Tokenizer(byte_tokenizer().backend_tokenizer), PROMPT + REPLY
    logits, pages = torch.empty(STREAMS, 259), STREAMS * context // PAGE
    runner = Runner(NoDraw(), lambda batch: logits[: len(batch.logit_rows)], [torch.empty(1, pages, 1)], PAGE)
    processor = RequestProcessor(tokenizer, logits.shape[1], frozenset(), context, "max_model_len")
    engine = Engine(
        None, processor, Scheduler(pages, PAGE, STREAMS, 8192), runner, max_queue_size=0, plan_ahead=True
    )
    for index, prompt in enumerate(prompts()):
        engine.submit(Request(str(index), prompt, SamplingParams(**SAMPLING)))
    gc.freeze()  # As the engine process does once it has loaded.
    times = []
    while engine.wait(0):
        began = time.perf_counter()
        if len(engine.step()) == STREAMS:
            times.append(1000 * (time.perf_counter() - began))
    return times


async def streamed_tokens_per_second(url: str) -> float:
    async with AsyncClient(url) as client:

        async def stream(prompt: list[int]) -> int:
            return sum([len(chunk.token_ids) async for chunk in client.stream(prompt, **SAMPLING)])

        await stream([3])
        began = time.perf_counter()
        counts = await asyncio.gather(*map(stream, prompts()))
        if set(counts) != {REPLY}:
            raise RuntimeError(f"each stream should have had {REPLY} tokens, not {sorted(set(counts))}")
        return sum(counts) / (time.perf_counter() - began)


def report_step() -> None:
    times = [each for _ in range(3) for each in step_milliseconds()]
    print(
        f"host only: a decode step of {STREAMS} sequences takes {statistics.mean(times):.2f} ms on average, "
        f"{statistics.median(times):.2f} ms at the median (bar: 1.5 ms)"
    )


def report_triton() -> None:
    flags = ["--device=cpu", f"--max-num-seqs={STREAMS}", "--max-num-batched-tokens=8192"]
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_checkpoint(folder, **SMALLEST_MODEL)
        with serve(model, *flags, models=["llm"], env={"OMP_NUM_THREADS": "1"}) as server:
            urls = {"gRPC": server.grpc_url, "HTTP": server.http_url}
            rates = {name: asyncio.run(streamed_tokens_per_second(url)) for name, url in urls.items()}
    for name, rate in rates.items():
        print(f"host only: Triton carries {rate:,.0f} tokens/s to {STREAMS} {name} streams (bar: 20,000)")


if __name__ == "__main__":
    reports = {"step": report_step, "triton": report_triton}
    if not set(sys.argv[1:]) <= set(reports):
        sys.exit(__doc__)
    for name in sys.argv[1:] or reports:
        reports[name]()
