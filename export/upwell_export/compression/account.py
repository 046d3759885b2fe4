"""What compressing a model gained and lost, in a few lines."""

from pathlib import Path

from upwell_engine.model.files import fetch_checkpoint
from upwell_engine.settings import EngineSettings
from upwell_export.compression.evaluation import evaluate, evaluation_text, scored_tokens

CHUNKS, CHUNK_LENGTH = 8, 256
NOT_COMPARABLE = "not comparable"


def account(source: str, result: str | Path, text: Path | None = None) -> str:
    """Measures both on `text`, or on a little text sampled from `source`."""
    variants = [EngineSettings(model=str(model)) for model in (source, result)]
    chunks = evaluation_text(variants, text, CHUNKS, CHUNK_LENGTH)
    before, after = evaluate(variants, chunks)
    old, new = (size_on_disk(variant.model) for variant in variants)
    rows = {"size": f"{spell_bytes(old)} -> {spell_bytes(new)} ({new / old - 1:+.1%})"}
    rows |= dict.fromkeys(["perplexity", "KL divergence", "top-1 agreement"], NOT_COMPARABLE)
    if before.perplexity and after.perplexity:
        change = after.perplexity / before.perplexity - 1
        rows["perplexity"] = f"{before.perplexity:.2f} -> {after.perplexity:.2f} ({change:+.1%})"
    if after.divergence:
        rows["KL divergence"] = f"{after.divergence.kl:.4f} nats a token"
        rows["top-1 agreement"] = f"{after.divergence.top1:.1%}"
    origin = f"of {text}" if text else "sampled from it"
    lines = [f"Against {source}, on {scored_tokens(chunks):,} tokens {origin}:"]
    lines += [f"  {name:<17}{value}" for name, value in rows.items()]
    if after.not_comparable:
        lines.append(f"{result} is {NOT_COMPARABLE} because {after.not_comparable}.")
    return "\n".join([*lines, "`upwell compare` scores more text, and measures speed and memory."])


def size_on_disk(model: str) -> int:
    path = fetch_checkpoint(model)
    return sum(file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors")))


def spell_bytes(size: float) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if size >= pair[0])
    return f"{size / unit:.{2 if size < 10 * unit else 1}f} {name}"
