from upwell_server.triton.text_steps import Postprocessing


class TritonPythonModel(Postprocessing):
    """Token ids to text."""
