"""The sampling parameters that a checkpoint's makers recommend."""

from pathlib import Path
from typing import Any

from upwell_engine.checkpoints.checkpoint import Checkpoint
from upwell_engine.errors import InvalidArgument
from upwell_engine.models.config import read_json_object
from upwell_engine.request import NEUTRAL_SAMPLING, SamplingParams


def sampling_defaults(generation_config: str, checkpoint: Checkpoint) -> tuple[dict[str, Any], list[str]]:
    """`generation_config` is the setting. A value that no request could give is left out, with a warning."""
    if generation_config in ("none", "vllm"):
        return {}, []
    if generation_config == "auto":
        written = checkpoint.generation_config()
    else:
        path = Path(generation_config).expanduser()
        written = read_json_object(path / "generation_config.json" if path.is_dir() else path)
    defaults: dict[str, Any] = {}
    warnings = []
    for name in NEUTRAL_SAMPLING:
        try:
            defaults |= SamplingParams.from_dict({name: written.get(name)}).to_dict()
        except InvalidArgument as error:
            warnings.append(f"a sampling default of the checkpoint is not applied: {error}")
    return defaults, warnings
