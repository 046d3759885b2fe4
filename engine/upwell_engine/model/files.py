"""Finds a checkpoint's folder or GGUF file, downloading a folder if need be. Does not import torch."""

import json
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from upwell_engine.errors import LoadError

WANTED = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
# Subfolders hold other exports, and `consolidated` is a second copy of Mistral's weights.
UNWANTED = ["*/*", "consolidated*"]
NEEDED = ["config.json", "tokenizer.json", "tokenizer_config.json"]


def fetch_checkpoint(model: str) -> Path:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists():
            return _gguf_file(folder)
        if model.lower().endswith(".gguf") and (model.count("/") != 1 or folder.parent.is_dir()):
            raise LoadError(f"there is no file {model}")
        if model.startswith((".", "/", "~")):
            raise LoadError(f"there is no folder {model}")
        folder = _cached(model) or _download(model)
    has_safetensors = any(folder.glob("*.safetensors"))
    if not has_safetensors and (files := sorted(folder.glob("*.gguf"))):
        raise LoadError(f"{model} is a folder of GGUF files; give one of them, such as {files[0]}")
    if not (folder / "config.json").is_file():
        raise LoadError(
            f"{model} has no config.json, so it is not a Hugging Face checkpoint; "
            "for a GGUF model, download one file and give its path"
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


def _cached(name: str) -> Path | None:
    """A restart needs no network, and never changes the model. Other programs may have cached only part."""
    try:
        folder = Path(
            snapshot_download(name, allow_patterns=WANTED, ignore_patterns=UNWANTED, local_files_only=True)
        )
        index = folder / "model.safetensors.index.json"
        weights = (
            json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
        )
    except (OSError, ValueError, KeyError):
        return None
    return folder if all((folder / file).exists() for file in {*NEEDED, *weights}) else None


def _download(name: str) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=WANTED, ignore_patterns=UNWANTED))
    except errors.GatedRepoError:
        raise LoadError(f"{name} is gated: accept its terms on huggingface.co, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise LoadError(
            f"unknown model {name}: it is neither a folder nor a model on huggingface.co"
        ) from None
    except Exception as error:  # The hub's client lets through whatever its HTTP library raises.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise LoadError(f"{name} is not a folder, and could not be downloaded: {reason}") from None
