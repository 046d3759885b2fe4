"""A checkpoint that is read one layer at a time, so that the whole model is never in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from upwell_engine.checkpoints.checkpoint import Checkpoint
from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.checkpoints.source import quantization_settings
from upwell_engine.errors import LoadError
from upwell_engine.models.architecture import Architecture, read_architecture, read_json_object
from upwell_engine.text.chat import ChatTokenizer
from upwell_export.compression.progress import progress
from upwell_export.errors import ExportError

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Layer:
    architecture: Architecture
    index: int
    tensors: dict[str, Tensor]
    """Float32 copies, by names such as `mlp.up_proj.weight`. Every matrix is [outputs, inputs]."""

    @property
    def prefix(self) -> str:
        family = self.architecture.family
        return family.root + family.layer.format(self.index)

    def copy(self) -> "Layer":
        return replace(self, tensors={name: tensor.clone() for name, tensor in self.tensors.items()})

    def stored(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors as a checkpoint names them and lays them out."""
        turned = self.architecture.family.inputs_first
        return {
            self.prefix + name: (tensor.t() if turned else tensor).to(dtype)
            for name, tensor in self.tensors.items()
        }


class LayeredModel:
    def __init__(self, name: str) -> None:
        """Checks every tensor's name and shape, so that a bad checkpoint is refused before any work."""
        try:
            self.folder = _float_checkpoint(name)
            self.config = read_json_object(self.folder / "config.json")
            self.architecture = read_architecture(self.folder)
            self.tokenizer = ChatTokenizer(self.folder, None)
            self._checkpoint = Checkpoint(self.folder, self.architecture.family.root)
            self.dtype = next(iter(self.outside_layers().values())).dtype
            for index in range(self.architecture.layers):
                self._views(index)
            self._checkpoint.refuse_unread()
        except LoadError as error:
            raise ExportError(str(error)) from error

    def outside_layers(self) -> dict[str, Tensor]:
        """Views of the embeddings, the final norm and any untied head, as a checkpoint names them."""
        model, family, read = self.architecture, self.architecture.family, self._checkpoint.read
        table = (model.vocab_size, model.hidden_size)
        shapes = {f"{family.tokens}.weight": table} | _norm_shapes(
            model, family.final_norm, model.hidden_size
        )
        if family.positions:
            shapes[f"{family.positions}.weight"] = (model.context, model.hidden_size)
        tensors = {family.root + name: read(name, *shape) for name, shape in shapes.items()}
        if not model.tied_head or HEAD in self._checkpoint:
            head = read(HEAD, *table)
            if not model.tied_head or not torch.equal(head, tensors[f"{family.root}{family.tokens}.weight"]):
                tensors[HEAD] = head
        return tensors

    def layer(self, index: int) -> Layer:
        tensors = {name: torch.empty(view.shape).copy_(view) for name, view in self._views(index).items()}
        layer = Layer(self.architecture, index, tensors)
        for name, tensor in tensors.items():
            if not tensor.sum().isfinite():
                raise ExportError(f"The tensor {layer.prefix}{name} holds NaN or infinity.")
        return layer

    def layers(self, description: str) -> Iterator[Layer]:
        """Each layer in turn, under a progress bar."""
        for index in progress(range(self.architecture.layers), description, unit="layer"):
            yield self.layer(index)

    def _views(self, index: int) -> dict[str, Tensor]:
        family, read = self.architecture.family, self._checkpoint.read
        prefix = family.layer.format(index)
        return {
            name: read(prefix + name, *shape[::-1]).t()
            if family.inputs_first
            else read(prefix + name, *shape)
            for name, shape in _layer_shapes(self.architecture).items()
        }


def linear_shapes(model: Architecture) -> dict[str, tuple[int, int]]:
    """(outputs, inputs) of each linear layer in a layer, by names such as `mlp.up_proj`."""
    family, hidden = model.family, model.hidden_size
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    widths = [queries, keys, keys] if len(family.qkv) == 3 else [queries + 2 * keys]
    return {
        **{name: (width, hidden) for name, width in zip(family.qkv, widths, strict=True)},
        family.attention_out: (hidden, queries),
        **dict.fromkeys(family.mlp_in, (model.mlp_size, hidden)),
        family.mlp_out: (hidden, model.mlp_size),
    }


def _layer_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    family = model.family
    shapes = _norm_shapes(model, family.attention_norm, model.hidden_size)
    shapes |= _norm_shapes(model, family.mlp_norm, model.hidden_size)
    for name in family.query_key_norms or ():
        shapes |= _norm_shapes(model, name, model.head_dim)
    biased = dict.fromkeys(family.qkv, model.qkv_bias) | {family.attention_out: model.attention_out_bias}
    for name, shape in linear_shapes(model).items():
        shapes[f"{name}.weight"] = shape
        if biased.get(name, model.mlp_bias):
            shapes[f"{name}.bias"] = shape[:1]
    return shapes


def _norm_shapes(model: Architecture, name: str, size: int) -> dict[str, tuple[int, ...]]:
    kinds = ("weight", "bias") if model.family.norms_have_bias else ("weight",)
    return {f"{name}.{kind}": (size,) for kind in kinds}


def _float_checkpoint(name: str) -> Path:
    remedy = "Start from the model's float32, float16 or bfloat16 checkpoint."
    if name.lower().endswith(".gguf"):
        raise ExportError(f"{name} is a GGUF file. {remedy}")
    folder = fetch_checkpoint(name)
    if folder.is_file():
        raise ExportError(f"{name} is a GGUF file. {remedy}")
    if quantization_settings(folder):
        raise ExportError(f"{name} is quantised already. {remedy}")
    return folder
