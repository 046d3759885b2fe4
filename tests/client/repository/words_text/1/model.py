"""Counts words behind the tensors of an exported text model, so that every answer is easy to predict."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()[:, 0]
        words = np.array([[len(text.split())] for text in texts], np.int32)
        outputs = {
            "label": np.where(words > 2, b"long", b"short").astype(object),
            "probabilities": np.hstack([1 - words / 4, words / 4]).astype(np.float32),
            "embedding": np.hstack([words, [[len(text)] for text in texts]]).astype(np.float32),
            "num_tokens": words,
        }
        wanted = request.requested_output_names()
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, outputs[name]) for name in wanted])
