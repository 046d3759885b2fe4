"""Finds a checkpoint's folder or GGUF file, downloading a folder if need be. Does not import torch."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from upwell_engine.errors import LoadError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
COMPANIONS = (
    *VOCABULARIES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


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
        config = try_to_load_from_cache(name, "config.json")
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        needed = ["tokenizer_config.json", *_weight_files(folder)]
    except (OSError, ValueError, KeyError):
        return None
    has_vocabulary = any((folder / file).exists() for file in VOCABULARIES)
    if not (has_vocabulary and all((folder / file).exists() for file in needed)):
        return None
    # It names the end tokens, and transformers' classes that do not generate leave it behind.
    if try_to_load_from_cache(name, "generation_config.json") is None:
        with suppress(OSError):
            hf_hub_download(name, "generation_config.json", revision=folder.name)
    return folder


def _weight_files(folder: Path) -> set[str]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return {WEIGHTS}
    return set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())


def _download(name: str) -> Path:
    """File by file, as `from_pretrained` does, because some mirrors cannot list a repository."""
    try:
        config = _download_file(name, "config.json")
        if config is None:
            raise LoadError(
                f"the hub has no config.json for {name}, so it is unknown or not a Hugging Face checkpoint; "
                "for a GGUF model, download one file and give its path"
            )
        folder, commit = config.parent, config.parent.name
        with ThreadPoolExecutor(8) as pool:
            # The weights come last, so that a download that was cut short never looks complete.
            small = (*COMPANIONS, INDEX, "quantize_config.json")
            list(pool.map(lambda file: _download_file(name, file, commit, is_optional=True), small))
            is_sharded = (folder / INDEX).exists()
            if not _download_file(name, WEIGHTS, commit, is_optional=is_sharded) and is_sharded:
                shards = _weight_files(folder)
                list(pool.map(lambda file: hf_hub_download(name, file, revision=commit), shards))
        return folder
    except LoadError:
        raise
    except errors.GatedRepoError:
        raise LoadError(f"{name} is gated: accept its terms on huggingface.co, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise LoadError(
            f"unknown model {name}: it is neither a folder nor a model on huggingface.co"
        ) from None
    except Exception as error:  # The hub's client lets through whatever its HTTP library raises.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = next(iter(str(cause or error).strip().splitlines()), type(error).__name__)
        raise LoadError(f"{name} is not a folder, and could not be downloaded: {reason}") from None


def _download_file(name: str, file: str, commit: str | None = None, is_optional: bool = False) -> Path | None:
    """None if the hub says that there is no such file. A failure must not pass for that."""
    try:
        return Path(hf_hub_download(name, file, revision=commit))
    except errors.EntryNotFoundError as error:
        # A mirror's 404 lacks the hub's error code, so it comes as the cause of a cache miss. Some say 403.
        absent = (403, 404) if is_optional else (404,)
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code in absent:
            return None
        raise
