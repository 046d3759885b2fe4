"""What a checkpoint tells sentence-transformers, beyond what it tells transformers."""

from dataclasses import dataclass
from typing import Any

from upwell_export.errors import ExportError
from upwell_export.kinds import LIBRARY_CONFIG, read_json

# Early releases named the Transformer module's settings after the architecture.
SETTINGS_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
TEXT_OUTPUTS = ("last_hidden_state", "logits")


@dataclass
class SentenceConfig:
    model: str
    folder: str  # Of the transformers checkpoint, within the model's.
    modules: (
        list[tuple[str, str]] | None
    )  # The class and folder of each after the first. None without a list.
    library: dict[str, Any]  # Prompts, the activation and the like.
    settings: dict[str, Any]  # Of the Transformer module.

    @property
    def max_length(self) -> int | None:
        tokenizer = self.settings.get("processor_kwargs") or self.settings.get("tokenizer_args") or {}
        asked = self.processing("text").get("max_length") or tokenizer.get("model_max_length")
        return asked or self.settings.get("max_seq_length")

    def processing(self, part: str) -> dict[str, Any]:
        return (self.settings.get("processing_kwargs") or {}).get(part) or {}


def read_sentence_config(model: str) -> SentenceConfig:
    entries = read_json(model, "modules.json")
    if not entries:
        return SentenceConfig(model, "", None, {}, {})
    modules = []
    for entry in entries:
        package, *_, kind = entry["type"].split(".")
        modules.append((kind if package == "sentence_transformers" else entry["type"], entry["path"]))
    (first, folder), *rest = modules
    if first != "Transformer":
        raise ExportError(f"{model} starts with the module {first}, which cannot be exported.")
    settings = next(filter(None, (read_json(model, folder, name) for name in SETTINGS_FILES)), None) or {}
    config = SentenceConfig(model, folder, rest, read_json(model, LIBRARY_CONFIG) or {}, settings)
    if unfollowed := _unfollowed(config):
        raise ExportError(
            f"{model} sets {unfollowed[0]} for sentence-transformers, which cannot be exported."
        )
    return config


def _unfollowed(config: SentenceConfig) -> list[str]:
    """Settings that would change the answers, and that an export does not follow."""
    harmless = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "padding_side"}
    harmless |= {"model_max_length", "max_length", "padding"}
    groups = [value for key, value in config.settings.items() if key.endswith(("_args", "_kwargs")) and value]
    names = [
        name for group in groups for name in group if group is not config.settings.get("processing_kwargs")
    ]
    names += [*config.processing("text"), *config.processing("common")]
    modalities = config.settings.get("modality_config") or {}
    text = modalities.get("message") or modalities.get("text")
    if modalities and (
        not text or text["method"] != "forward" or text["method_output_name"] not in TEXT_OUTPUTS
    ):
        names.append("modality_config")
    return [name for name in names if name not in harmless]
