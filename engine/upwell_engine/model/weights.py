"""Moves a checkpoint's tensors into the form that the kernels want, a matrix at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from upwell_engine.kernels.interface import Kernels, Norm, Packed
from upwell_engine.model.architecture import Architecture
from upwell_engine.model.checkpoint import Checkpoint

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


class WeightLoader:
    def __init__(
        self, checkpoint: Checkpoint, model: Architecture, kernels: Kernels, dtype: torch.dtype
    ) -> None:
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
        head = kernels.pack_head(self._table(name if tied else HEAD, rows))
        return kernels.pack_embedding(self._table(name, rows), head if tied else None), head

    def _layer(self, prefix: str) -> LayerWeights:
        model, family = self._model, self._model.family
        hidden, queries, keys = (
            model.hidden_size,
            model.heads * model.head_dim,
            model.kv_heads * model.head_dim,
        )
        query_norm = key_norm = None
        if family.query_key_norms:
            query_norm, key_norm = (
                self._norm(prefix + name, model.head_dim) for name in family.query_key_norms
            )
        return LayerWeights(
            attention_norm=self._norm(prefix + family.attention_norm, hidden),
            qkv=self._linear(prefix, family.qkv, hidden, [queries, keys, keys], model.qkv_bias),
            query_norm=query_norm,
            key_norm=key_norm,
            attention_out=self._linear(
                prefix, (family.attention_out,), queries, [hidden], model.attention_out_bias
            ),
            mlp_norm=self._norm(prefix + family.mlp_norm, hidden),
            mlp_in=self._linear(
                prefix,
                family.mlp_in,
                hidden,
                [model.mlp_size] * len(family.mlp_in),
                model.mlp_bias,
                activation=model.activation,
                gated=len(family.mlp_in) == 2,
            ),
            mlp_out=self._linear(prefix, (family.mlp_out,), model.mlp_size, [hidden], model.mlp_bias),
        )

    def _norm(self, name: str, size: int) -> Norm:
        def vector(kind: str) -> Tensor:
            return self._checkpoint.read(f"{name}.{kind}", size).to(
                self._kernels.device, torch.float32, copy=True
            )

        bias = vector("bias") if self._model.family.norms_have_bias else None
        return Norm(vector("weight"), bias, self._model.norm_eps)

    def _linear(
        self,
        prefix: str,
        names: tuple[str, ...],
        inputs: int,
        outputs: list[int],
        has_bias: bool,
        **epilogue: Any,
    ) -> Packed:
        """Joins projections of `outputs` rows each, which the checkpoint holds apart or already joined."""
        stored = list(zip(names, outputs if len(names) > 1 else [sum(outputs)], strict=True))
        weight = _joined([self._matrix(f"{prefix}{name}.weight", rows, inputs) for name, rows in stored])
        bias = None
        if has_bias:
            bias = _joined([self._checkpoint.read(f"{prefix}{name}.bias", rows) for name, rows in stored])
        return self._kernels.pack_linear(weight.to(self._dtype), bias, **epilogue)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Tensor:
        if self._model.family.inputs_first:
            return self._checkpoint.read(name, inputs, outputs).T
        return self._checkpoint.read(name, outputs, inputs)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
