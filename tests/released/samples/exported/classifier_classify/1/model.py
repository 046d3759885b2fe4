from upwell_server.artifacts.backend import TritonPythonModel  # noqa: F401
