"""Upwell's own model repository, and the config of a model that serves a whole LLM."""

from pathlib import Path
from typing import Any

QUESTION = "question"
"""The input by which such a model is known."""
SERVED_NAME = "served_name"
"""A parameter of an exported ensemble: its name on the gateway, which may hold what Triton's cannot."""


def packaged_repository() -> Path:
    """A wheel carries the repository inside this package; a checkout has it at the top."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "model_repository"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "model_repository"


def named_llm_config() -> Any:
    """A `ModelConfig` with the tensors of both `llm` and `chat`, and no name."""
    # Slow to import, and a server with one LLM needs neither.
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import TYPE_STRING, ModelConfig

    config, chat = (
        text_format.Parse((packaged_repository() / name / "config.pbtxt").read_bytes(), ModelConfig())
        for name in ("llm", "chat")
    )
    config.ClearField("name")
    for tensors, more in ((config.input, chat.input), (config.output, chat.output)):
        names = {each.name for each in tensors}
        tensors.extend(each for each in more if each.name not in names)
    config.input.add(name=QUESTION, data_type=TYPE_STRING, dims=[1], optional=True)
    return config
