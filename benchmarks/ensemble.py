"""What the ensemble's steps cost: the `eight` workload through `ensemble` and through `llm`.

    python benchmarks/ensemble.py [--rounds N]

Both get text and stream text, to the same client. They take turns, so that a change in the machine's speed
falls on both.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tritonclient.grpc.aio import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

from upwell_server.bench.measurement import Timing, measure
from upwell_server.bench.workloads import SAMPLING, WARM_UP, WORKLOADS, Ask, Workload

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.serving import serve

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = ["llm", "ensemble"]
BAR = 0.9


def one_token_words() -> list[str]:
    """Words that start with a space, so that joining N of them gives exactly N tokens."""
    tokenizer = tokenizers.Tokenizer.from_pretrained(CHECKPOINT)
    pieces = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    words = [piece for piece in pieces if piece.isascii() and piece[:1] == " " and piece[1:].isalpha()]
    encodings = tokenizer.encode_batch(words, add_special_tokens=False)
    return [word for word, encoding in zip(words, encodings, strict=True) if len(encoding) == 1]


def make_inputs(model: str, prompt: str, new_tokens: int) -> list[InferInput]:
    values = {
        "text_input": np.array([prompt], object),
        "sampling_parameters": np.array([json.dumps(SAMPLING | {"max_tokens": new_tokens})], object),
        "stream": np.array([True]),
        "return_num_input_tokens": np.array([True]),
        "return_num_output_tokens": np.array([True]),
    }
    if model == "ensemble":
        values["max_tokens"] = np.array([new_tokens], np.int32)
        values = {name: value[None] for name, value in values.items()}
    return [
        InferInput(name, value.shape, np_to_triton_dtype(value.dtype)).set_data_from_numpy(value)
        for name, value in values.items()
    ]


async def send(client: InferenceServerClient, model: str, words: list[str], ask: Ask) -> Timing:
    async def one_request() -> AsyncIterator[dict[str, Any]]:
        prompt = "".join(words[index] for index in ask.prompt)
        yield {"model_name": model, "inputs": make_inputs(model, prompt, ask.new_tokens)}

    sent = time.perf_counter()
    first, prompt_tokens, new_tokens = None, 0, 0
    async for result, error in client.stream_infer(one_request()):
        if error:
            raise error
        first = first or time.perf_counter() - sent
        prompt_tokens = result.as_numpy("num_input_tokens").item()
        new_tokens += result.as_numpy("num_output_tokens").item()
    return Timing(first, time.perf_counter() - sent, prompt_tokens, new_tokens)


async def compare(address: str, rounds: int) -> list[float]:
    """The ensemble's share of `llm`'s tokens a second, in each round."""
    words = one_token_words()
    async with InferenceServerClient(address) as client:

        async def both(workload: Workload, round: int) -> dict[str, float]:
            rates = {}
            for side, model in sorted(enumerate(MODELS), reverse=round % 2 == 1):
                # A seed of its own keeps each run out of the prefix cache.
                job = workload.job(2 * round + side, len(words))
                rates[model] = (await measure(job, partial(send, client, model, words))).tokens_per_second
            return rates

        await both(WARM_UP, 0)
        shares = []
        for round in range(rounds):
            rates = await both(WORKLOADS["eight"], round)
            shares.append(rates["ensemble"] / rates["llm"])
            print(f"tokens/s: llm {rates['llm']:.0f}, ensemble {rates['ensemble']:.0f}: {shares[-1]:.1%}")
        return shares


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    with serve(CHECKPOINT, "--quantization", "int8", "--speculative", "none", models=MODELS) as server:
        share = statistics.median(asyncio.run(compare(server.grpc_address, arguments.rounds)))
    print(f"On eight, ensemble reaches {share:.1%} of llm, by the median round. The bar is {BAR:.0%}.")
    sys.exit(share < BAR)


if __name__ == "__main__":
    main()
