"""Builds the Triton models of one export: the network, and for a text model the ensemble around it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig

from upwell_export.layout import Layout
from upwell_export.source import TRITON_TYPES, Source, Tensor

# upwell_server.artifacts reads what is written here, in this release and in every later one.
FORMAT_VERSION = 1
MODEL_PY = b"from upwell_server.artifacts.backend import TritonPythonModel  # noqa: F401\n"
FILLER = -1
ARTIFACT_FILES = {"onnx": "model.onnx", "torchscript": "model.pt"}
NATIVE_BACKENDS = {"onnx": "onnxruntime", "torchscript": "pytorch"}


@dataclass
class TritonModel:
    config: Any
    version_files: dict[str, bytes]
    shared_files: dict[str, bytes] = field(default_factory=dict)  # Beside the config, for all versions.
    max_dims: dict[tuple[str, int], int] = field(default_factory=dict)  # By input, and index in its dims.


@dataclass(frozen=True)
class Serving:
    name: str
    format: str
    native: bool
    provider: str
    max_batch_size: int
    shares_runs: bool  # Whether the artifact may compute several requests at once.


def build_models(source: Source, layout: Layout, serving: Serving) -> list[TritonModel]:
    """The network comes first."""
    network = _network(source, layout, serving)
    if source.tokenizer is None or source.task not in ("classify", "embed"):
        return [network]
    if not layout.batched or (serving.native and not layout.padded_axes):
        source.notes.append("There is no text ensemble, because texts could not share a request.")
        return [network]
    return [network, *_text_ensemble(source, layout, serving)]


def _network(source: Source, layout: Layout, serving: Serving) -> TritonModel:
    inputs = [_declare(tensor, layout.batched, serving.native) for tensor in source.inputs]
    outputs = [_declare(tensor, layout.batched, serving.native) for tensor in layout.outputs]
    shared: dict[str, bytes] = {}
    if source.labels:
        # Triton reads one label a line.
        shared["labels.txt"] = "".join(
            f"{' '.join(label.splitlines())}\n" for label in source.labels
        ).encode()
        outputs[0]["label_filename"] = "labels.txt"
    if not serving.native:
        for tensor, declared in zip(source.inputs, inputs, strict=True):
            declared["optional"] = tensor.default is not None
            declared["allow_ragged_batch"] = layout.batched and -1 in declared["dims"]
    config = ModelConfig(
        name=serving.name,
        backend=NATIVE_BACKENDS[serving.format] if serving.native else "python",
        max_batch_size=serving.max_batch_size if layout.batched else 0,
        input=inputs,
        output=outputs,
        dynamic_batching={} if layout.batched and (serving.shares_runs or not serving.native) else None,
        version_policy={"all": {}},
        model_warmup=[_warm_up(source, layout.batched, serving.native, shared)],
    )
    if serving.provider == "cpu":
        config.instance_group.add(kind="KIND_CPU")
    if serving.native:
        if serving.provider in ("cuda", "tensorrt"):
            config.instance_group.add(kind="KIND_GPU")
        if serving.provider == "tensorrt":
            config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="tensorrt")
        return TritonModel(config, {}, shared)
    files = _python_files(
        role="network",
        format=serving.format,
        file=ARTIFACT_FILES[serving.format],
        inputs=[asdict(tensor) for tensor in source.inputs],
        max_sizes=source.max_sizes,
        axis_sums=source.axis_sums,
        provider=serving.provider,
        **asdict(layout) | {"batched": layout.batched and serving.shares_runs},
    )
    max_dims = {
        (tensor.name, index - layout.batched): source.max_sizes[axis]
        for tensor in source.inputs
        for index, axis in tensor.dynamic_axes.items()
        if axis in source.max_sizes
    }
    return TritonModel(config, files, shared, max_dims)


def _declare(tensor: Tensor, batched: bool, native: bool) -> dict[str, Any]:
    dims = [-1 if isinstance(axis, str) else axis for axis in tensor.shape[batched:]]
    declared = _tensor(tensor.name, TRITON_TYPES[tensor.dtype], dims or [1])
    if native and batched and not dims:
        declared["reshape"] = {}
    return declared


def _tensor(name: str, kind: str, dims: list[int]) -> dict[str, Any]:
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": dims}


def _warm_up(source: Source, batched: bool, native: bool, files: dict[str, bytes]) -> dict[str, Any]:
    """One row of the example. Zeros would not do for an input such as a length."""
    inputs = {}
    for index, tensor in enumerate(source.inputs):
        if tensor.default and not native:
            continue
        array = source.example[tensor.name][0] if batched else source.example[tensor.name]
        sample = {"data_type": f"TYPE_{TRITON_TYPES[tensor.dtype]}", "dims": array.shape or [1]}
        if tensor.bound and not tensor.default:
            sample["zero_data"] = True  # Id 0 is in the vocabulary of every later version too.
        else:
            sample["input_data_file"] = f"input_{index}"
            files[f"warmup/input_{index}"] = array.tobytes()
        inputs[tensor.name] = sample
    return {"name": "example", "batch_size": 1, "inputs": inputs}


def _manifest(**fields: Any) -> dict[str, bytes]:
    return {"upwell.json": json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1).encode()}


def _python_files(**manifest: Any) -> dict[str, bytes]:
    return {"model.py": MODEL_PY, **_manifest(**manifest)}


def _text_ensemble(source: Source, layout: Layout, serving: Serving) -> list[TritonModel]:
    assert source.tokenizer
    text, counts = _tensor("text", "STRING", [1]), _tensor("num_tokens", "INT32", [1])
    tokens = [_declare(tensor, True, False) for tensor in source.inputs]
    scores = _declare(layout.outputs[-1], True, False)

    def step(suffix: str, inputs: list[Any], outputs: list[Any], **manifest: Any) -> TritonModel:
        config = ModelConfig(
            name=f"{serving.name}_{suffix}",
            backend="python",
            max_batch_size=serving.max_batch_size,
            input=inputs,
            output=outputs,
            dynamic_batching={},
            instance_group=[{"kind": "KIND_CPU"}],
        )
        return TritonModel(config, _python_files(role=suffix, **manifest))

    padding = {"pad_id": source.inputs[0].pad, "pad_mask": 0 if serving.native else FILLER}
    tokenize = step("tokenize", [text], [*tokens, counts], file="tokenizer.json", **padding)
    tokenize.version_files["tokenizer.json"] = source.tokenizer.to_str().encode()
    steps = [_wire(tokenize.config.name, [text], [*tokens, counts]), _wire(serving.name, tokens, [scores])]
    models, results, parameters = [tokenize], [scores], {}
    if source.task == "classify":
        results = [_tensor("label", "STRING", [1]), _tensor("probabilities", "FP32", scores["dims"])]
        models.append(step("classify", [scores], results, labels=source.labels, activation=source.activation))
        steps.append(_wire(models[-1].config.name, [scores], results))
        parameters["labels"] = {"string_value": json.dumps(source.labels)}
    ensemble = ModelConfig(
        name=f"{serving.name}_text",
        platform="ensemble",
        max_batch_size=serving.max_batch_size,
        input=[text],
        output=[*results, counts],
        parameters=parameters,
        ensemble_scheduling={"step": steps},
    )
    # Triton needs the version's folder, and git and object stores drop an empty one.
    return [*models, TritonModel(ensemble, _manifest(role="ensemble"))]


def _wire(model: str, inputs: list[Any], outputs: list[Any]) -> dict[str, Any]:
    input_map, output_map = ({each["name"]: each["name"] for each in side} for side in (inputs, outputs))
    return {"model_name": model, "model_version": -1, "input_map": input_map, "output_map": output_map}
