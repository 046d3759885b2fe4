"""The Python-backend model of every export. Stored repositories import this class: never move it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from upwell_engine.errors import EngineError, InvalidArgument
from upwell_server.artifacts.batching import Answer, Batcher
from upwell_server.artifacts.inputs import Arrays
from upwell_server.artifacts.steps import load_step
from upwell_server.triton.declared import check_declared
from upwell_server.triton.tensors import error_response, response

__all__ = ["TritonPythonModel"]


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        self._config = json.loads(args["model_config"])
        self._batch_axes = int(self._config["max_batch_size"] > 0)
        gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        self._step = load_step(folder, gpu)
        if isinstance(self._step, Batcher):
            pb_utils.Logger.log_info(f"{args['model_name']} runs on {self._step.device}")

    def execute(self, requests: list[Any]) -> list[Any]:
        # Sending each answer as soon as it is ready doubles the time spent outside the model.
        inputs = [self._read(request) for request in requests]
        wanted = {name for request in requests for name in request.requested_output_names()}
        made = iter(self._step.answer([each for each in inputs if isinstance(each, dict)], wanted))
        answers = [next(made) if isinstance(each, dict) else each for each in inputs]
        return list(map(self._response, requests, answers))

    def _read(self, request: Any) -> Arrays | InvalidArgument:
        arrays = {each.name(): each.as_numpy() for each in request.inputs()}
        try:
            check_declared(self._config, arrays)
        except InvalidArgument as error:
            return error
        return arrays

    def _response(self, request: Any, answer: Answer) -> Any:
        if isinstance(answer, EngineError):
            return error_response(answer)
        names = request.requested_output_names()
        return response({name: self._declared(answer[name]) for name in names}, names)

    def _declared(self, array: np.ndarray) -> np.ndarray:
        is_scalar = array.ndim == self._batch_axes
        return np.ascontiguousarray(array[..., None] if is_scalar else array)
