"""A checkpoint that is downloaded and checked, but not yet loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upwell_engine.chat.template import ChatTokenizer
from upwell_engine.checkpoints.checkpoint import Checkpoint
from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.checkpoints.packed.awq import AwqCheckpoint
from upwell_engine.checkpoints.packed.checkpoint import PackedCheckpoint, choice, refusal
from upwell_engine.checkpoints.packed.compressed_tensors import CompressedTensorsCheckpoint
from upwell_engine.checkpoints.packed.fp8 import Fp8Checkpoint
from upwell_engine.checkpoints.packed.gptq import GptqCheckpoint
from upwell_engine.checkpoints.packed.mxfp4 import Mxfp4Checkpoint
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.config import read_architecture, read_json_object
from upwell_engine.models.decoder import Decoder
from upwell_engine.models.protocol import Model

QUANT_METHODS: dict[str, type[PackedCheckpoint]] = {
    "gptq": GptqCheckpoint,
    "awq": AwqCheckpoint,
    "compressed-tensors": CompressedTensorsCheckpoint,
    "fp8": Fp8Checkpoint,
    "mxfp4": Mxfp4Checkpoint,
}


@dataclass(frozen=True)
class Source:
    model: Architecture
    checkpoint: Checkpoint
    tokenizer: ChatTokenizer

    @classmethod
    def open(cls, name: str, chat_template: str | None = None) -> "Source":
        path = fetch_checkpoint(name)
        if path.is_file():
            return _open_gguf(path, chat_template)
        model = read_architecture(path)
        checkpoint = _open_folder(path, model)
        checkpoint.ignore(model.unused)
        return cls(model, checkpoint, ChatTokenizer(path, chat_template))

    def build(self, ranks: int = 1) -> Model:
        """One rank's share, without its weights."""
        return Decoder(self.model, ranks)

    @property
    def stored_dtype(self) -> str:
        return self.checkpoint.dtype_name(f"{self.model.family.tokens}.weight")


def _open_gguf(path: Path, chat_template: str | None) -> Source:
    # Imported late, so that folders load without the gguf library.
    from upwell_engine.checkpoints.gguf.checkpoint import GgufCheckpoint
    from upwell_engine.checkpoints.gguf.header import read_header
    from upwell_engine.checkpoints.gguf.vocabulary import read_tokenizer

    header = read_header(path)
    file = GgufCheckpoint(header)
    return Source(file.model, file, ChatTokenizer(path, chat_template, read_tokenizer(header)))


def quantization_settings(folder: Path) -> Any:
    """Empty for a checkpoint in floats."""
    settings = read_json_object(folder / "config.json").get("quantization_config")
    # AutoGPTQ's early checkpoints have their settings only here.
    if not settings and (separate := folder / "quantize_config.json").is_file():
        return {"quant_method": "gptq"} | read_json_object(separate)
    return settings


def _open_folder(folder: Path, model: Architecture) -> Checkpoint:
    if not (settings := quantization_settings(folder)):
        return Checkpoint(folder, model.family.root)
    if not isinstance(settings, dict):
        raise refusal("itself", settings)
    return QUANT_METHODS[choice(settings, "quant_method", QUANT_METHODS)](folder, model, settings)
