"""Everything about the variants that can be measured without a server."""

import gc
import platform
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from upwell_engine.checkpoints.source import Source
from upwell_engine.runtime import host
from upwell_engine.runtime.devices import find_gpu
from upwell_engine.settings import EngineSettings
from upwell_export.compare.results import Comparison, Result
from upwell_export.compare.weights import examine_weights
from upwell_export.compression.account import size_on_disk
from upwell_export.compression.evaluation import PROSE_NAME, evaluate, evaluation_text, scored_tokens
from upwell_export.errors import ExportError


def open_variant(settings: EngineSettings) -> Source:
    """Refuses now what `upwell serve` would otherwise refuse after the scoring."""
    find_gpu(settings)
    source = Source.of(settings)
    if (settings.max_model_len or 0) > source.native.context:
        raise ExportError(f"--max-model-len is above the context of {settings.model}, {source.model.context}")
    if settings.draft_model:
        Source.open(settings.draft_model, trust_remote_code=settings.trust_remote_code)
    return source


def measure_offline(
    variants: Mapping[str, tuple[EngineSettings, Source]], text: Path | None, count: int, length: int
) -> Comparison:
    # By their paths, since a name alone would mean the newest revision.
    settings = [
        replace(each, model=str(source.checkpoint.path), revision=None) for each, source in variants.values()
    ]
    chunks = evaluation_text(settings, text, count, length)
    qualities = evaluate(settings, chunks)
    weights = examine_weights(list(variants.values()))
    # The servers that follow need the memory.
    gc.collect()
    torch.cuda.empty_cache()
    sizes = [size_on_disk(each.model) for each in settings]
    gpus = {torch.cuda.get_device_name(gpu.device) for gpu in map(find_gpu, settings) if gpu}
    cores = f"{host.cpu_quota()} {platform.machine()} cores"
    return Comparison(
        results=[Result(*row) for row in zip(variants, sizes, qualities, weights, strict=True)],
        text=str(text or PROSE_NAME),
        scored_tokens=scored_tokens(chunks),
        machine=", ".join([*sorted(gpus), cores, f"{host.memory_limit() / 1e9:.0f} GB of memory"]),
        on_gpu=bool(gpus),
    )
