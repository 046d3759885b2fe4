from upwell_server.triton.vllm_contract import VllmModel


class TritonPythonModel(VllmModel):
    """NVIDIA's vLLM contract, with one response a request."""
