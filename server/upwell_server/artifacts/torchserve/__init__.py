"""Serves an export from a TorchServe worker, with the steps that serve it in Triton."""
