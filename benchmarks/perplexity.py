"""Perplexity of a model under given engine settings, scored as llama.cpp's perplexity tool scores it.

    python benchmarks/perplexity.py MODEL TEXT [SETTING=VALUE ...]

The text is cut into chunks, and the first half of each is only context for the second.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from upwell_engine import LLM, SamplingParams


def cut_into_chunks(model: str, text: str, count: int, length: int) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(text, split_special_tokens=True, verbose=False).input_ids
    if len(ids) < count * length:
        raise SystemExit(f"the text has {len(ids)} tokens, too few for {count} chunks of {length}")
    # Where a tokenizer starts a text with BOS, it replaces the first token of every chunk.
    start = ids[:1] if ids[0] == tokenizer.bos_token_id else []
    return [start + ids[at + len(start) : at + length] for at in range(0, count * length, length)]


def perplexity(llm: LLM, chunks: list[list[int]]) -> float:
    results = llm.generate(chunks, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    logprobs = [
        scores[0].logprob
        for chunk, result in zip(chunks, results, strict=True)
        for scores in (result.prompt_logprobs or [])[len(chunk) // 2 + 1 :]
        if scores
    ]
    return math.exp(-statistics.fmean(logprobs))


def setting(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hugging Face name or a checkpoint folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file, such as WikiText-2's test split")
    parser.add_argument(
        "settings", type=setting, nargs="*", help="engine settings, such as quantization=int8"
    )
    parser.add_argument("--chunks", type=int, default=20)
    parser.add_argument("--length", type=int, default=512, help="tokens in a chunk")
    arguments = parser.parse_args()
    if arguments.chunks < 1 or arguments.length < 3:
        parser.error("--chunks must be at least 1, and --length at least 3")
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text}: {error}")
    chunks = cut_into_chunks(arguments.model, text, arguments.chunks, arguments.length)
    print(f"{perplexity(LLM(arguments.model, **dict(arguments.settings)), chunks):.3f}")


if __name__ == "__main__":
    main()
