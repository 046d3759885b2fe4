"""Builds the Triton models of one export: the network, and for a checkpoint the ensembles around it."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig

from upwell_engine.pixels import Preprocessing
from upwell_export.layout import Layout
from upwell_export.source import TRITON_TYPES, Source, Tensor
from upwell_export.tokenizing import TEXT, Format, Prompt

# upwell_server.artifacts reads what is written here, in this release and in every later one.
FORMAT_VERSION = 2
MODEL_PY = b"from upwell_server.artifacts.backend import TritonPythonModel  # noqa: F401\n"
FILLER = -1
POOLING_MASK = "pooling_mask"
COUNTS = {"name": "num_tokens", "data_type": "TYPE_INT32", "dims": [1]}
ARTIFACT_FILES = {"onnx": "model.onnx", "torchscript": "model.pt"}
NATIVE_BACKENDS = {"onnx": "onnxruntime", "torchscript": "pytorch"}


@dataclass
class Checkpoint(Source):
    """A source that knows what comes before and after its network."""

    format: Format | None = None  # Of an embedder's texts, or a reranker's pairs.
    prompts: dict[str, str] = field(default_factory=dict)
    pair_activation: str = "sigmoid"
    preprocessing: Preprocessing | None = None


@dataclass
class TritonModel:
    config: Any
    version_files: dict[str, bytes]
    shared_files: dict[str, bytes] = field(default_factory=dict)  # Beside the config, for all versions.
    max_dims: dict[tuple[str, int], int] = field(default_factory=dict)  # By input, and index in its dims.
    needs_one_row: bool = False  # Only its config keeps rows from changing each other's answers.
    embedder: Checkpoint | None = None  # Its vectors must be those of the versions before.


@dataclass(frozen=True)
class Serving:
    name: str
    format: str
    native: bool
    provider: str
    max_batch_size: int
    shares_runs: bool  # Whether the artifact may compute several rows at once.


def build_models(source: Source, layout: Layout, serving: Serving) -> list[TritonModel]:
    """The network comes first."""
    if serving.native and not serving.shares_runs:
        # Triton's own backend would run a request's rows together.
        serving = replace(serving, max_batch_size=1)
    network = _network(source, layout, serving)
    if not isinstance(source, Checkpoint) or source.task == "generate":
        return [network]
    if source.task == "embed":
        network.embedder = source
    if not (source.tokenizer or source.preprocessing):
        return [network]
    if not layout.batched or (source.tokenizer and serving.native and not layout.padded_axes):
        source.notes.append("There is no ensemble, because its inputs could not share a request.")
        return [network]
    return [network, *_Ensembles(source, layout, serving).build()]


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
        return TritonModel(config, {}, shared, needs_one_row=not serving.shares_runs)
    files = _python_files(
        role="network",
        format=serving.format,
        file=ARTIFACT_FILES[serving.format],
        inputs=[asdict(tensor) for tensor in source.inputs],
        max_sizes=source.max_sizes,
        axis_sums=source.axis_sums,
        provider=serving.provider,
        attention_heads=source.heads_and_width[0],
        row_by_row=layout.batched and not serving.shares_runs,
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


class _Ensembles:
    """Each has a step that makes the network's inputs, and perhaps one that reads its output."""

    def __init__(self, source: Checkpoint, layout: Layout, serving: Serving) -> None:
        self._source, self._serving = source, serving
        self._inputs = [_declare(tensor, True, False) for tensor in source.inputs]
        self._output = _declare(layout.outputs[-1], True, False)

    def build(self) -> list[TritonModel]:
        source = self._source
        if source.preprocessing:
            image = [_tensor("image", "STRING", [1])]
            first = self._step(
                "preprocess", image, self._inputs, role="preprocess", plan=asdict(source.preprocessing)
            )
            return self._classifier("image", first)
        models = []
        if source.labels:
            models += self._classifier(
                "text", self._tokenize("tokenize", Format(TEXT, {"": Prompt(["", ""])}))
            )
        if source.task == "embed" and source.format:
            first = self._tokenize("tokenize", source.format)
            models += self._ensemble("text", first, None, {}, [self._output])
        elif source.format:
            first = self._tokenize("tokenize_pair", source.format)
            last = self._classify("score", source.pair_activation)
            score = _tensor("score", "FP32", self._output["dims"])
            models += self._ensemble("pair", first, last, {"probabilities": "score"}, [score, self._output])
        return models

    @property
    def _labels(self) -> list[str]:
        return self._source.labels or [f"LABEL_{index}" for index in range(self._output["dims"][0])]

    @property
    def _classes(self) -> list[dict[str, Any]]:
        return [_tensor("label", "STRING", [1]), _tensor("probabilities", "FP32", self._output["dims"])]

    def _classifier(self, suffix: str, first: TritonModel) -> list[TritonModel]:
        last = self._classify("classify", self._source.activation)
        return self._ensemble(suffix, first, last, _same_names(self._classes), self._classes)

    def _classify(self, suffix: str, activation: str) -> TritonModel:
        manifest = {"role": "classify", "labels": self._labels, "activation": activation}
        return self._step(suffix, [self._output], self._classes, **manifest)

    def _tokenize(self, suffix: str, format: Format) -> TritonModel:
        assert self._source.tokenizer
        texts = [_tensor(name, "STRING", [1]) for name in format.inputs]
        if len(format.prompts) > 1:
            texts.append(_tensor("prompt_name", "STRING", [1]) | {"optional": True})
        padding = {"pad_id": self._source.inputs[0].pad, "pad_mask": 0 if self._serving.native else FILLER}
        manifest = {"role": "tokenize", "file": "tokenizer.json", **padding, **asdict(format)}
        step = self._step(suffix, texts, [*self._inputs, COUNTS], **manifest)
        step.version_files["tokenizer.json"] = self._source.tokenizer.to_str().encode()
        return step

    def _step(self, suffix: str, reads: list[Any], makes: list[Any], **manifest: Any) -> TritonModel:
        config = ModelConfig(
            name=f"{self._serving.name}_{suffix}",
            backend="python",
            max_batch_size=self._serving.max_batch_size,
            input=reads,
            output=makes,
            dynamic_batching={},
            instance_group=[{"kind": "KIND_CPU"}],
        )
        return TritonModel(config, _python_files(**manifest))

    def _ensemble(
        self,
        suffix: str,
        first: TritonModel,
        last: TritonModel | None,
        last_outputs: dict[str, str],
        results: list[Any],
    ) -> list[TritonModel]:
        given = {each.name: each.name for each in first.config.input}
        tokenizer = self._source.tokenizer
        counts = [COUNTS] if tokenizer else []
        steps = [
            _wire(first.config.name, given, _same_names(self._inputs + counts)),
            _wire(self._serving.name, _same_names(self._inputs), _same_names([self._output])),
        ]
        parameters: dict[str, Any] = {}
        if last:
            steps.append(_wire(last.config.name, _same_names([self._output]), last_outputs))
            parameters["labels"] = self._labels
        if "prompt_name" in given:
            parameters["prompts"] = self._source.prompts
        if tokenizer and tokenizer.truncation and "label" not in last_outputs:
            parameters["max_tokens"] = tokenizer.truncation["max_length"]
        ensemble = ModelConfig(
            name=f"{self._serving.name}_{suffix}",
            platform="ensemble",
            max_batch_size=self._serving.max_batch_size,
            input=first.config.input,
            output=results + counts,
            parameters={name: {"string_value": json.dumps(value)} for name, value in parameters.items()},
            ensemble_scheduling={"step": steps},
        )
        # Triton needs the version's folder, and git and object stores drop an empty one.
        return [first, *filter(None, [last]), TritonModel(ensemble, _manifest(role="ensemble"))]


def _same_names(tensors: list[Any]) -> dict[str, str]:
    return {each["name"]: each["name"] for each in tensors}


def _wire(model: str, inputs: dict[str, str], outputs: dict[str, str]) -> dict[str, Any]:
    return {"model_name": model, "model_version": -1, "input_map": inputs, "output_map": outputs}
