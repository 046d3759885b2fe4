"""Reads the engine's settings, which every LLM model takes from the `llm` model's folder."""

import dataclasses
from pathlib import Path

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
    groups = [group for group in config.instance_group if group.kind == ModelInstanceGroup.KIND_GPU]
    return next((gpu for group in groups for gpu in group.gpus), None)
