"""Serves the models that `upwell export` writes. Their `model.py` imports `backend.TritonPythonModel`."""
