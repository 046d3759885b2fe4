"""What speculation gains, and what it and structured output cost, on the offline `LLM`.

Each comparison alternates its two sides, and reports the median of the pairs' ratios.

    python benchmarks/decoding.py speculation --speculative ngram
    python benchmarks/decoding.py grammar
    python benchmarks/decoding.py beams
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from upwell_engine import LLM, SamplingParams
from upwell_engine.request import Request
from upwell_engine.settings import DEFAULT_MODEL
from upwell_server.bench.workloads import SAMPLING, WORKLOADS, Workload, select

CODE = '''def restock(shelves, deliveries, limit):
    """Put each delivery on its shelf, and return what did not fit."""
    leftover = {}
    for product, amount in deliveries.items():
        if product not in shelves:
            shelves[product] = 0
        room = limit - shelves[product]
        if amount > room:
            leftover[product] = amount - room
            amount = room
        shelves[product] += amount
    print("restocked", len(deliveries), "products with", len(leftover), "left over")
    return leftover
'''
COPYING_TASK = f"Rename the function to `refill` and print the whole code again.\n\n```python\n{CODE}```"
STORY_TASK = "Write a long story about a lighthouse keeper."
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "member": {"type": "boolean"}},
    "required": ["name", "age", "member"],
    "additionalProperties": False,
}
# Too long to finish, so that both sides generate the same number of tokens.
PEOPLE = {"type": "array", "items": PERSON, "minItems": 20}

Side = Callable[[int], float]


def compare(label: str, without: Side, with_it: Side, runs: int) -> None:
    pairs = [(without(seed), with_it(seed)) for seed in range(runs)]
    ratios = [second / first for first, second in pairs]
    first, second = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(
        f"{label:8} {first:7.1f} -> {second:7.1f} tokens/s  {statistics.median(ratios):.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def tokens_per_second(llm: LLM, waves: list[list[list[int]]], params: SamplingParams) -> float:
    started = time.perf_counter()
    results = [result for wave in waves for result in llm.generate(wave, params, use_tqdm=False)]
    return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - started)


def run_workload(llm: LLM, workload: Workload, seed: int, **params: Any) -> float:
    prompts = [ask.prompt for ask in workload.job(seed).asks]
    waves = [prompts[start : start + workload.clients] for start in range(0, len(prompts), workload.clients)]
    return tokens_per_second(llm, waves, SamplingParams(max_tokens=workload.new_tokens, **SAMPLING | params))


def run_task(llm: LLM, task: str, temperature: float, seed: int) -> float:
    # The number comes first, so that no run finds its prompt cached.
    messages = [{"role": "system", "content": f"Task {seed}."}, {"role": "user", "content": task}]
    prompt = llm._engine.tokenizer.encode_chat(messages)
    return tokens_per_second(
        llm, [[prompt]], SamplingParams(temperature=temperature, seed=seed, max_tokens=128)
    )


def speculation(load: Callable[..., LLM], arguments: argparse.Namespace) -> None:
    sides = load(), load(speculative=arguments.speculative)
    compare("copying", *(partial(run_task, llm, COPYING_TASK, 0) for llm in sides), arguments.runs)
    # After the workloads' random prompts a model often repeats itself. A story is the harder case.
    compare("story", *(partial(run_task, llm, STORY_TASK, 0.9) for llm in sides), arguments.runs)
    for workload in select(arguments.workload):
        compare(workload.name, *(partial(run_workload, llm, workload) for llm in sides), arguments.runs)
    stats = sides[1]._engine.stats()
    print(f"{stats.accepted_draft_tokens} of {stats.drafted_tokens} drafted tokens were accepted")


def grammar(load: Callable[..., LLM], arguments: argparse.Namespace) -> None:
    free = partial(run_workload, load(), WORKLOADS["eight"])
    bound = partial(
        run_workload, load(), WORKLOADS["eight"], ignore_eos=False, structured_outputs={"json": PEOPLE}
    )
    bound(-1)  # The first grammar also indexes the vocabulary, once.
    compare("eight", free, bound, arguments.runs)


def beams(load: Callable[..., LLM], arguments: argparse.Namespace) -> None:
    engine, width, prompt_tokens, new_tokens = load()._engine, 4, 512, 64
    prompt = (engine.tokenizer.encode(CODE) * 8)[:prompt_tokens]
    engine.submit(
        Request("0", prompt, SamplingParams(num_beams=width, max_tokens=new_tokens, ignore_eos=True))
    )
    most = 0
    while engine.wait(0):
        engine.step()
        most = max(most, engine.stats().kv_blocks_used)
    unshared = width * (prompt_tokens + new_tokens) // engine.scheduler.page_size
    print(f"{width} beams held at most {most} pages, {most / unshared:.0%} of the unshared {unshared}")


def main() -> None:
    benchmarks = {each.__name__: each for each in (speculation, grammar, beams)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--speculative", default="ngram")
    parser.add_argument("--workload", action="append")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](
        partial(LLM, arguments.model, quantization=arguments.quantization, speculative="none"), arguments
    )


if __name__ == "__main__":
    main()
