"""Finds a Triton model's LLM: that of its own model.json, or else that of the `llm` model."""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from upwell_engine.errors import LoadError
from upwell_engine.options import json_object
from upwell_engine.settings import EngineSettings

LOGGING_KEYS = ("disable_log_requests", "enable_log_requests", "disable_log_stats")
"""vLLM's, and in NVIDIA's sample model.json. They change no answer, so they are ignored."""
SETTINGS_NAME, ADAPTERS_NAME = "model.json", "multi_lora.json"
FIRST_LLM = "llm/1"
GUEST_KEY = "engine_of"
"""The only key of a model.json whose model uses another folder's engine, and lets it be unloaded."""
SHARES_VARIABLE = "UPWELL_MEMORY_SHARES"
"""From `upwell serve`, which sees every repository: each `memory_share`, by the real path of its folder."""


class Llm(NamedTuple):
    settings: EngineSettings
    adapters_file: Path | None
    is_guest: bool

    @property
    def name(self) -> str:
        return self.settings.served_model_name or self.settings.model


def find_llm(version_folder: Path) -> Llm:
    first = version_folder.parents[1] / FIRST_LLM
    home = version_folder if _has_own_llm(version_folder) else first
    if (host := (values := _read(home)).get(GUEST_KEY)) is not None:
        if len(values) > 1 or not isinstance(host, str):
            raise LoadError(f"{home / SETTINGS_NAME}: {GUEST_KEY} must be a model's name, and the only key")
        home = first.parents[1] / host / "1"
    settings = _settings_in(home)
    if _is_copy_of(first, settings):
        home = first
    elif home != first and not settings.served_model_name:
        settings = dataclasses.replace(settings, served_model_name=home.parent.name)
    if share := json.loads(os.environ.get(SHARES_VARIABLE, "{}")).get(os.path.realpath(home)):
        settings = dataclasses.replace(settings, memory_share=share)
    return Llm(settings, home / ADAPTERS_NAME if settings.enable_lora else None, host is not None)


def llms_without_share(repositories: Iterable[Path]) -> dict[str, EngineSettings]:
    """By their keys in `SHARES_VARIABLE`. What cannot be read is left for Triton to load, or to refuse."""
    found = {}
    for file in sorted(file for each in repositories for file in each.glob(f"[!.]*/1/{SETTINGS_NAME}")):
        folder, first = file.parent, file.parents[2] / FIRST_LLM
        with suppress(LoadError, OSError):
            is_ours = b"upwell_server" in (folder / "model.py").read_bytes()
            if is_ours and _read(folder).keys().isdisjoint(("memory_share", "gpu_memory_utilization")):
                settings = _settings_in(folder)
                if folder == first or (_has_own_llm(folder) and not _is_copy_of(first, settings)):
                    found[os.path.realpath(folder)] = settings
    return found


def read_settings(repository: Path) -> EngineSettings:
    return find_llm(repository / FIRST_LLM).settings


def _has_own_llm(folder: Path) -> bool:
    """The model.json of `chat`, and of its copies, is for conversations."""
    if folder.parent.name in ("llm", "chat") or not (folder / SETTINGS_NAME).exists():
        return False
    return any(key != "redis" and not key.startswith("session_") for key in _read(folder))


def _is_copy_of(first: Path, settings: EngineSettings) -> bool:
    """Then it is only a second name for that LLM, and loads nothing twice."""
    with suppress(LoadError):
        return settings == _settings_in(first) and not settings.enable_lora
    return False


def _read(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS_NAME
    try:
        return json_object("the file", path.read_bytes())
    except OSError as error:
        raise LoadError(f"cannot read the engine's settings from {path}: {error.strerror}") from None
    except ValueError as error:
        raise LoadError(f"{path}: {error}") from None


def _settings_in(folder: Path) -> EngineSettings:
    try:
        settings = EngineSettings.from_dict({k: v for k, v in _read(folder).items() if k not in LOGGING_KEYS})
    except ValueError as error:
        raise LoadError(f"{folder / SETTINGS_NAME}: {error}") from None
    if settings.device == "auto" and (gpu := _instance_gpu(folder.parent / "config.pbtxt")) is not None:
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
            f"{model} has {copies.total()} instances, but an LLM has one engine, which batches every "
            "request. Keep one instance group with count: 1, and raise max_num_seqs or run more servers"
        )
    index = settings.device.removeprefix("cuda:")
    first, size = int(index) if index.isdecimal() else 0, settings.tensor_parallel_size
    if len(gpus) == 1 and settings.device != "cpu" and gpus != [first]:
        raise LoadError(
            f"{model}'s instance group has GPU {gpus[0]}, but an LLM has one engine, whose device "
            f"{settings.device} means GPU {first}. Set device to cuda:{gpus[0]} in its model.json, or make "
            "the group KIND_CPU"
        )
    if len(gpus) > 1 and (settings.device == "cpu" or gpus != list(range(first, first + size))):
        raise LoadError(
            f"{model}'s instance group has the GPUs {gpus}, but an LLM has one engine, with device "
            f"{settings.device} and tensor_parallel_size {size}. To split the model over consecutive GPUs, "
            f"set tensor_parallel_size to {len(gpus)} in its model.json. For copies of it, name one GPU "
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
