"""Served MiniLM embeddings and reranking against sentence-transformers. Run: python -m benchmarks.embeddings

sentence-transformers runs in this process, on every core, with all the texts at once and its best batch size.
The server has 32 clients, which share its cores. Each sends one text to embed, or four documents to rerank.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.serving import serve
from upwell_client import Client
from upwell_export import export

MODELS = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
PRECISIONS = {"float32": None, "int8": "dynamic"}
PROSE = Path(__file__).parents[1] / "export/upwell_export/compression/manual-1.txt"
QUERY = "How does the server restart after a crash?"
CLIENTS = 32
DOCUMENTS = 4
BAR = 1.5
BATCH_SIZES = (8, 16, 32, 64)


def make_texts(tokenizer: Any, count: int, shortest: int, longest: int) -> list[str]:
    """Stretches of prose, whose lengths in tokens are spread evenly over the range, in random order."""
    rng, prose = random.Random(0), PROSE.read_text("utf-8")
    spans = tokenizer(prose, return_offsets_mapping=True, verbose=False).offset_mapping[1:-1]
    lengths = np.linspace(shortest, longest, count).round().astype(int).tolist()
    rng.shuffle(lengths)
    starts = [rng.randrange(len(spans) - longest) for _ in lengths]
    return [prose[spans[at][0] : spans[at + size - 3][1]] for at, size in zip(starts, lengths, strict=True)]


def encode_request(model: str, **columns: list[str]) -> bytes:
    inputs = [
        {"name": name, "shape": [len(texts), 1], "datatype": "BYTES", "data": texts}
        for name, texts in columns.items()
    ]
    body = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def send(port: int, requests: list[bytes]) -> None:
    waiting = iter(requests)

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

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    asyncio.run(all_clients())


def timed(work: Callable[[], object], count: int, server: Any = None) -> tuple[float, float]:
    """Texts a second, and milliseconds of CPU for each, with the server's."""
    processes = server.processes() if server else []

    def cpu() -> float:
        return time.process_time() + sum(sum(process.cpu_times()[:2]) for process in processes)

    used, start = cpu(), time.perf_counter()
    work()
    return count / (time.perf_counter() - start), (cpu() - used) / count * 1000


def cosine(task: str, client: Client, name: str, texts: list[str], expected: np.ndarray) -> float:
    """With the library's answers: the lowest of any vector, or that of the scores about their mean."""
    if task == "embed":
        found = client.embed(f"{name}_text", texts).vectors
        return float((found * expected).sum(axis=1).min())
    ranked = sorted(client.rerank(f"{name}_pair", QUERY, texts), key=lambda each: each.index)
    return float(np.corrcoef([each.score for each in ranked], expected)[0, 1])


def measure(task: str, server: Any, arguments: argparse.Namespace) -> float:
    library = (SentenceTransformer if task == "embed" else CrossEncoder)(MODELS[task], device="cpu")
    texts = make_texts(library.tokenizer, arguments.texts, *arguments.tokens)
    if task == "embed":
        run = partial(library.encode, texts)
    else:
        run = partial(library.predict, [(QUERY, text) for text in texts])

    def requests(name: str) -> list[bytes]:
        if task == "embed":
            return [encode_request(f"{name}_text", text=[text]) for text in texts]
        parts = [texts[start : start + DOCUMENTS] for start in range(0, len(texts), DOCUMENTS)]
        return [encode_request(f"{name}_pair", query=[QUERY] * len(part), document=part) for part in parts]

    expected = run()
    rates = {size: timed(partial(run, batch_size=size), len(texts))[0] for size in BATCH_SIZES}
    best = max(rates, key=rates.__getitem__)
    print(f"{task} in process, texts/s by batch size:", {size: round(rate) for size, rate in rates.items()})
    with Client(server.grpc_url) as client:  # This warms the server up too.
        cosines = {each: cosine(task, client, f"{task}_{each}", texts, expected) for each in PRECISIONS}

    ratios: dict[str, list[float]] = {each: [] for each in PRECISIONS}
    # Taking turns keeps a change in the machine's speed out of the ratio.
    for _ in range(arguments.rounds):
        theirs, cpu = timed(partial(run, batch_size=best), len(texts))
        line = f"  in process {theirs:.0f}/s ({cpu:.1f} ms of CPU each)"
        for each in PRECISIONS:
            ours, cpu = timed(partial(send, server.http_port, requests(f"{task}_{each}")), len(texts), server)
            ratios[each].append(ours / theirs)
            line += f", {each} {ours:.0f}/s ({cpu:.1f} ms)"
        print(line)
    for each in PRECISIONS:
        print(f"{task}, served in {each}: {statistics.median(ratios[each]):.2f}x, cosine {cosines[each]:.6f}")
    return statistics.median(ratios["float32"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repository", type=Path, help="keep the exports here, and use them again")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--tokens", type=int, nargs=2, default=(8, 128), metavar=("SHORTEST", "LONGEST"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="PyTorch's")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as scratch:
        repository = arguments.repository or Path(scratch)
        for task, model in MODELS.items():
            for precision, quantize in PRECISIONS.items():
                if not (repository / (name := f"{task}_{precision}")).exists():
                    export(model, name=name, repository=repository, provider="cpu", quantize=quantize)
        with serve("--no-llm", "--model-repository", repository) as server:
            ratios = [measure(task, server, arguments) for task in MODELS]
    print(f"In float32, embedding {ratios[0]:.2f}x and reranking {ratios[1]:.2f}x. The bar is {BAR}x.")
    sys.exit(min(ratios) < BAR)


if __name__ == "__main__":
    main()
