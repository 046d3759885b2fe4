"""How well models predict a text, and how far each strays from the first, measured on the engine.

Perplexity is scored as llama.cpp scores it: the first half of each chunk is only context for the second.
One model is loaded at a time, and the first one's logits wait in a temporary file for the others.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.checkpoints.source import Source
from upwell_engine.runtime.scoring import Scorer
from upwell_engine.settings import EngineSettings
from upwell_export.compression.chunks import Chunks, read_chunks
from upwell_export.compression.progress import progress
from upwell_export.errors import ExportError

LOGITS_AT_ONCE = 2**20
SHORTEST_CHUNK = 3
# Paragraphs of the manual, frozen. Saved results cite them by this name, so other text needs another name.
PROSE_NAME = "upwell:manual-1"
PROSE = Path(__file__).with_name("manual-1.txt")


@dataclass(frozen=True)
class Divergence:
    """From the reference's logits. Each is a mean over the scored tokens."""

    kl: float
    """KL(reference || variant), in nats."""
    top1: float
    """The share of tokens at which both find the same one likeliest."""
    logit_mse: float
    logit_cosine: float


@dataclass(frozen=True)
class Quality:
    perplexity: float | None
    divergence: Divergence | None
    not_comparable: str | None = None
    """Why either is None."""


def evaluation_text(
    variants: Sequence[EngineSettings], text: Path | None, count: int = 20, length: int = 512
) -> Chunks:
    """Chunks of `text`, or of our own prose. They are shorter if a model's context is.

    A model's own samples would not do: they stay where it is surest, and can hide nearly all of a loss.
    """
    sources = [Source.open(variant.model) for variant in variants]
    length = min(length, *(source.model.context for source in sources))
    if count < 1 or length < SHORTEST_CHUNK:
        raise ExportError(f"scoring needs at least 1 chunk of {SHORTEST_CHUNK} tokens")
    chunks = read_chunks(text or PROSE, sources[0].tokenizer, count, length)
    if (token := max(map(max, chunks))) >= sources[0].model.vocab_size:
        raise ExportError(f"{variants[0].model} has no embedding for token {token} of {text or PROSE_NAME}")
    return chunks


def scored_tokens(chunks: Chunks) -> int:
    return sum(len(chunk) - len(chunk) // 2 - 1 for chunk in chunks)


def evaluate(variants: Sequence[EngineSettings], chunks: Chunks) -> list[Quality]:
    """The first variant is the reference, and `chunks` are in its tokens."""
    reference, *others = (Source.open(variant.model) for variant in variants)
    if others:
        _require_room(scored_tokens(chunks) * reference.model.vocab_size * torch.float32.itemsize)
    with tempfile.TemporaryFile() as kept:
        qualities = [_score_reference(variants[0], reference, chunks, kept if others else None)]
        for settings, source in zip(variants[1:], others, strict=True):
            kept.seek(0)
            qualities.append(_score_variant(settings, source, reference, chunks, kept))
    return qualities


def _require_room(size: int) -> None:
    folder = tempfile.gettempdir()
    if (free := shutil.disk_usage(folder).free) < size:
        raise ExportError(
            f"the first model's logits need {size / 1e9:.1f} GB in {folder}, which has {free / 1e9:.1f} GB "
            "free; score less text, or set TMPDIR to a larger disk"
        )


def _score_reference(
    settings: EngineSettings, source: Source, chunks: Chunks, kept: IO[bytes] | None
) -> Quality:
    loss = 0.0
    for logits, targets in _predictions(settings, source, chunks):
        loss += _loss(logits, targets)
        if kept:
            kept.write(logits.contiguous().numpy().data)
    return Quality(_perplexity(loss, chunks), Divergence(kl=0.0, top1=1.0, logit_mse=0.0, logit_cosine=1.0))


def _score_variant(
    settings: EngineSettings, source: Source, reference: Source, chunks: Chunks, kept: IO[bytes]
) -> Quality:
    if not _reads_alike(source, reference, chunks):
        return Quality(None, None, "its vocabulary differs from the first model's")
    width, reference_width = source.model.vocab_size, reference.model.vocab_size
    loss, sums = 0.0, torch.zeros(4, dtype=torch.float64)
    for logits, targets in _predictions(settings, source, chunks):
        loss += _loss(logits, targets)
        if width == reference_width:
            expected = torch.frombuffer(bytearray(kept.read(logits.nbytes)), dtype=torch.float32)
            sums += _differences(expected.view(logits.shape).double(), logits.double())
    if width != reference_width:
        why = f"it gives {width} logits a token, and the first model {reference_width}"
        return Quality(_perplexity(loss, chunks), None, why)
    return Quality(_perplexity(loss, chunks), Divergence(*(sums / scored_tokens(chunks)).tolist()))


def _reads_alike(source: Source, reference: Source, chunks: Chunks) -> bool:
    """Whether the chunks' ids mean the same to both. One may add tokens, as GGUF files do for padding."""
    ours, theirs = source.tokenizer.vocabulary().items(), reference.tokenizer.vocabulary().items()
    known = min(len(ours), source.model.vocab_size) if ours < theirs else source.model.vocab_size
    return (ours <= theirs or theirs <= ours) and max(map(max, chunks)) < known


def _predictions(settings: EngineSettings, source: Source, chunks: Chunks) -> Iterator[tuple[Tensor, Tensor]]:
    """A few rows of logits at a time, with the tokens that they should predict."""
    scorer = Scorer(settings, source, max(map(len, chunks)))
    rows_at_once = max(1, LOGITS_AT_ONCE // source.model.vocab_size)
    for chunk in progress(chunks, f"Scoring {settings.model}", unit="chunk"):
        position = len(chunk) // 2
        for step in scorer.logits(chunk[:-1], position):
            for logits in step.split(rows_at_once):
                yield logits, torch.tensor(chunk[position + 1 : position + 1 + len(logits)])
                position += len(logits)


def _loss(logits: Tensor, targets: Tensor) -> float:
    return F.cross_entropy(logits, targets, reduction="none").double().sum().item()


def _perplexity(loss: float, chunks: Chunks) -> float:
    # Unlike math.exp, this gives infinity for a ruined model.
    return torch.tensor(loss / scored_tokens(chunks), dtype=torch.float64).exp().item()


def _differences(expected: Tensor, logits: Tensor) -> Tensor:
    """The fields of `Divergence`, summed over the rows."""
    return torch.stack(
        [
            F.kl_div(logits.log_softmax(1), expected.log_softmax(1), reduction="sum", log_target=True),
            (logits.argmax(1) == expected.argmax(1)).sum(),
            (logits - expected).square().mean(1).sum(),
            F.cosine_similarity(logits, expected, dim=1).sum(),
        ]
    )
