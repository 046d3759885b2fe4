"""Moves a checkpoint's tensors into the form that the kernels want, a matrix at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.kernels.interface import Kernels, Norm, Packed
from upwell_engine.kernels.memory import zeros_on_demand
from upwell_engine.model.architecture import Architecture
from upwell_engine.model.checkpoint import Checkpoint
from upwell_engine.parallel.group import ALONE, Group
from upwell_engine.parallel.shards import split_model

HEAD = "lm_head.weight"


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
        head = kernels.pack_head(self._own_vocabulary(name if tied else HEAD))
        return kernels.pack_embedding(self._own_vocabulary(name), head if tied else None), head

    def _own_vocabulary(self, name: str) -> Tensor:
        rows, model = self._part.vocab_size, self._model
        table = self._checkpoint.read(name, model.vocab_size, model.hidden_size)
        own = table[self._group.rank * rows :][:rows].to(self._dtype)
        return own if len(own) == rows else F.pad(own, (0, 0, 0, rows - len(own)))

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
        sizes, hidden = [width.whole for width in widths], self._model.hidden_size
        stored = list(zip(names, sizes if len(names) > 1 else [sum(sizes)], strict=True))

        def joined(tensors: list[Tensor]) -> Tensor:
            if len(tensors) == 1 == self._group.size:
                return tensors[0]
            apart = tensors if len(tensors) > 1 else tensors[0].split_with_sizes(sizes)
            parts = [self._own(each, 0, width) for each, width in zip(apart, widths, strict=True)]
            # Off the heap, where each layer's passing copy would leave a hole that stays resident.
            whole = zeros_on_demand(
                (sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype, parts[0].device
            )
            return torch.cat(parts, out=whole)

        weight = joined([self._matrix(f"{prefix}{name}.weight", rows, hidden) for name, rows in stored])
        bias = None
        if has_bias:
            bias = joined([self._checkpoint.read(f"{prefix}{name}.bias", rows) for name, rows in stored])
        return self._kernels.pack_linear(weight.to(self._dtype), bias, **epilogue)

    def _collecting(self, name: str, inputs: Width, has_bias: bool) -> Packed:
        """A projection to the hidden state. A rank keeps some inputs, and the ranks' results are summed."""
        hidden = self._model.hidden_size
        weight = self._own(self._matrix(f"{name}.weight", hidden, inputs.whole), 1, inputs)
        bias = self._checkpoint.read(f"{name}.bias", hidden) if has_bias else None
        return self._kernels.pack_linear(weight.to(self._dtype), bias if self._group.rank == 0 else None)

    def _own(self, tensor: Tensor, dimension: int, width: Width) -> Tensor:
        piece = self._group.rank * (width.whole // width.own) // self._group.size
        return tensor.narrow(dimension, piece * width.own, width.own)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Tensor:
        if self._model.family.inputs_first:
            return self._checkpoint.read(name, inputs, outputs).T
        return self._checkpoint.read(name, outputs, inputs)
