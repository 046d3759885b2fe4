"""Finds a LoRA adapter's folder and its base, downloading them if need be. Does not import torch."""

import os
import re
from pathlib import Path
from typing import Any

from upwell_engine.checkpoints.files import IsAdapter, fetch_checkpoint, hub_name
from upwell_engine.checkpoints.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Repository
from upwell_engine.errors import InvalidArgument, LoadError
from upwell_engine.options import json_object


def local_folder(path: str) -> Path:
    local = Path(os.path.expanduser(path))
    return local.parent if local.name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) else local


def fetch_adapter(path: str) -> Path:
    """`path` is a folder, one of its files, or a name on the hub, which may end in `@REVISION`."""
    if os.path.exists(os.path.expanduser(path)):
        folder = local_folder(path)
    elif path.startswith((".", "/", "~")) or hub_name(path).count("/") > 1:
        raise LoadError(f"there is no folder {path}")
    else:
        name, _, revision = hub_name(path).partition("@")
        folder = Repository(name, revision or None).adapter()
    if not (folder / ADAPTER_CONFIG).is_file():
        inner = sorted(folder.glob(f"*/{ADAPTER_CONFIG}"))
        hint = f"; {inner[-1].parent} is one" if inner else ""
        raise LoadError(f"{path} has no {ADAPTER_CONFIG}, so it is not the folder of a PEFT adapter{hint}")
    return folder


def fetch_model(model: str, revision: str | None = None) -> tuple[Path, Path | None]:
    """The checkpoint to load, and the adapter's folder if `model` is an adapter of that one."""
    try:
        return fetch_checkpoint(model, revision), None
    except IsAdapter as found:
        folder = found.folder
    config = read_config(folder)
    base, base_revision = config.get("base_model_name_or_path"), config.get("revision")
    remedy = f"Serve its base with --lora-modules NAME={model}"
    if not base or not isinstance(base, str):
        raise LoadError(f"{model} is an adapter that does not name its base. {remedy}")
    is_pinned = isinstance(base_revision, str) and not Path(base).expanduser().exists()
    try:
        return fetch_checkpoint(base, base_revision if is_pinned else None), folder
    except LoadError as error:
        raise LoadError(f"{model} is an adapter of {base}, but {error}. {remedy}") from None


def short_name(model: str) -> str:
    """The part of a model's name that is the same under any owner, in a folder and in the hub's cache."""
    cached = re.search(r"models--[^/]+?--([^/]+)/snapshots/[^/]+/?$", model)
    return (cached[1] if cached else Path(model).name).lower()


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG
    try:
        return json_object(str(path), path.read_bytes())
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except InvalidArgument as error:
        raise LoadError(str(error)) from None


def weights_file(folder: Path) -> Path:
    for name in ADAPTER_WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise LoadError(f"{folder} has no {' or '.join(ADAPTER_WEIGHTS)}")
