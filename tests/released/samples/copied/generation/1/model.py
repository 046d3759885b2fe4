from upwell_server.triton.trtllm_contract import GenerationModel


class TritonPythonModel(GenerationModel):
    """Token ids to token ids, decoupled."""
