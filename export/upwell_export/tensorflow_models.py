"""Loads a TensorFlow SavedModel or a Keras file, and converts it with tf2onnx."""

import importlib.util
import json
import os
import shlex
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from upwell_export import graphs, onnx_graph
from upwell_export.errors import ExportError, explained, silenced
from upwell_export.source import Arrays, Source, Tensor

DEFAULT_SIGNATURE = "serving_default"
AS_SAVED_MODEL = "Save it as a SavedModel, with model.export(folder), and export that."
Call = Callable[[dict[str, Any]], dict[str, Any]]  # From tensors by name to tensors by name.


def _erfc(graph: Any, node: Any, name: str, _: Any) -> None:
    """Keras' GELU uses it, and tf2onnx has no rule for it."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.input[0]))
    terms = graph.make_const(f"{name}_one", np.ones((), dtype)), graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [term.output[0] for term in terms])


RULES: dict[str, Any] = {"Erfc": (_erfc, [])}


def load_saved_model(
    folder: Path, signature: str | None, example: Arrays | None, max_length: int | None
) -> Source:
    with _tensorflow(folder) as tf:
        with explained(f"Cannot load {folder}."):
            loaded = tf.saved_model.load(str(folder), tags="serve")
        names = sorted(loaded.signatures)
        signature = signature or (names[0] if len(names) == 1 else DEFAULT_SIGNATURE)
        if not names:
            raise ExportError(f"{folder} has no signature. Save it again with signatures=.")
        if signature not in names:
            raise ExportError(f"{folder} has no signature {signature}. --signature takes {', '.join(names)}.")
        function = loaded.signatures[signature]
        inputs = _declare(tf, dict(sorted(function.structured_input_signature[1].items())), example)
        outputs = _name_outputs(function, inputs)
        with explained("tf2onnx cannot convert the model."):
            graph = _convert_saved_model(folder, signature, inputs)
        # Going through `loaded` keeps its variables alive.
        run = partial(_run, tf, lambda given: loaded.signatures[signature](**given))
        return graphs.graph_source(
            _require_known(graph), "tf2onnx", run, inputs, outputs, example, max_length
        )


def _convert_saved_model(folder: Path, signature: str, inputs: list[Tensor]) -> onnx.ModelProto:
    import tf2onnx

    frozen, input_names, output_names, names = tf2onnx.tf_loader.from_saved_model(
        str(folder),
        None,
        None,
        "serve",
        [signature],
        return_tensors_to_rename=True,
    )
    # It would name an input after its placeholder, which need not be the signature's key.
    input_of = dict(zip(input_names, inputs, strict=True))
    names |= {name: tensor.name for name, tensor in input_of.items()}
    shapes = {
        name: [axis if isinstance(axis, int) else None for axis in tensor.shape]
        for name, tensor in input_of.items()
    }
    return tf2onnx.convert.from_graph_def(
        frozen,
        input_names=input_names,
        output_names=output_names,
        shape_override=shapes,
        tensors_to_rename=names,
        opset=onnx_graph.OPSET,
        custom_op_handlers=RULES,
    )[0]


def load_keras(path: Path, example: Arrays | None, max_length: int | None) -> Source:
    with _tensorflow(path) as tf:
        with explained(f"Cannot load {path}.", keep_ours=True):
            version, config = _read_keras_header(path)
        # Keras 2 would run a Lambda's pickled code on loading.
        if '"class_name": "Lambda"' in config:
            raise ExportError(f"{path} has a Lambda layer, whose Python code is not loaded. {AS_SAVED_MODEL}")
        with explained(f"Cannot load {path}. With layers of your own: {AS_SAVED_MODEL}"):
            keras = importlib.import_module("keras" if version >= 3 else "tf_keras")
            with tempfile.TemporaryDirectory() as scratch:
                # Keras tells the format by the name alone.
                link = Path(scratch, "model.keras" if zipfile.is_zipfile(path) else "model.h5")
                link.symlink_to(path.resolve())
                try:
                    model = keras.models.load_model(str(link), compile=False)
                except TypeError as error:
                    # The outer error quotes the whole config, and the inner one names the layer.
                    raise (error.__context__ or error) from None
        if not getattr(model, "inputs", None):
            raise ExportError(f"{path} does not declare its inputs. {AS_SAVED_MODEL}")
        structure = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        specs = _by_name(tf, structure, [tensor.name for tensor in model.inputs])
        layers = getattr(model, "output_names", None) or [model.layers[-1].name]

        def call(given: dict[str, Any]) -> dict[str, Any]:
            arguments = tf.nest.pack_sequence_as(structure, [given[name] for name in specs])
            return _by_name(tf, model(arguments, training=False), layers)

        inputs = _declare(tf, specs, example)
        signature = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()]
        function = tf.function(lambda *tensors: call(dict(zip(specs, tensors, strict=True))), autograph=False)
        with explained("tf2onnx cannot convert the model.", keep_ours=True):
            import tf2onnx

            outputs = _name_outputs(function.get_concrete_function(*signature), inputs)
            graph, _ = tf2onnx.convert.from_function(
                function, signature, opset=onnx_graph.OPSET, custom_op_handlers=RULES
            )
        run = partial(_run, tf, call)
        return graphs.graph_source(
            _require_known(graph), "tf2onnx", run, inputs, outputs, example, max_length
        )


def _read_keras_header(path: Path) -> tuple[int, str]:
    """The major version of the Keras that wrote the file, and the model's config as JSON."""
    import h5py

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            config = archive.read("config.json")
    else:
        with h5py.File(path, "r") as file:
            version, config = file.attrs.get("keras_version", "2"), file.attrs.get("model_config")
    if config is None:
        raise ExportError(f"{path} holds weights alone. Save the whole model, with model.save(file).")
    return int(np.array(version, str).item().partition(".")[0]), json.dumps(json.loads(config))


def _by_name(tf: Any, structure: Any, layers: list[str]) -> dict[str, Any]:
    """Names tensors by a dict's keys, or else by their layers, as Keras 2 did in a SavedModel."""
    tensors = tf.nest.flatten(structure)
    names = sorted(structure) if isinstance(structure, dict) and len(structure) == len(tensors) else layers
    if len(set(names)) != len(tensors):
        names = [f"{layers[min(index, len(layers) - 1)]}_{index}" for index in range(len(tensors))]
    return dict(zip(names, tensors, strict=True))


def _declare(tf: Any, specs: dict[str, Any], example: Arrays | None) -> list[Tensor]:
    shapes = {name: tf.TensorShape(spec.shape) for name, spec in specs.items()}
    declared = [
        (name, tf.as_dtype(specs[name].dtype).name, None if shape.rank is None else shape.as_list())
        for name, shape in shapes.items()
    ]
    return graphs.declare(declared, example)


def _name_outputs(function: Any, inputs: list[Tensor]) -> list[str]:
    outputs = function.structured_outputs
    graphs.require_servable([(name, tensor.dtype.name) for name, tensor in outputs.items()])
    if shared := [tensor.name for tensor in inputs if tensor.name in outputs]:
        raise ExportError(f"{shared[0]} names both an input and an output, which ONNX does not allow.")
    return sorted(outputs)


def _run(tf: Any, call: Call, arrays: Arrays) -> Arrays:
    with silenced(2), tf.device("/cpu:0"):
        results = call({name: tf.constant(array) for name, array in arrays.items()})
    return {name: np.asarray(result) for name, result in results.items()}


def _require_known(model: onnx.ModelProto) -> onnx.ModelProto:
    """tf2onnx leaves in what it has no rule for."""
    if unknown := sorted(set(_unknown_operators(model.graph))):
        raise ExportError(f"tf2onnx cannot convert these operators of the model: {', '.join(unknown)}.")
    return model


def _unknown_operators(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        if not onnx.defs.has(node.op_type, node.domain):
            yield node.op_type
        for attribute in node.attribute:
            yield from _unknown_operators(attribute.g)


@contextmanager
def _tensorflow(path: Path) -> Iterator[Any]:
    if not all(map(importlib.util.find_spec, ("tensorflow", "tf2onnx", "tf_keras"))):
        install = shlex.join([sys.executable, "-m", "pip", "install", "upwell[tensorflow]"])
        raise ExportError(f"{path} needs the [tensorflow] extra. Add it with `{install}`.")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # A later PyTorch export would import the Triton language, which crashes once TensorFlow is loaded.
    if "tensorflow" not in sys.modules and importlib.util.find_spec("triton"):
        importlib.import_module("triton")
    with silenced(2):  # It logs before it reads its own log level.
        import tensorflow as tf

        # On a GPU, Keras picks fused kernels that have no ONNX form, and products lose precision.
        with tf.device("/cpu:0"):
            yield tf
