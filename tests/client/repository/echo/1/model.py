"""Gives each input back, fails with the message in `text_input`, or first waits for `delay` seconds."""

import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if "text_input" in inputs:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(inputs["text_input"][0].decode()))
        time.sleep(inputs.pop("delay", [0])[0])
        wanted = [name for name in inputs if f"same_{name}" in request.requested_output_names()]
        return pb_utils.InferenceResponse([pb_utils.Tensor(f"same_{name}", inputs[name]) for name in wanted])
