"""ONNX Runtime and TorchScript behind one call. Each is imported only by the model that needs it."""

import os
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from upwell_engine.errors import LoadError
from upwell_engine.runtime.host import cpu_quota
from upwell_server.artifacts.inputs import Arrays
from upwell_server.artifacts.manifest import Network

# A session's thread count is fixed, so lanes need a second session, with its own copy of the weights.
MAX_DOUBLED_BYTES = 512 * 2**20


class Runtime(ABC):
    device = "cpu"
    lanes = 1  # How many runs may go on at once, each on one core.

    @property
    def max_padding(self) -> int:
        """The padding, in tokens, that costs about as much as starting another run."""
        return 16 if self.device == "cpu" else 2048

    @property
    def max_tokens(self) -> int:
        """Past this, a larger run is no faster, and only keeps its requests waiting."""
        return 256 if self.device == "cpu" else 32768

    @abstractmethod
    def run(self, inputs: Arrays, outputs: list[str], in_lane: bool = False) -> Arrays: ...


def load_runtime(network: Network, folder: Path, gpu: int | None) -> Runtime:
    """`gpu` is the device that Triton gave this model instance, if any."""
    if gpu is None and network.provider in ("cuda", "tensorrt"):
        raise LoadError(
            f"This model asks for {network.provider}, and Triton gave it no GPU. "
            f'To run it anyway, set "provider" to "auto" in {folder / "upwell.json"}.'
        )
    runtime = OnnxRuntime if network.format == "onnx" else TorchScriptRuntime
    return runtime(network, folder / network.file, None if network.provider == "cpu" else gpu)


class OnnxRuntime(Runtime):
    def __init__(self, network: Network, path: Path, gpu: int | None) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It would report its use to its makers.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Triton and the other steps share these cores, and spinning would take their time.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads = cores = cpu_quota()
        options.enable_mem_pattern = False  # It plans for one shape, and every batch has another.
        providers: list[Any] = []
        # Asking for CUDA where there is no GPU fills the log with errors.
        if gpu is not None and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            onnxruntime.preload_dlls()  # Finds the CUDA libraries that pip installed.
            if network.provider == "tensorrt":
                providers.append(("TensorrtExecutionProvider", {"device_id": gpu}))
            providers.append(("CUDAExecutionProvider", {"device_id": gpu}))
        start = partial(
            onnxruntime.InferenceSession,
            path,
            options,
            providers=[*providers, "CPUExecutionProvider"],
            # On the CPU, the fused operator takes four times as long as its parts.
            disabled_optimizers=[] if providers else ["SkipLayerNormFusion"],
        )
        self._session = start()
        self.device = self._session.get_providers()[0].removesuffix("ExecutionProvider").lower()
        if network.provider not in ("auto", self.device):
            raise LoadError(f"ONNX Runtime could not start {network.provider}. The log above says why.")
        weights = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
        if self.device == "cpu" and cores > 1 and weights <= MAX_DOUBLED_BYTES:
            options.intra_op_num_threads, self.lanes = 1, cores
            self._lane_session = start(providers=["CPUExecutionProvider"])

    def run(self, inputs: Arrays, outputs: list[str], in_lane: bool = False) -> Arrays:
        session = self._lane_session if in_lane else self._session
        return dict(zip(outputs, session.run(outputs, inputs), strict=True))


class TorchScriptRuntime(Runtime):
    def __init__(self, network: Network, path: Path, gpu: int | None) -> None:
        import torch

        if gpu is not None and torch.cuda.is_available():
            self.device = f"cuda:{gpu}"
        elif network.provider == "cuda":
            raise LoadError("This model asks for cuda, which this build of PyTorch cannot use.")
        self._network = network
        self._module = torch.jit.load(path, map_location=self.device).eval()
        if self.device != "cpu":
            move_traced_constants(self._module, self.device)

    def run(self, inputs: Arrays, outputs: list[str], in_lane: bool = False) -> Arrays:
        import torch

        arguments = [torch.from_numpy(np.array(inputs[each.name])) for each in self._network.inputs]
        # The optimising executor compiles again for each new shape, which stalls requests for seconds.
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            results = self._module(*(argument.to(self.device) for argument in arguments))
        if isinstance(results, dict):
            results = results.values()
        elif isinstance(results, torch.Tensor):
            results = [results]
        pairs = zip(self._network.outputs, results, strict=True)
        return {tensor.name: result.cpu().numpy() for tensor, result in pairs if tensor.name in outputs}


def move_traced_constants(module: Any, device: str) -> None:
    """A trace records `torch.arange(n, device=x.device)` as the CPU, where it was traced."""
    for part in module.modules():
        for graph in (part._c._get_method(name).graph for name in part._c._method_names()):
            # The lengths of a packed sequence must stay on the CPU.
            if graph.findNode("aten::_pack_padded_sequence"):
                continue
            for node in graph.findAllNodes("prim::Constant"):
                if node.output().type().kind() == "DeviceObjType":
                    node.s_("value", device)
