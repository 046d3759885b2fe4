"""Adds a version to a Triton model repository: wholly or not at all, and never over anything."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from upwell_export.errors import ExportError
from upwell_export.triton_models import TritonModel
from upwell_export.vectors import changed_vectors


def require_compatible(repository: Path, models: list[TritonModel]) -> list[str]:
    """All versions of a model share one config, which stays as it is. Returns notes on what that keeps."""
    notes = []
    network, names = models[0].config.name, {model.config.name for model in models}
    for kind, step in (("text", "tokenize"), ("pair", "tokenize_pair"), ("image", "preprocess")):
        if f"{network}_{step}" not in names and (repository / f"{network}_{step}").exists():
            raise ExportError(
                f"{network} has the ensemble {network}_{kind}, and this export has none. Use another --name."
            )
    for model in models:
        folder = repository / model.config.name
        if not folder.exists():
            continue
        try:
            old = text_format.Parse((folder / "config.pbtxt").read_text("utf-8"), ModelConfig())
        except (OSError, ValueError, text_format.ParseError) as error:
            raise ExportError(f"{folder} exists, and its config.pbtxt cannot be read: {error}") from error
        labels = folder / "labels.txt"
        before = _contract(old, labels.read_bytes() if labels.exists() else None)
        for part, after in _contract(model.config, model.shared_files.get("labels.txt")).items():
            if after != before[part]:
                raise ExportError(
                    f"{folder} cannot take this export as a new version, because of a change in {part}: "
                    f"{before[part]} would become {after}. Use another --name."
                )
        if model.needs_one_row and old.max_batch_size > 1:
            raise ExportError(
                f"{folder / 'config.pbtxt'} runs rows together, and under --quantize dynamic they would "
                "change each other's answers. Use another --name."
            )
        for sample in old.model_warmup:
            for (name, index), limit in model.max_dims.items():
                if name in sample.inputs and (size := sample.inputs[name].dims[index]) > limit:
                    raise ExportError(
                        f"{folder / 'config.pbtxt'} warms every version up at length {size}, and this export "
                        f"takes {limit} at most, so it would not load. Use another --name."
                    )
        settings = ("max_batch_size", "instance_group", "optimization")
        if kept := [name for name in settings if getattr(old, name) != getattr(model.config, name)]:
            notes.append(f"{folder / 'config.pbtxt'} keeps its own {', '.join(kept)}.")
    if models[0].embedder and (change := changed_vectors(repository, network, models[0].embedder)):
        raise ExportError(
            f"This export would change the vectors of {network}, which an index may hold: {change}. "
            "Use another --name, and embed your documents again."
        )
    return notes


def _contract(config: Any, labels: bytes | None) -> dict[str, Any]:
    parameters = {name: value.string_value for name, value in config.parameters.items()}
    takes_pairs = any(each.name == "query" for each in config.input)
    return {
        "backend": config.backend or config.platform,
        "inputs": [(each.name, each.data_type, list(each.dims), each.optional) for each in config.input],
        "outputs": [(each.name, each.data_type, list(each.dims)) for each in config.output],
        "batching": config.max_batch_size > 0,
        # Clients read these from the config. An embedder's length is compared with its vectors.
        "prompts": parameters.get("prompts"),
        "maximum length": parameters.get("max_tokens") if takes_pairs else None,
        "labels": labels and labels.decode(errors="replace").splitlines(),
    }


def publish(repository: Path, models: list[TritonModel], artifact_folder: Path) -> int:
    """Moves the artifact into the first model. Returns the version, which is the same for all of them."""
    repository.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = os.open(repository, os.O_RDONLY)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        require_compatible(repository, models)
        taken = (path.name for model in models for path in (repository / model.config.name).glob("*"))
        version = 1 + max((int(name) for name in taken if name.isdecimal()), default=0)
        # Staged on the repository's own file system, each folder then appears at once.
        stage = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".export-", dir=repository)))
        for model in models:
            _write(stage / model.config.name, model, version)
        for file in artifact_folder.iterdir():
            shutil.move(file, stage / models[0].config.name / str(version))
        with contextlib.ExitStack() as undo:
            for name in (model.config.name for model in models):
                new = Path(name, str(version)) if (repository / name).exists() else Path(name)
                (stage / new).rename(repository / new)
                undo.callback((repository / new).rename, stage / new)
            undo.pop_all()
    return version


def _write(folder: Path, model: TritonModel, version: int) -> None:
    config = text_format.MessageToString(model.config, use_short_repeated_primitives=True)
    (folder / str(version)).mkdir(parents=True)
    versioned = {f"{version}/{name}": content for name, content in model.version_files.items()}
    for name, content in {"config.pbtxt": config.encode(), **model.shared_files, **versioned}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
