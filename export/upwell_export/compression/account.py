"""What compressing a model gained and lost, in a few lines."""

import filecmp
from collections.abc import Iterable
from pathlib import Path

from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.settings import EngineSettings
from upwell_export.compression.evaluation import PROSE, PROSE_NAME, evaluate, evaluation_text, scored_tokens
from upwell_export.errors import ExportError

CHUNKS, CHUNK_LENGTH = 8, 256
NOT_COMPARABLE = "not comparable"


def require_scorable(source: str, text: Path | None, fitted_to: Path | None) -> None:
    """Refuses, before the long work, a text that cannot be read or that would flatter the result."""
    if text:
        evaluation_text([EngineSettings(model=source)], text, CHUNKS, CHUNK_LENGTH)
    if fitted_to and fitted_to.is_file() and filecmp.cmp(fitted_to, text or PROSE, shallow=False):
        raise ExportError(f"The result would be fitted to {fitted_to} and scored on it. Give another --text.")


def account(source: str, result: str | Path, text: Path | None = None, before: str | None = None) -> str:
    """Measures them on `text`, or on our own prose.

    `before` is what `result` was made from, if that is not `source`: a student, ahead of its training.
    """
    models = [str(model) for model in (source, before, result) if model]
    variants = [EngineSettings(model=model) for model in models]
    chunks = evaluation_text(variants, text, CHUNKS, CHUNK_LENGTH)
    qualities = evaluate(variants, chunks)
    sizes = [size_on_disk(model) for model in models]
    perplexities = [quality.perplexity for quality in qualities]
    divergences = [quality.divergence for quality in qualities[1:]]
    rows = {
        "size": _steps(map(spell_bytes, sizes)) + _change(sizes[0], sizes[-1]),
        "perplexity": _steps(f"{each:.2f}" if each else None for each in perplexities)
        + _change(perplexities[0], perplexities[-1]),
        "KL divergence": _steps(f"{each.kl:.4f}" if each else None for each in divergences)
        + (" nats a token" if divergences[-1] else ""),
        "top-1 agreement": _steps(f"{each.top1:.1%}" if each else None for each in divergences),
    }
    lines = [f"Against {source}, on {scored_tokens(chunks):,} tokens of {text or PROSE_NAME}:"]
    rows = {"models": _steps(models)} | rows if before else rows
    lines += [f"  {name:<17}{value}" for name, value in rows.items()]
    for model, quality in zip(models, qualities, strict=True):
        if quality.not_comparable:
            lines.append(f"{model} is {NOT_COMPARABLE} because {quality.not_comparable}.")
    return "\n".join([*lines, "`upwell compare` scores more text, and measures speed and memory."])


def _steps(values: Iterable[str | None]) -> str:
    return " -> ".join(value or NOT_COMPARABLE for value in values)


def _change(old: float | None, new: float | None) -> str:
    return f" ({new / old - 1:+.1%})" if old and new else ""


def size_on_disk(model: str) -> int:
    path = fetch_checkpoint(model)
    return sum(file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors")))


def spell_bytes(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:.{2 if size < 10 * unit else 1}f} {name}"
