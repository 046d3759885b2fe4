"""`make test-extras` runs these in an environment that also has TensorFlow and timm."""

import functools
import importlib.util
import os

import pytest

from tests.export.conftest import exported, repository  # noqa: F401
from tests.support import serving

if not importlib.util.find_spec("tf2onnx"):
    collect_ignore_glob = ["test_*.py"]
else:
    import triton  # noqa: F401  torch.export needs it, and it crashes if TensorFlow was loaded first.


@pytest.fixture(scope="session")
def serve():
    """Starts servers in the main environment, which shows that serving needs neither."""
    return functools.partial(serving.serve, command=(os.environ["UPWELL_PYTHON"], *serving.UPWELL[1:]))
