"""Served MiniLM against ONNX Runtime in one process. Run: python -m benchmarks.embeddings

The baseline gets every advantage: texts that are already tokenized and sorted by length, and its best
batch size and threading. The server gets one text a request from 32 clients, which share its cores.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers

from tests.support.serving import serve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS = 32
BAR = 0.85
BATCH_SIZES = (2, 4, 16, 32)


def make_texts(tokenizer: tokenizers.Tokenizer, count: int, shortest: int, longest: int) -> list[str]:
    """Texts of one-token words, whose lengths are spread evenly over the range, in random order."""
    rng = random.Random(0)
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    lengths = np.linspace(shortest, longest, count).round().astype(int).tolist()
    rng.shuffle(lengths)
    return [" ".join(rng.choices(words, k=length - 2)) for length in lengths]


def pad(rows: list[list[int]]) -> dict[str, np.ndarray]:
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = row
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": ids * 0}


def in_process(artifact: Path, rows: list[list[int]], batch_size: int, workers: int) -> float:
    """Texts a second, with the cores divided among `workers` threads that each run their own batches."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0)) // workers
    options.enable_mem_pattern = False  # As in the server: it does not suit changing shapes.
    run = partial(
        onnxruntime.InferenceSession(artifact, options, ["CPUExecutionProvider"]).run, ["embedding"]
    )
    rows = sorted(rows, key=len, reverse=True)
    batches = [pad(rows[start : start + batch_size]) for start in range(0, len(rows), batch_size)]
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(run, batches[:workers]))
        start = time.perf_counter()
        list(pool.map(run, batches))
        return len(rows) / (time.perf_counter() - start)


def served(port: int, texts: list[str], passes: int) -> float:
    """Texts a second, from an idle server until the last answer."""
    waiting = iter([encode_request(text) for text in texts] * passes)

    # Bare sockets, because a client library's time would come out of the server's cores.
    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request in waiting:
            writer.write(request)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await reader.readexactly(int(head.split(b"\ncontent-length:")[1].split()[0]))
            if not head.startswith(b"http/1.1 200"):
                raise RuntimeError(body.decode())
        writer.close()

    async def all_clients() -> float:
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return len(texts) * passes / (time.perf_counter() - start)

    return asyncio.run(all_clients())


def encode_request(text: str) -> bytes:
    inputs = [{"name": "text", "shape": [1, 1], "datatype": "BYTES", "data": [text]}]
    body = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    head = f"POST /v2/models/minilm_text/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def measure(repository: Path, arguments: argparse.Namespace) -> float:
    if not (repository / "minilm").exists():
        from upwell_export import export

        export(MODEL, name="minilm", repository=repository, optimize=True, provider="cpu")
    tokenizer = tokenizers.Tokenizer.from_file(str(repository / "minilm_tokenize/1/tokenizer.json"))
    texts = make_texts(tokenizer, arguments.texts, *arguments.tokens)
    rows = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    baseline = partial(in_process, repository / "minilm/1/model.onnx", rows)
    print(f"{len(texts)} texts of {min(map(len, rows))} to {max(map(len, rows))} tokens")

    rates = {}
    for setting in itertools.product(BATCH_SIZES, {1, len(os.sched_getaffinity(0))}):
        rates[setting] = baseline(*setting)
        print(f"in process, batch {setting[0]}, {setting[1]} workers: {rates[setting]:.0f} texts/s")
    best = max(rates, key=rates.__getitem__)

    ratios = []
    with serve("--no-llm", "--model-repository", repository) as server:
        served(server.http_port, texts[: 2 * CLIENTS], passes=1)
        # Taking turns keeps a change in the machine's speed out of the ratio.
        for _ in range(arguments.rounds):
            ours, theirs = served(server.http_port, texts, passes=2), baseline(*best)
            ratios.append(ours / theirs)
            print(f"served {ours:.0f} texts/s, best in process {theirs:.0f} texts/s: {ratios[-1]:.0%}")
    return statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repository", type=Path, help="keep the export here, and use it again")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--tokens", type=int, nargs=2, default=(8, 128), metavar=("SHORTEST", "LONGEST"))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ratio = measure(arguments.repository or Path(scratch), arguments)
    print(f"Served at {CLIENTS} clients: {ratio:.0%} of the best in process. The bar is {BAR:.0%}.")
    sys.exit(ratio < BAR)


if __name__ == "__main__":
    main()
