import functools

import onnxruntime
import pytest
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from upwell_export import export


@pytest.fixture(scope="session", autouse=True)
def one_operator_registry():
    """PyTorch builds it anew for each export, which is most of the time that a small one takes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib))
        )
        yield


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "repository"


@pytest.fixture
def exported(repository):
    """Exports a model, and returns the report with a function that runs the artifact without Upwell."""

    def run_export(model, name="model", **options):
        report = export(model, name=name, repository=repository, **options)
        if report.artifact.suffix == ".onnx":
            session = onnxruntime.InferenceSession(report.artifact, providers=["CPUExecutionProvider"])
            return report, lambda **inputs: [
                torch.from_numpy(output)
                for output in session.run(None, {name: value.numpy() for name, value in inputs.items()})
            ]
        module = torch.jit.load(report.artifact)

        def run(**inputs):
            with torch.no_grad():
                result = module(*inputs.values())
            return [result] if isinstance(result, torch.Tensor) else list(result)

        return report, run

    return run_export
