"""Calibration text: pieces of the user's file, or what the model itself writes."""

import gc
import random
import warnings
from pathlib import Path

import torch
from torch import Tensor

from upwell_engine import SamplingParams
from upwell_engine.checkpoints.source import Source
from upwell_engine.engine import Engine
from upwell_engine.errors import EngineError
from upwell_engine.loading import load_engine
from upwell_engine.request import Failure, Request
from upwell_engine.runtime import host
from upwell_engine.settings import EngineSettings
from upwell_engine.text.tokenizer import Tokenizer
from upwell_export.calibration import read_texts
from upwell_export.compression.layers import LayeredModel
from upwell_export.compression.progress import progress
from upwell_export.compression.walk import matmul_dtype
from upwell_export.errors import ExportError

SAMPLES = 64
LENGTH = 512
SAMPLES_AT_ONCE = 32
MOST_CHARACTERS_PER_TOKEN = 16


def calibration_tokens(
    model: LayeredModel, path: Path | None, samples: int = SAMPLES, length: int = LENGTH, seed: int = 0
) -> Tensor:
    """[samples, length] token ids. A short file gives fewer samples, and a short context shorter ones."""
    length = min(length, model.architecture.context)
    if path:
        return torch.tensor(_from_file(model, path, samples, length))
    return torch.tensor(_from_model(str(model.folder), samples, length, seed))


def tokens_to_walk(
    model: LayeredModel, method: str, path: Path | None, samples: int, streams: int = 1
) -> Tensor:
    """Calibration tokens whose activations fit in memory, `streams` times over."""
    shape = model.architecture
    # Nothing else is counted, so no run that would have fitted is refused.
    a_token = streams * (4 * shape.hidden_size + matmul_dtype().itemsize * shape.mlp_size)

    def require_memory(count: int, length: int) -> None:
        if (needed := count * length * a_token) > (limit := host.memory_limit()):
            raise ExportError(
                f"{method} on {count} samples needs over {needed / 1e9:.1f} GB of memory, and there are "
                f"{limit / 1e9:.1f} GB. Lower --samples."
            )

    # Sampling is long, so it is checked first. A file may give fewer samples than were asked for.
    if not path:
        require_memory(samples, min(LENGTH, shape.context))
    tokens = calibration_tokens(model, path, samples)
    require_memory(*tokens.shape)
    return tokens


def _opening(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before every text: BOS, or nothing."""
    marked, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return marked[: marked.index(bare[0])] if bare else []


def _from_file(model: LayeredModel, path: Path, samples: int, length: int) -> list[list[int]]:
    try:
        texts = read_texts(path)
        # Plain text is taken as it stands, with its indentation and blank lines.
        text = "\n\n".join(texts) if path.suffix.lower() == ".jsonl" else path.read_text("utf-8-sig")
    except (OSError, ValueError, RecursionError) as error:
        raise ExportError(f"Cannot calibrate with {path}: {error}.") from error
    span = length * MOST_CHARACTERS_PER_TOKEN
    if len(text) > samples * span:
        text = "".join(text[at : at + span] for at in _spread(len(text), samples))
    opening, ids = _opening(model.tokenizer), model.tokenizer.encode(text, add_special_tokens=False)
    size = length - len(opening)
    if len(ids) < size:
        raise ExportError(
            f"Cannot calibrate with {path}: it has {len(ids)} tokens, and one sample needs {size}."
        )
    if max(ids) >= model.architecture.vocab_size:
        raise ExportError(
            f"Cannot calibrate with {path}: the model has no embedding for its token {max(ids)}."
        )
    return [opening + ids[at : at + size] for at in _spread(len(ids), min(samples, len(ids) // size))]


def _spread(total: int, count: int) -> list[int]:
    """A file may be sorted by topic or length, so its start would not stand for it."""
    return [index * total // count for index in range(count)]


def _from_model(name: str, samples: int, length: int, seed: int) -> list[list[int]]:
    """Each sample grows from one random token, which spreads them over topics."""
    try:
        source = Source.open(name)
        tokenizer, opening = source.tokenizer, _opening(source.tokenizer)
        known = {each for each in tokenizer.vocabulary().values() if each < source.model.vocab_size}
        firsts = random.Random(seed).choices(sorted(known - set(tokenizer.special_tokens)), k=samples)
        settings = EngineSettings(
            generation_config="none",
            model=name,
            quantization="int8",
            max_model_len=length,
            max_num_seqs=SAMPLES_AT_ONCE,
        )
        rows = [[*opening, first] for first in firsts]
        _grow(load_engine(settings), rows, length, first_seed=seed * samples)
    except EngineError as error:
        raise ExportError(f"Cannot sample text from {name}: {error}") from error
    gc.collect()  # The engine's weights would otherwise stay beside the work that follows.
    return rows


def _grow(engine: Engine, rows: list[list[int]], length: int, first_seed: int) -> None:
    """The bar counts tokens, because a batch's samples all end together, after a long wait."""
    for warning in engine.info.warnings:
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    with progress(None, "Sampling text", total=sum(length - len(row) for row in rows), unit="token") as bar:
        for start in range(0, len(rows), SAMPLES_AT_ONCE):
            for index, row in enumerate(rows[start : start + SAMPLES_AT_ONCE], start):
                params = SamplingParams(
                    max_tokens=length - len(row), ignore_eos=True, seed=first_seed + index
                )
                engine.submit(Request(str(index), list(row), params))
            while engine.wait(0):
                for output in engine.step():
                    if isinstance(output, Failure):
                        raise EngineError(output.message)
                    rows[int(output.request_id)] += output.token_ids
                    bar.update(len(output.token_ids))
