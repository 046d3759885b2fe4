"""Reads the engine's settings, which every LLM model takes from the `llm` model's folder."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

from upwell_engine.errors import LoadError
from upwell_engine.options import json_object
from upwell_engine.settings import EngineSettings

LOGGING_KEYS = ("disable_log_requests", "enable_log_requests", "disable_log_stats")
"""vLLM's, and in NVIDIA's sample model.json. They change no answer, so they are ignored."""


def read_settings(repository: Path) -> EngineSettings:
    path = repository / "llm" / "1" / "model.json"
    try:
        values = json_object("the file", path.read_bytes())
        settings = EngineSettings.from_dict({k: v for k, v in values.items() if k not in LOGGING_KEYS})
    except OSError as error:
        raise LoadError(f"cannot read the engine's settings from {path}: {error.strerror}") from None
    except ValueError as error:
        raise LoadError(f"{path}: {error}") from None
    if settings.device == "auto" and (gpu := _instance_gpu(repository / "llm" / "config.pbtxt")) is not None:
        return dataclasses.replace(settings, device=f"cuda:{gpu}")
    return settings


def count_instances(groups: list[dict[str, Any]]) -> int:
    """Triton makes `count` of them on each of a group's GPUs."""
    return sum(group["count"] * max(1, len(group["gpus"])) for group in groups)


def check_instances(model: str, groups: list[dict[str, Any]], settings: EngineSettings) -> None:
    """Every instance would feed the one engine, so groups that ask for more than it has are refused."""
    copies: Counter[int | None] = Counter()
    for group in groups:
        copies.update(dict.fromkeys(group["gpus"] or [None], group["count"]))
    gpus = sorted(gpu for gpu in copies if gpu is not None)
    if max(copies.values(), default=1) > 1 or (gpus and None in copies):
        raise LoadError(
            f"{model} has {copies.total()} instances, but a server has one engine, which batches every "
            "request. Keep one instance group with count: 1, and raise max_num_seqs or run more servers"
        )
    index = settings.device.removeprefix("cuda:")
    first, size = int(index) if index.isdecimal() else 0, settings.tensor_parallel_size
    if len(gpus) == 1 and settings.device != "cpu" and gpus != [first]:
        raise LoadError(
            f"{model}'s instance group has GPU {gpus[0]}, but a server has one engine, whose device "
            f"{settings.device} means GPU {first}. Set device to cuda:{gpus[0]} in llm/1/model.json, or make "
            "the group KIND_CPU"
        )
    if len(gpus) > 1 and (settings.device == "cpu" or gpus != list(range(first, first + size))):
        raise LoadError(
            f"{model}'s instance group has the GPUs {gpus}, but a server has one engine, with device "
            f"{settings.device} and tensor_parallel_size {size}. To split the model over consecutive GPUs, "
            f"set tensor_parallel_size to {len(gpus)} in llm/1/model.json. For copies of it, name one GPU "
            "in `gpus` and run a server for each"
        )


def _instance_gpu(path: Path) -> int | None:
    """Read from the file, because the model that starts the engine may not be `llm`."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    if "gpus" not in text:
        return None
    # Slow to import, and seldom needed.
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

    try:
        config = text_format.Parse(text, ModelConfig(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise LoadError(f"{path}: {error}") from None
    kinds = ModelInstanceGroup.KIND_GPU, ModelInstanceGroup.KIND_AUTO
    groups = [group for group in config.instance_group if group.kind in kinds]
    return min((gpu for group in groups for gpu in group.gpus), default=None)
