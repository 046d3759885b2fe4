"""Tells what kind of source MODEL names, and loads it."""

import os
import re
import zipfile
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import numpy as np
import torch

from upwell_export import graphs, tensorflow_models, torchscript_files, triton_folder
from upwell_export.checkpoints import load_checkpoint
from upwell_export.errors import ExportError, explained
from upwell_export.modules import call_factory, load_module
from upwell_export.source import Arrays, Source

MODULE, CHECKPOINT = "your own module", "a checkpoint"
SAVED_MODEL, KERAS, ONNX, TORCHSCRIPT = "a SavedModel", "a Keras file", "an ONNX file", "a TorchScript file"
KIND_OF_SUFFIX = {
    ".onnx": ONNX,
    **dict.fromkeys((".keras", ".h5", ".hdf5"), KERAS),
    **dict.fromkeys((".pt", ".pth", ".ts", ".torchscript"), TORCHSCRIPT),
}
FILES = (SAVED_MODEL, KERAS, ONNX, TORCHSCRIPT)
KINDS_OF_OPTION = {
    "task": (CHECKPOINT,),
    "signature": (SAVED_MODEL,),
    "weights": (MODULE,),
    "dynamic_axes": (MODULE, TORCHSCRIPT),
    "output_names": (MODULE, TORCHSCRIPT),
    "example_inputs": (MODULE, *FILES),
    "labels": (MODULE, *FILES),
}
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


def load(model: Any, max_length: int | None, **options: Any) -> Source:
    options = {name: value for name, value in options.items() if value is not None}
    stored = None
    if not isinstance(model, torch.nn.Module):
        model = os.path.expanduser(model)
        if stored := triton_folder.read(Path(model)):
            model = str(stored.artifact)
    kind = _kind_of(model)
    for option in options:
        if kind not in KINDS_OF_OPTION[option]:
            takers = " or ".join(KINDS_OF_OPTION[option])
            raise ExportError(f"--{option.replace('_', '-')} is only for {takers}, not for {kind}.")
    if isinstance(options.get("example_inputs"), str | os.PathLike):
        options["example_inputs"] = _read_example(Path(options["example_inputs"]).expanduser())
    if kind == CHECKPOINT:
        with explained(f"Cannot load {model}.", keep_ours=True):
            return load_checkpoint(model, options.get("task"), max_length)
    if kind == MODULE:
        made = {"model": model} if isinstance(model, torch.nn.Module) else call_factory(model)
        return load_module(**made | options, max_length=max_length)

    path, labels, example = Path(model), options.pop("labels", None), options.get("example_inputs")
    if kind == TORCHSCRIPT:
        source = torchscript_files.load(path, stored and stored.config, max_length, **options)
    elif kind == ONNX:
        source = graphs.load_onnx(path, example, max_length)
    elif kind == KERAS:
        source = tensorflow_models.load_keras(path, example, max_length)
    else:
        signature = options.get("signature") or (stored.signature if stored else None)
        folder = path if path.is_dir() else path.parent
        source = tensorflow_models.load_saved_model(folder, signature, example, max_length)
    if stored:
        stored.carry_over(source)
    source.labels = [str(label) for label in labels or source.labels]
    return source


def _kind_of(model: Any) -> str:
    if isinstance(model, torch.nn.Module) or re.fullmatch(r".+\.py:\w+", model):
        return MODULE
    path = Path(model)
    suffix = path.suffix.lower()
    if suffix == ".py":
        raise ExportError(f"Name the function that builds the model, as in {model}:factory.")
    if path.name in SAVED_MODEL_FILES or any((path / name).is_file() for name in SAVED_MODEL_FILES):
        return SAVED_MODEL
    if path.is_dir() and suffix == ".savedmodel":
        raise ExportError(f"{model} holds no saved_model.pb.")
    is_local = suffix in (*KIND_OF_SUFFIX, ".savedmodel") or not (suffix == ".gguf" or _is_hub_name(model))
    if is_local and not path.exists():
        raise ExportError(f"{model} does not exist.")
    if path.is_dir() and not any((path / name).is_file() for name in ("config.json", "modules.json")):
        raise ExportError(
            f"Cannot load {model}: it holds no config.json or saved_model.pb. "
            "For a model in one file, name that file."
        )
    if not path.is_file() or suffix == ".gguf":
        return CHECKPOINT
    if suffix not in KIND_OF_SUFFIX:
        raise ExportError(
            f"{model} is not a kind of file that can be exported. Those are .onnx, .keras, .h5 and "
            "TorchScript's .pt. For a checkpoint or a SavedModel, name its folder."
        )
    return KIND_OF_SUFFIX[suffix]


def _is_hub_name(model: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(model)
    except ValueError:
        return False
    return True


def _read_example(path: Path) -> Arrays | tuple[np.ndarray, ...]:
    with explained(f"Cannot read the example inputs {path}.", keep_ours=True), path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ExportError(f"{path} is not an .npz archive. Write one with numpy.savez.")
        with np.load(path) as archive:
            # These are the names that NumPy gives to positional arguments.
            return tuple(archive.values()) if "arr_0" in archive else dict(archive)
