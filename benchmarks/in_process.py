"""Runs benchmark jobs on a library in this process, for peers.py: one JSON job a line in, its timings out.

It may run under a peer's own interpreter, so it imports only the standard library and that peer.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Ask = tuple[list[int], int]
Timing = tuple[float | None, float, int, int]
Runner = Callable[[list[Ask], int], list[Timing]]


def in_waves(run_batch: Callable[[list[list[int]], int], list[Timing]]) -> Runner:
    """A job's requests are all of one size, so whole batches in turn keep every client busy."""

    def run(asks: list[Ask], clients: int) -> list[Timing]:
        waves = [asks[start : start + clients] for start in range(0, len(asks), clients)]
        return [timing for wave in waves for timing in run_batch([prompt for prompt, _ in wave], wave[0][1])]

    return run


def upwell_offline(model: str, options: dict[str, Any], sampling: dict[str, Any]) -> Runner:
    from upwell_engine import LLM, SamplingParams

    llm = LLM(model, **options)

    def run_batch(prompts: list[list[int]], new_tokens: int) -> list[Timing]:
        sent = time.perf_counter()
        results = llm.generate(prompts, SamplingParams(max_tokens=new_tokens, **sampling), use_tqdm=False)
        seconds = time.perf_counter() - sent
        return [(None, seconds, each.num_prompt_tokens, len(each.outputs[0].token_ids)) for each in results]

    return in_waves(run_batch)


def transformers_generate(model: str, options: dict[str, Any], sampling: dict[str, Any]) -> Runner:
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(
        model, **{"dtype": "float32"} | options
    ).eval()
    network.generation_config.eos_token_id = None
    filters = {name: sampling[name] for name in ("temperature", "top_k", "top_p")}

    def run_batch(prompts: list[list[int]], new_tokens: int) -> list[Timing]:
        sent, steps = time.perf_counter(), []

        def note_step(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            steps.append(time.perf_counter() - sent)
            return scores

        ids = torch.tensor(prompts)
        rows = network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            max_new_tokens=new_tokens,
            logits_processor=[note_step],
            **filters,
        )
        return [(steps[0], time.perf_counter() - sent, ids.shape[1], len(row) - ids.shape[1]) for row in rows]

    return in_waves(run_batch)


def openvino_batching(model: str, options: dict[str, Any], sampling: dict[str, Any]) -> Runner:
    """Options in capitals are OpenVINO's device properties, and the others its scheduler's settings."""
    import numpy as np
    import openvino
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    properties = {name: value for name, value in options.items() if name.isupper()}
    for name in options.keys() - properties.keys():
        setattr(scheduler, name, options[name])
    pipeline = openvino_genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def run(asks: list[Ask], clients: int) -> list[Timing]:
        waiting = list(enumerate(asks))
        running: dict[int, tuple[Any, float, list[float]]] = {}
        timings: dict[int, Timing] = {}
        while waiting or running:
            while waiting and len(running) < clients:
                index, (prompt, new_tokens) = waiting.pop(0)
                config = openvino_genai.GenerationConfig(
                    do_sample=True, max_new_tokens=new_tokens, **sampling
                )
                ids = openvino.Tensor(np.array([prompt], dtype=np.int64))
                running[index] = (pipeline.add_request(index, ids, config), time.perf_counter(), [])
            pipeline.step()
            for index, (handle, sent, arrivals) in list(running.items()):
                while handle.can_read():
                    for output in handle.read().values():
                        arrivals += [time.perf_counter() - sent] * len(output.generated_ids)
                if handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                    first = arrivals[0] if arrivals else None
                    timings[index] = (first, time.perf_counter() - sent, len(asks[index][0]), len(arrivals))
                    del running[index]
        return [timings[index] for index in sorted(timings)]

    return run


RUNNERS = {"offline": upwell_offline, "transformers": transformers_generate, "openvino": openvino_batching}


def main() -> None:
    # Libraries print as they please, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    setup = json.loads(sys.argv[1])
    run = RUNNERS[setup["kind"]](setup["model"], setup["options"], setup["sampling"])
    for line in sys.stdin:
        clients, asks, primer = json.loads(line)
        started = time.perf_counter()
        if primer:
            run([primer], 1)
        timings = run(asks, clients)
        print(json.dumps([timings, time.perf_counter() - started]), file=answers, flush=True)


if __name__ == "__main__":
    main()
