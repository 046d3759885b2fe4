from upwell_server.named_llm import LlmModel


class TritonPythonModel(LlmModel):
    """NVIDIA's vLLM contract, decoupled. A renamed copy of this folder serves its own model.json's LLM."""
