from upwell_server.triton.text_steps import Preprocessing


class TritonPythonModel(Preprocessing):
    """Text to token ids."""
