"""Says what a checkpoint is for, from its JSON files alone. It imports no torch."""

import json
import os
from pathlib import Path
from typing import Any, Literal

import huggingface_hub

from upwell_export.errors import ExportError, explained

Task = Literal["generate", "embed", "rerank", "classify", "classify-image"]
LIBRARY_CONFIG = "config_sentence_transformers.json"
TASK_OF_SUFFIX: dict[str, Task] = {
    "ForSequenceClassification": "classify",
    "ForImageClassification": "classify-image",
    "ForImageClassificationWithTeacher": "classify-image",
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "ForMaskedLM": "embed",
    "ForPreTraining": "embed",
    "Model": "embed",
}


def detect_task(model: str) -> Task | None:
    """None for an architecture that cannot be exported. What the hub's cache knows is not asked again."""
    if not os.path.isdir(model) and (
        os.path.isfile(model) or ":" in model or model.lower().endswith(".gguf")
    ):
        return "generate"  # One GGUF file, here or on the hub.
    with explained(f"Cannot load {model}.", keep_ours=True):
        config, modules = _peek(model, "config.json"), _peek(model, "modules.json")
        library = (modules and _peek(model, LIBRARY_CONFIG)) or {}
        if not config and not modules:
            return "generate"
        return _task(config or {}, bool(modules), library.get("model_type"))


def _task(config: dict[str, Any], has_modules: bool, library_type: str | None) -> Task | None:
    if "pretrained_cfg" in config:  # timm's.
        return "classify-image" if config.get("num_classes") != 0 else None
    architecture = (config.get("architectures") or [""])[0]
    task = next((task for suffix, task in TASK_OF_SUFFIX.items() if architecture.endswith(suffix)), None)
    if task == "classify":
        labels = len(config.get("id2label") or ()) or config.get("num_labels")
        return "rerank" if labels == 1 else task
    if has_modules:
        return "rerank" if library_type == "CrossEncoder" else "embed"
    # Vision and audio backbones are called Model too.
    return None if task == "embed" and "vocab_size" not in config else task


def _peek(model: str, name: str) -> Any:
    if os.path.isdir(model):
        return read_json(model, name)
    if cached := huggingface_hub.try_to_load_from_cache(model, name):
        return _parse(cached) if isinstance(cached, str) else None  # Else it is known not to exist.
    if huggingface_hub.try_to_load_from_cache(model, "config.json"):
        try:  # One try, so that a cached model starts at once where the hub is out of reach.
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(model, name), timeout=3)
        except huggingface_hub.errors.EntryNotFoundError:
            pass  # Asking for the file makes the cache remember this.
        except Exception:
            return None
    return read_json(model, name)


def find_file(model: str, *path: str) -> str | None:
    if os.path.isdir(model):
        return str(file) if (file := Path(model, *path)).is_file() else None
    name = str(Path(*path))
    try:
        return huggingface_hub.hf_hub_download(model, name)
    except (huggingface_hub.errors.EntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as error:
        if huggingface_hub.try_to_load_from_cache(model, name):  # It is known not to exist.
            return None
        if not isinstance(error, huggingface_hub.errors.EntryNotFoundError):
            raise
        # A busy hub has not said that there is no such file, and without one the vectors may differ.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", 404)
        if status == 429 or status >= 500:
            raise ExportError(f"The hub answered {status} for {name} of {model}. Try again later.") from error
        return None


def read_json(model: str, *path: str) -> Any:
    file = find_file(model, *path)
    return _parse(file) if file else None


def _parse(file: str) -> Any:
    try:
        return json.loads(Path(file).read_bytes())
    except ValueError as error:
        raise ExportError(f"{file} is not valid JSON: {error}.") from error
