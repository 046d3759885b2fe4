"""Moves a checkpoint's tensors into the form that the kernels want, a matrix at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.checkpoints.checkpoint import Checkpoint
from upwell_engine.kernels.interface import Activation, Kernels, Norm, Packed
from upwell_engine.kernels.memory import zeros_on_demand
from upwell_engine.kernels.quantization import Matrix, Quantized, stack
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.shards import split_model
from upwell_engine.parallel.group import ALONE, Group

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Joined:
    """Projections that cannot be one matrix, because they are quantised in different ways."""

    left: Packed
    right: Packed
    multiply: bool


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Norm
    qkv: Packed
    query_norm: Norm | None
    key_norm: Norm | None
    attention_out: Packed
    mlp_norm: Norm
    mlp_in: Packed
    mlp_out: Packed


@dataclass(frozen=True)
class Weights:
    tokens: Packed
    positions: Packed | None
    layers: list[LayerWeights]
    final_norm: Norm
    head: Packed


class Width(NamedTuple):
    whole: int
    own: int
    """How much of it one rank holds."""


class WeightLoader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Architecture,
        kernels: Kernels,
        dtype: torch.dtype,
        group: Group = ALONE,
    ) -> None:
        """Tensors are views of mapped files, so a rank copies only the part that it keeps."""
        self._group, self._part = group, split_model(model, group.size)
        self._checkpoint, self._model, self._kernels, self._dtype = checkpoint, model, kernels, dtype

    def load(self) -> Weights:
        model, family = self._model, self._model.family
        # The largest matrices go first, while there is the most room for their file and packed forms.
        tokens, head = self._tokens_and_head()
        positions = None
        if family.positions:
            positions = self._kernels.pack_embedding(self._table(f"{family.positions}.weight", model.context))
        layers = [self._layer(family.layer.format(index)) for index in range(model.layers)]
        final_norm = self._norm(family.final_norm, model.hidden_size)
        self._checkpoint.refuse_unread()
        return Weights(tokens, positions, layers, final_norm, head)

    def _table(self, name: str, rows: int) -> Tensor:
        return self._checkpoint.read(name, rows, self._model.hidden_size).to(self._dtype)

    def _tokens_and_head(self) -> tuple[Packed, Packed]:
        kernels, rows, name = self._kernels, self._model.vocab_size, f"{self._model.family.tokens}.weight"
        tied = self._model.tied_head
        if tied and HEAD in self._checkpoint:
            # As in transformers, a head that was saved with other values outranks the config.
            tied = torch.equal(self._table(HEAD, rows), self._table(name, rows))
        table = self._own_vocabulary(name if tied else HEAD)
        head = kernels.pack_head(table, self._model.family.head_bears_int8)
        if not tied:
            del table
            table = self._own_vocabulary(name)
        return kernels.pack_embedding(table, head if tied else None), head

    def _own_vocabulary(self, name: str) -> Matrix:
        rows, model = self._part.vocab_size, self._model
        table = self._checkpoint.matrix(name, model.vocab_size, model.hidden_size)
        start = min(self._group.rank * rows, model.vocab_size)
        own = self._cast(table.narrow(0, start, min(rows, model.vocab_size - start)))
        if own.shape[0] == rows:
            return own
        return stack([own], rows) if isinstance(own, Quantized) else F.pad(own, (0, 0, 0, rows - len(own)))

    def _layer(self, prefix: str) -> LayerWeights:
        model, part, family, hidden = self._model, self._part, self._model.family, self._model.hidden_size
        queries = Width(model.heads * model.head_dim, part.heads * model.head_dim)
        keys = Width(model.kv_heads * model.head_dim, part.kv_heads * model.head_dim)
        mlp = Width(model.mlp_size, part.mlp_size)
        query_norm = key_norm = None
        if family.query_key_norms:
            query_norm, key_norm = (
                self._norm(prefix + name, model.head_dim) for name in family.query_key_norms
            )
        return LayerWeights(
            attention_norm=self._norm(prefix + family.attention_norm, hidden),
            qkv=self._spreading(prefix, family.qkv, [queries, keys, keys], model.qkv_bias),
            query_norm=query_norm,
            key_norm=key_norm,
            attention_out=self._collecting(prefix + family.attention_out, queries, model.attention_out_bias),
            mlp_norm=self._norm(prefix + family.mlp_norm, hidden),
            mlp_in=self._spreading(
                prefix,
                family.mlp_in,
                [mlp] * len(family.mlp_in),
                model.mlp_bias,
                activation=model.activation,
                gated=len(family.mlp_in) == 2,
            ),
            mlp_out=self._collecting(prefix + family.mlp_out, mlp, model.mlp_bias),
        )

    def _norm(self, name: str, size: int) -> Norm:
        def vector(kind: str) -> Tensor:
            return self._checkpoint.read(f"{name}.{kind}", size).to(
                self._kernels.device, torch.float32, copy=True
            )

        bias = vector("bias") if self._model.family.norms_have_bias else None
        return Norm(vector("weight"), bias, self._model.norm_eps)

    def _spreading(
        self, prefix: str, names: tuple[str, ...], widths: list[Width], has_bias: bool, **epilogue: Any
    ) -> Packed:
        """Projections of the hidden state, joined into one. A rank keeps some of each one's outputs."""
        sizes = [width.whole for width in widths]
        stored = list(zip(names, sizes if len(names) > 1 else [sum(sizes)], strict=True))

        def own_parts(tensors: list[Any]) -> list[Any]:
            if len(tensors) == 1 == self._group.size:
                return tensors
            if len(tensors) == 1:
                tensors = [tensors[0].narrow(0, sum(sizes[:i]), size) for i, size in enumerate(sizes)]
            return [self._own(each, 0, width) for each, width in zip(tensors, widths, strict=True)]

        hidden, read = self._model.hidden_size, self._checkpoint.read
        weights = own_parts([self._matrix(f"{prefix}{name}.weight", rows, hidden) for name, rows in stored])
        biases = own_parts([read(f"{prefix}{name}.bias", rows) for name, rows in stored]) if has_bias else []
        return self._pack_together(weights, biases, **epilogue)

    def _pack_together(
        self,
        weights: list[Matrix],
        biases: list[Tensor],
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Packed:
        if all(_can_stack(weights[0], other) for other in weights[1:]):
            weight, bias = self._cast(_stacked(weights)), _stacked(biases) if biases else None
            return self._kernels.pack_linear(weight, bias, activation=activation, gated=gated)
        left = self._pack_together(weights[:-1], biases[:-1], activation)
        return Joined(left, self._pack_together(weights[-1:], biases[-1:]), multiply=gated)

    def _collecting(self, name: str, inputs: Width, has_bias: bool) -> Packed:
        """A projection to the hidden state. A rank keeps some inputs, and the ranks' results are summed."""
        hidden = self._model.hidden_size
        weight = self._matrix(f"{name}.weight", hidden, inputs.whole)
        if isinstance(weight, Quantized) and not weight.can_split_inputs(inputs.own):
            how = f"codes to {str(self._dtype).removeprefix('torch.')}, since ranks cannot share their groups"
            self._checkpoint.converted(name, how, weight.nbytes, hidden * inputs.whole * self._dtype.itemsize)
            weight = weight.dense()
        bias = self._checkpoint.read(f"{name}.bias", hidden) if has_bias else None
        own = self._cast(self._own(weight, 1, inputs))
        return self._kernels.pack_linear(own, bias if self._group.rank == 0 else None)

    def _own(self, matrix: Matrix, dimension: int, width: Width) -> Matrix:
        piece = self._group.rank * (width.whole // width.own) // self._group.size
        return matrix.narrow(dimension, piece * width.own, width.own)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self._checkpoint.matrix(name, outputs, inputs, self._model.family.inputs_first)

    def _cast(self, matrix: Matrix) -> Matrix:
        return matrix if isinstance(matrix, Quantized) else matrix.to(self._dtype)


def _can_stack(top: Matrix, bottom: Matrix) -> bool:
    if isinstance(top, Quantized) and isinstance(bottom, Quantized):
        return top.can_stack_on(bottom)
    return isinstance(top, Tensor) and isinstance(bottom, Tensor)


def _stacked(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    rows = sum(part.shape[0] for part in parts)
    if isinstance(parts[0], Quantized):
        return stack(parts, rows)
    # Off the heap, where each layer's passing copy would leave a hole that stays resident.
    return torch.cat(parts, out=zeros_on_demand((rows, *parts[0].shape[1:]), parts[0].dtype, parts[0].device))
