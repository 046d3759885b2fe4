"""Carries calibration text through a model, pausing before each linear layer so that it can be changed.

stream = Stream(model, tokens)
for layer in model.layers("Pruning"):
    for stage in stream.through(layer):
        ...  # Change stage.weights in place. What follows sees the change.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_export.compression.layers import Layer, LayeredModel

TOKENS_AT_ONCE = 1024
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def matmul_dtype() -> torch.dtype:
    """bfloat16 is several times as fast as float32 on processors that have it, and far slower elsewhere."""
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def mean_product(left: Tensor, right: Tensor, shares: Tensor | None = None) -> Tensor:
    """leftᵀ right over the number of rows, in float32. Summing in pieces averages bfloat16's rounding out.

    `shares` is [rows, 1], and scales the rows of both.
    """
    total = torch.zeros(left.shape[1], right.shape[1])
    for start in range(0, len(left), TOKENS_AT_ONCE):
        rows = slice(start, start + TOKENS_AT_ONCE)
        ours, theirs = (each[rows] if shares is None else each[rows] * shares[rows] for each in (left, right))
        total += ours.T.to(theirs.dtype) @ theirs
    return total.div_(len(left))


@dataclass(frozen=True)
class Stage:
    """Linear layers that read the same input: qkv, attention's output, the MLP's input or its output."""

    weights: dict[str, Tensor]
    """The layer's own [outputs, inputs] matrices, by names such as `mlp.up_proj`."""
    inputs: Tensor  # [tokens, inputs]

    def hessian(self) -> Tensor:
        """The mean of x xᵀ."""
        return mean_product(self.inputs, self.inputs)

    def input_norms(self) -> Tensor:
        """Each input's root mean square."""
        squares = [piece.float().square().sum(0) for piece in self.inputs.split(TOKENS_AT_ONCE)]
        return (torch.stack(squares).sum(0) / len(self.inputs)).sqrt()


class Stream:
    def __init__(self, model: LayeredModel, tokens: Tensor) -> None:
        """`tokens` is [samples, length]."""
        self._model, self._length, self._dtype = model.architecture, tokens.shape[1], matmul_dtype()
        family, tables = self._model.family, model.outside_layers()
        hidden = tables[f"{family.root}{family.tokens}.weight"][tokens].float()
        if family.positions:
            hidden += tables[f"{family.root}{family.positions}.weight"][: self._length]
        self.hidden = hidden.flatten(0, 1)
        """The residual stream so far, in float32: [tokens, hidden size]. It changes in place."""
        self._rope = self._model.rope_table(self._length)

    def through(self, layer: Layer) -> Iterator[Stage]:
        """Yields the layer's four stages. Once it is exhausted, `hidden` is the layer's output."""
        family = self._model.family
        halves = [
            (family.attention_norm, family.qkv, self._attend, family.attention_out),
            (family.mlp_norm, family.mlp_in, self._activate, family.mlp_out),
        ]
        rows = max(1, TOKENS_AT_ONCE // self._length) * self._length
        for norm, spreading, mix, collecting in halves:
            inputs = torch.cat([self._norm(layer, norm, piece) for piece in self.hidden.split(rows)])
            yield Stage({name: layer.tensors[f"{name}.weight"] for name in spreading}, inputs)
            joined = self._joined(layer, spreading)
            inputs = torch.cat([mix(layer, F.linear(piece, *joined)) for piece in inputs.split(rows)])
            del joined
            yield Stage({collecting: layer.tensors[f"{collecting}.weight"]}, inputs)
            joined = self._joined(layer, (collecting,))
            for residual, piece in zip(self.hidden.split(rows), inputs.split(rows), strict=True):
                residual += F.linear(piece, *joined)

    def _joined(self, layer: Layer, names: tuple[str, ...]) -> list[Tensor]:
        kinds = [kind for kind in ("weight", "bias") if f"{names[0]}.{kind}" in layer.tensors]
        return [
            torch.cat([layer.tensors[f"{name}.{kind}"].to(self._dtype) for name in names]) for kind in kinds
        ]

    def _norm(self, layer: Layer, name: str, x: Tensor) -> Tensor:
        weight, bias, eps = (
            layer.tensors[f"{name}.weight"],
            layer.tensors.get(f"{name}.bias"),
            self._model.norm_eps,
        )
        if bias is None:
            return F.rms_norm(x.float(), weight.shape, weight, eps).to(self._dtype)
        return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(self._dtype)

    def _attend(self, layer: Layer, qkv: Tensor) -> Tensor:
        model, length = self._model, self._length
        heads = qkv.view(-1, length, model.heads + 2 * model.kv_heads, model.head_dim).transpose(1, 2)
        queries, keys, values = heads.split_with_sizes([model.heads, model.kv_heads, model.kv_heads], dim=1)
        if norms := model.family.query_key_norms:
            queries, keys = self._norm(layer, norms[0], queries), self._norm(layer, norms[1], keys)
        window, visible = model.windows[layer.index], None
        if window and window < length:
            visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        mixed = F.scaled_dot_product_attention(
            self._rotate(queries),
            self._rotate(keys),
            values,
            attn_mask=visible,
            is_causal=visible is None,
            scale=model.attention_scales[layer.index],
            enable_gqa=True,
        )
        return mixed.transpose(1, 2).reshape(len(qkv), -1)

    def _rotate(self, heads: Tensor) -> Tensor:
        if self._rope is None:
            return heads
        (cos, sin), (first, second) = self._rope.chunk(2, dim=-1), heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)

    def _activate(self, layer: Layer, projected: Tensor) -> Tensor:
        activation = ACTIVATIONS[self._model.activation]
        if len(self._model.family.mlp_in) == 1:
            return activation(projected)
        gate, gated = projected.chunk(2, dim=1)
        return activation(gate) * gated
