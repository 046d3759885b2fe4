import pytest

CONFIG = """
backend: "python"
input [{ name: "text_input", data_type: TYPE_STRING, dims: [1] }]
output [{ name: "text_output", data_type: TYPE_STRING, dims: [1] }]
instance_group [{ kind: KIND_CPU }]
"""
MODEL = """
import subprocess
import sys
import time

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        {initialize}

    def execute(self, requests):
        prefix = pb_utils.Tensor("text_output", np.array([sys.prefix], dtype=object))
        return [pb_utils.InferenceResponse([prefix]) for _ in requests]
"""


@pytest.fixture
def write_model(tmp_path):
    """Writes a Python model that answers with its `sys.prefix`, and returns its repository."""

    def write(name="prefix", *, repository="models", initialize="pass", config=CONFIG):
        folder = tmp_path / repository / name
        (folder / "1").mkdir(parents=True)
        (folder / "config.pbtxt").write_text(config)
        (folder / "1/model.py").write_text(MODEL.format(initialize=initialize))
        return folder.parent

    return write
