"""A checkpoint that is read one layer at a time, so that the whole model is never in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from upwell_engine.chat.template import ChatTokenizer
from upwell_engine.checkpoints.checkpoint import Checkpoint
from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.checkpoints.source import quantization_settings
from upwell_engine.errors import LoadError
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.config import read_architecture, read_json_object
from upwell_engine.models.decoder import HEAD, Decoder
from upwell_engine.models.layers import DecoderLayer, DenseMlp, SelfAttention
from upwell_export.compression.progress import progress
from upwell_export.errors import ExportError

# The methods move factors between a norm and the matrices after it, and know only these families' layers.
COMPRESSIBLE = ("llama", "mistral", "qwen2", "qwen3", "gpt2")


@dataclass(frozen=True)
class Layer:
    architecture: Architecture
    index: int
    tensors: dict[str, Tensor]
    """Float32 copies, by names such as `mlp.up_proj.weight`. Every matrix is [outputs, inputs]."""

    @property
    def parts(self) -> DecoderLayer:
        return DecoderLayer(self.architecture, self.index)

    @property
    def prefix(self) -> str:
        return self.architecture.family.root + self.parts.prefix

    def matrices(self) -> dict[str, Tensor]:
        return {name: self.tensors[f"{name}.weight"] for name in self.parts.matrices()}

    def copy(self) -> "Layer":
        return replace(self, tensors={name: tensor.clone() for name, tensor in self.tensors.items()})

    def stored(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors as a checkpoint names them and lays them out."""
        turned, prefix = self.architecture.family.inputs_first, self.prefix
        return {
            prefix + name: (tensor.t() if turned else tensor).to(dtype)
            for name, tensor in self.tensors.items()
        }


class LayeredModel:
    def __init__(self, name: str) -> None:
        """Checks every tensor's name and shape, so that a bad checkpoint is refused before any work."""
        try:
            self.folder = _float_checkpoint(name)
            self.config = read_json_object(self.folder / "config.json")
            self.architecture = read_architecture(self.folder)
            self.parts = Decoder(self.architecture)
            self.tokenizer = ChatTokenizer(self.folder, None)
            self._require_known_layers()
            self._checkpoint = Checkpoint(self.folder, self.architecture.family.root)
            self.dtype = next(iter(self.outside_layers().values())).dtype
            for layer in self.parts.layers:
                self._views(layer)
            self._checkpoint.refuse_unread()
        except LoadError as error:
            raise ExportError(str(error)) from error

    def _require_known_layers(self) -> None:
        for layer in self.parts.layers:
            dense_parts(layer)
        if (name := self.config["model_type"]) not in COMPRESSIBLE:
            raise ExportError(f"Upwell compresses models of the types {', '.join(COMPRESSIBLE)}, not {name}.")

    def outside_layers(self) -> dict[str, Tensor]:
        """Views of the embeddings, the final norm and any untied head, as a checkpoint names them."""
        model, family, read = self.architecture, self.architecture.family, self._checkpoint.read
        shapes = self.parts.embeddings.shapes() | self.parts.final_norm.shapes()
        tensors = {family.root + name: read(name, *shape) for name, shape in shapes.items()}
        if not model.tied_head or HEAD in self._checkpoint:
            head = read(HEAD, model.vocab_size, model.hidden_size)
            if not model.tied_head or not torch.equal(head, tensors[f"{family.root}{family.tokens}.weight"]):
                tensors[HEAD] = head
        return tensors

    def layer(self, index: int) -> Layer:
        views = self._views(self.parts.layers[index])
        tensors = {name: torch.empty(view.shape).copy_(view) for name, view in views.items()}
        layer = Layer(self.architecture, index, tensors)
        for name, tensor in tensors.items():
            if not tensor.sum().isfinite():
                raise ExportError(f"The tensor {layer.prefix}{name} holds NaN or infinity.")
        return layer

    def layers(self, description: str) -> Iterator[Layer]:
        """Each layer in turn, under a progress bar."""
        for index in progress(range(self.architecture.layers), description, unit="layer"):
            yield self.layer(index)

    def _views(self, layer: DecoderLayer) -> dict[str, Tensor]:
        turned, read = self.architecture.family.inputs_first, self._checkpoint.read
        return {
            name: read(layer.prefix + name, *shape[::-1]).t() if turned else read(layer.prefix + name, *shape)
            for name, shape in layer.shapes().items()
        }


def dense_parts(layer: DecoderLayer) -> tuple[SelfAttention, DenseMlp]:
    """The methods assume that every token passes through every matrix."""
    for part, kind in (layer.attention, SelfAttention), (layer.mlp, DenseMlp):
        if not isinstance(part, kind):
            raise ExportError(f"Upwell cannot compress or compare layers with {type(part).__name__}.")
    return layer.attention, cast(DenseMlp, layer.mlp)


def linear_shapes(model: Architecture) -> dict[str, tuple[int, int]]:
    return DecoderLayer(model, 0).matrices()


def _float_checkpoint(name: str) -> Path:
    remedy = "Start from the model's float32, float16 or bfloat16 checkpoint."
    if name.lower().endswith(".gguf") or (folder := fetch_checkpoint(name)).is_file():
        raise ExportError(f"{name} is a GGUF file. {remedy}")
    if quantization_settings(folder):
        raise ExportError(f"{name} is quantised already. {remedy}")
    return folder
