"""What an image costs: new and repeated, to a stream beside it, and to a server that gets only text.

python benchmarks/images.py [MODEL]
"""

import io
import itertools
import resource
import sys
import threading
import time

import numpy as np
import PIL.Image

from upwell_engine.chat.messages import Chat, image_part
from upwell_engine.engine import Engine
from upwell_engine.images import read_image
from upwell_engine.loading import load_engine
from upwell_engine.request import Failure, Request, SamplingParams, new_id
from upwell_engine.settings import EngineSettings

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def question(seed: int, text: str) -> Request:
    colours = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    PIL.Image.fromarray(colours).resize((1024, 768)).save(file := io.BytesIO(), "JPEG")
    content = [image_part(read_image("image", file.getvalue()).url), {"type": "text", "text": text}]
    return Request(new_id(), Chat([{"role": "user", "content": content}]), SamplingParams(max_tokens=1))


def answer(engine: Engine, request: Request) -> tuple[float, list[float]]:
    """The seconds that it takes, and those between the tokens of others meanwhile."""
    started = time.perf_counter()
    threading.Thread(target=engine.submit, args=[request]).start()
    others: list[float] = []
    while True:
        for output in engine.step() if engine.wait(1) else ():
            if isinstance(output, Failure):
                sys.exit(output.message)
            if output.request_id != request.id:
                others.append(time.perf_counter())
            elif output.last:
                return time.perf_counter() - started, [b - a for a, b in itertools.pairwise(others)]


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main() -> None:
    engine = load_engine(EngineSettings(model=(sys.argv[1:] or [MODEL])[0], speculative="none"))
    stream = SamplingParams(max_tokens=None, ignore_eos=True, seed=0)
    seconds, _ = answer(engine, Request("text", "Hello", SamplingParams(max_tokens=100, ignore_eos=True)))
    print(f"text only: {10 * seconds:.0f} ms a token, {peak_mib()} MiB at the peak")
    tokens = len(engine.processor.tokenized(question(0, "What is this?")).token_ids)
    for name, seed, text in [
        (f"the first image ({tokens} tokens), which loads the tower", 0, "What is this?"),
        ("a new image", 1, "What is this?"),
        ("the same image, with another question", 1, "Which colours are there?"),
    ]:
        seconds, _ = answer(engine, question(seed, text))
        print(f"{name}: first token after {seconds:.2f} s, {peak_mib()} MiB at the peak")
    engine.submit(Request("stream", "Hello", stream))
    seconds, gaps = answer(engine, question(2, "What is this?"))
    print(f"a new image beside a stream: first token after {seconds:.2f} s")
    print(f"that stream: {1000 * np.median(gaps):.0f} ms a token, and {1000 * max(gaps):.0f} ms at most")


if __name__ == "__main__":
    main()
