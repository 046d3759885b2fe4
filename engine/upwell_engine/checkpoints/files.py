"""Finds a checkpoint's folder or GGUF file, downloading it if need be. Does not import torch."""

import re
from pathlib import Path

from upwell_engine.checkpoints.gguf import names
from upwell_engine.checkpoints.hub import ADAPTER_CONFIG, Repository, files_in
from upwell_engine.errors import LoadError

_HUB_PREFIX = re.compile(r"^(https?://)?(hf|huggingface)\.co/", re.IGNORECASE)


class IsAdapter(LoadError):
    def __init__(self, model: str, folder: Path) -> None:
        super().__init__(f"{model} is a LoRA adapter, and this needs a whole model; merge it into its base")
        self.folder = folder


def fetch_checkpoint(model: str, revision: str | None = None) -> Path:
    """`model` is a path or a name on the hub. `:Q4_K_M` after a name or a folder picks a GGUF file."""
    name, _, tag = (model, "", "") if _path(model).exists() else _HUB_PREFIX.sub("", model).partition(":")
    name, tag = name.strip(), tag.strip()
    if not (folder := _path(name)).exists():
        if name.lower().endswith(".gguf") and (name.count("/") != 1 or folder.parent.is_dir()):
            raise LoadError(f"there is no file {model}")
        if name.startswith((".", "/", "~")):
            raise LoadError(f"there is no folder {model}")
        repository = Repository(name.rstrip("/"), revision)
        return _gguf_file(repository.gguf(tag)) if tag else _checked(model, repository.folder())
    if revision:
        raise LoadError(f"{name} is on this disk, and --revision is for a model on the hub")
    if tag:
        return _gguf_file(folder / names.choose(name, files_in(folder), tag))
    return _checked(model, folder) if folder.is_dir() else _gguf_file(folder)


def hub_name(spelled: str) -> str:
    return _HUB_PREFIX.sub("", spelled.strip()).rstrip("/")


def _path(name: str) -> Path:
    return Path(name).expanduser()


def _checked(model: str, folder: Path) -> Path:
    has_safetensors = any(not path.name.startswith("adapter_") for path in folder.glob("*.safetensors"))
    if (folder / ADAPTER_CONFIG).is_file() and not (has_safetensors and (folder / "config.json").is_file()):
        raise IsAdapter(model, folder)
    if not has_safetensors and (files := names.models(path.name for path in folder.iterdir())):
        raise LoadError(f"{model} is a folder of GGUF files; give one of them, such as {folder / files[0]}")
    if not (folder / "config.json").is_file():
        raise LoadError(
            f"{model} has no config.json, so it is not a Hugging Face checkpoint; "
            "for a GGUF model, give its file"
        )
    if not has_safetensors:
        raise LoadError(f"{model} has no .safetensors weights; convert it with transformers' save_pretrained")
    return folder


def _gguf_file(path: Path) -> Path:
    try:
        if path.is_file():
            with open(path, "rb") as file:
                if file.read(4) == b"GGUF":
                    return path
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    raise LoadError(
        f"{path} is a file, but not a GGUF file; give one, a checkpoint's folder or a Hugging Face name"
    )
