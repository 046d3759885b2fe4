"""A step of your own is an ordinary Python-backend model. It needs nothing from Upwell."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        passage, question = (
            pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("passage", "question")
        )
        prompt = passage + b"\nQuestion: " + question + b"\nAnswer:"
        outputs = {
            "prompt": prompt,
            "max_tokens": np.full(prompt.shape, 32, np.int32),
            "stop_words": np.full(prompt.shape, b".", object),
            "answer_only": np.full(prompt.shape, True),
        }
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
