"""Runs the Triton models of one export in this process, as Triton's ensemble scheduler would."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from upwell_engine.errors import EngineError
from upwell_server.artifacts.batching import Answer
from upwell_server.artifacts.inputs import Arrays
from upwell_server.artifacts.steps import load_step


class Repository:
    def __init__(self, folder: Path, network: str, gpu: int | None) -> None:
        self._configs = {
            path.parent.name: text_format.Parse(path.read_text("utf-8"), ModelConfig())
            for path in sorted(folder.glob("*/config.pbtxt"))
        }
        ensembles = [config for config in self._configs.values() if is_ensemble(config)]
        self.entries = [*ensembles, self._configs[network]]
        """The configs of the models that a request may be for."""
        self._steps = {
            name: load_step(folder / name / "1", gpu)
            for name, config in self._configs.items()
            if not is_ensemble(config)
        }

    def answer(self, model: str, requests: list[Arrays], wanted: set[str]) -> list[Answer]:
        config = self._configs[model]
        if not is_ensemble(config):
            return self._steps[model].answer(requests, wanted)
        answers: list[Answer] = [dict(request) for request in requests]
        # The exporter lists an ensemble's steps in the order in which they run.
        for step in config.ensemble_scheduling.step:
            alive = {index: each for index, each in enumerate(answers) if isinstance(each, dict)}
            inputs = [
                {own: tensors[name] for own, name in step.input_map.items() if name in tensors}
                for tensors in alive.values()
            ]
            for index, made in zip(
                alive, self.answer(step.model_name, inputs, set(step.output_map)), strict=True
            ):
                if isinstance(made, EngineError):
                    answers[index] = made
                else:
                    alive[index].update({name: made[own] for own, name in step.output_map.items()})
        return answers


def is_ensemble(config: Any) -> bool:
    return config.platform == "ensemble"
