"""A checkpoint that is downloaded and checked, but not yet loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from upwell_engine.chat.template import ChatTokenizer
from upwell_engine.checkpoints.checkpoint import Checkpoint
from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.checkpoints.packed.awq import AwqCheckpoint
from upwell_engine.checkpoints.packed.checkpoint import PackedCheckpoint, choice, refusal
from upwell_engine.checkpoints.packed.compressed_tensors import CompressedTensorsCheckpoint
from upwell_engine.checkpoints.packed.fp8 import Fp8Checkpoint
from upwell_engine.checkpoints.packed.gptq import GptqCheckpoint
from upwell_engine.checkpoints.packed.mxfp4 import Mxfp4Checkpoint
from upwell_engine.errors import LoadError, NotNative
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.config import read_architecture, read_eos_token_ids, read_json_object
from upwell_engine.models.decoder import Decoder
from upwell_engine.models.protocol import Model
from upwell_engine.models.wrapped.config import WrappedArchitecture, read_wrapped
from upwell_engine.settings import EngineSettings

QUANT_METHODS: dict[str, type[PackedCheckpoint]] = {
    "gptq": GptqCheckpoint,
    "awq": AwqCheckpoint,
    "compressed-tensors": CompressedTensorsCheckpoint,
    "fp8": Fp8Checkpoint,
    "mxfp4": Mxfp4Checkpoint,
}


@dataclass(frozen=True)
class Source:
    model: Architecture | WrappedArchitecture
    checkpoint: Checkpoint
    tokenizer: ChatTokenizer

    @classmethod
    def of(cls, settings: EngineSettings) -> "Source":
        path = str(fetch_checkpoint(settings.model, settings.revision))
        return cls.open(path, settings.chat_template, settings.model_impl, settings.trust_remote_code)

    @classmethod
    def open(
        cls,
        name: str,
        chat_template: str | None = None,
        model_impl: str = "auto",
        trust_remote_code: bool = False,
    ) -> "Source":
        path, may_be_native = fetch_checkpoint(name), model_impl in ("auto", "native")
        if path.is_file():
            if not may_be_native:
                raise LoadError(f"model_impl {model_impl} needs a checkpoint's folder, not a GGUF file")
            return _open_gguf(path, chat_template)
        try:
            if not may_be_native:
                raise NotNative(f"model_impl is {model_impl}")
            model = read_architecture(path)
        except NotNative as reason:
            if model_impl == "native":
                raise
            wrapped = _read_wrapped(path, reason, model_impl, trust_remote_code)
            return cls(
                wrapped, Checkpoint(path, ""), ChatTokenizer(path, chat_template, None, trust_remote_code)
            )
        checkpoint = _open_folder(path, model)
        checkpoint.ignore(model.unused)
        return cls(model, checkpoint, ChatTokenizer(path, chat_template, None, trust_remote_code))

    def build(self, ranks: int = 1) -> Model:
        """One rank's share, yet to be loaded."""
        if isinstance(self.model, Architecture):
            return Decoder(self.model, ranks)
        if ranks > 1:
            raise LoadError(f"{self.model.name} runs through transformers, which rules out tensor parallel")
        # Imported late, since transformers' modelling code takes seconds to import.
        from upwell_engine.models.wrapped.model import WrappedModel

        # transformers reads the files, and accounts for their tensors.
        self.checkpoint.ignore(("",))
        return WrappedModel(self.model, getattr(torch, self.stored_dtype))

    @property
    def native(self) -> Architecture:
        """For what needs a family of ours."""
        if not isinstance(self.model, Architecture):
            raise NotNative(f"this needs a native model, and {self.model.name} runs through transformers")
        return self.model

    @property
    def stored_dtype(self) -> str:
        if isinstance(self.model, WrappedArchitecture):
            return self.model.stored_dtype
        return self.checkpoint.dtype_name(f"{self.model.family.tokens}.weight")


def _read_wrapped(folder: Path, reason: NotNative, model_impl: str, trust: bool) -> WrappedArchitecture:
    written = read_json_object(folder / "config.json")
    eos_token_ids = read_eos_token_ids(folder, written)
    model = read_wrapped(folder, written, eos_token_ids, trust, model_impl != "transformers-cache")
    if settings := quantization_settings(folder):
        method = settings.get("quant_method") if isinstance(settings, dict) else settings
        raise LoadError(
            f"{model.name} runs through transformers, so only from weights in floats, not from "
            f"{method} ones; serve those with --quantization. It is not native because {reason}"
        )
    return model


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
