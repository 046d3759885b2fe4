"""A checkpoint that is downloaded and checked, but not yet loaded."""

from dataclasses import dataclass

from upwell_engine.model.architecture import Architecture, read_architecture
from upwell_engine.model.checkpoint import Checkpoint
from upwell_engine.model.files import fetch_checkpoint
from upwell_engine.text.chat import ChatTokenizer


@dataclass(frozen=True)
class Source:
    model: Architecture
    checkpoint: Checkpoint
    tokenizer: ChatTokenizer

    @classmethod
    def open(cls, name: str, chat_template: str | None = None) -> "Source":
        folder = fetch_checkpoint(name)
        model = read_architecture(folder)
        return cls(model, Checkpoint(folder, model.family.root), ChatTokenizer(folder, chat_template))

    @property
    def stored_dtype(self) -> str:
        return self.checkpoint.dtype_name(f"{self.model.family.tokens}.weight")
