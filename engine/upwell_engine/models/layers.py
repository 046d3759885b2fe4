"""A decoder layer, and the norms, attention and MLPs that families compose it of."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from upwell_engine.kernels import interface
from upwell_engine.kernels.interface import Batch, HeadShape
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.linear import ColumnParallelLinear, Linear, RowParallelLinear, Width
from upwell_engine.models.part import Part, WeightLoader
from upwell_engine.models.protocol import CacheSpec
from upwell_engine.models.vision.rows import ImageBatch


class Norm(Part):
    def __init__(self, model: Architecture, name: str, size: int | None = None, gain: float = 1.0) -> None:
        """With no `size`, it is the hidden state's."""
        self.name, self._size, self._offset, self._gain = (
            name,
            size or model.hidden_size,
            model.norm_offset,
            gain,
        )
        self._eps = model.norm_eps * (1 if size else model.residual_scale**2)
        self._kinds = ("weight", "bias") if model.family.norms_have_bias else ("weight",)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}.{kind}": (self._size,) for kind in self._kinds}

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        stored = (loader.read(name, self._size) for name in self.shapes())
        weight, *bias = (each.to(self.kernels.device, torch.float32, copy=True) for each in stored)
        self.packed = interface.Norm(
            (weight + self._offset) * self._gain, bias[0] if bias else None, self._eps
        )

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.kernels.add_norm(x, residual, self.packed)

    def of(self, x: Tensor) -> Tensor:
        return self(x, None)[0]


class SelfAttention(Part):
    cache_scales = (1.0, 1.0)

    def __init__(
        self,
        model: Architecture,
        index: int,
        qkv: tuple[str, ...],
        output: str,
        norms: tuple[str, ...] = (),
        sinks: str | None = None,
        norms_values: bool = False,
        stores: bool = True,
    ) -> None:
        """`norms` are those of each query and key head. Unless it `stores`, it has only queries."""
        self._model, self._index, self._sinks = model, index, sinks
        self._norms_values, self._stores = norms_values, stores
        self._is_two_way = bool(model.vision and index in model.vision.two_way)
        self.queries = Width(model.heads, "heads", model.head_dim)
        self.keys = Width(model.kv_heads, "KV heads", model.head_dim, replicable=True)
        self.norms = [Norm(model, name, model.head_dim) for name in norms]
        widths = [self.queries, self.keys, self.keys] if stores else [self.queries]
        self.qkv = ColumnParallelLinear(qkv, widths, model.hidden_size, model.qkv_bias)
        self.output = RowParallelLinear(output, self.queries, model.hidden_size, model.attention_out_bias)

    def head_shape(self, ranks: int) -> HeadShape:
        size, rope = self._model.head_dim, self._model.ropes[self._index]
        return HeadShape(
            self.queries.per_rank(ranks) // size,
            self.keys.per_rank(ranks) // size,
            size,
            has_rope=rope is not None,
            has_norms=bool(self.norms),
            unturned=size - 2 * len(rope.frequencies) if rope else 0,
            has_value_norm=self._norms_values,
            has_softcap=bool(self._model.attention_softcap),
            has_sinks=bool(self._sinks),
            has_horizons=self._is_two_way,
        )

    def cache_spec(self, ranks: int) -> CacheSpec:
        return CacheSpec(
            self.head_shape(ranks).kv_heads, self._model.head_dim, self._model.windows[self._index]
        )

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        model, index, (heads, kv_heads, size, *_) = self._model, self._index, self.head_shape(self.group.size)
        scale, window, rope = model.attention_scales[index], model.windows[index], self._rope(loader)
        query, key, *_ = [norm.packed for norm in self.norms] + [None, None]
        ones = torch.ones(size, device=self.kernels.device)
        self._over = partial(
            interface.Attention,
            *(heads, kv_heads, size, scale, window, rope, query, key),
            value_norm=interface.Norm(ones, None, model.norm_eps) if self._norms_values else None,
            softcap=model.attention_softcap,
            sinks=self._own_sinks(loader),
            stores=self._stores,
        )

    def _own_sinks(self, loader: WeightLoader) -> Tensor | None:
        if self._sinks is None:
            return None
        own = loader.read(self._sinks, self._model.heads).chunk(self.group.size)[self.group.rank]
        return own.to(self.kernels.device, torch.float32, copy=True)

    def _rope(self, loader: WeightLoader) -> Tensor | None:
        rope = self._model.ropes[self._index]
        if rope and rope not in loader.shared:
            loader.shared[rope] = rope.table(loader.context).to(self.kernels.device)
        return loader.shared.get(rope)

    def mix(self, x: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        """All that joins a token to others. `output` takes the result, and needs no other row."""
        return self.attend(self.qkv(x), batch, pages)

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        attention = self._over(pages, self.cache_scales)
        if isinstance(batch, ImageBatch):
            attention = self._over_images(attention, batch)
        return self.kernels.attend(self.kernels.rope_and_store(qkv, attention, batch), attention, batch)

    def _over_images(self, attention: interface.Attention, batch: ImageBatch) -> interface.Attention:
        rope, table = self._model.ropes[self._index], attention.rope
        if rope and table is not None and batch.axes is not None:
            if rope not in batch.ropes:
                batch.ropes[rope] = rope.rows(table, batch.axes)
            table = batch.ropes[rope]
        return replace(attention, rope=table, horizons=batch.horizons if self._is_two_way else None)


class DenseMlp(Part):
    def __init__(
        self, model: Architecture, index: int, up: tuple[str, ...], down: str, fused: bool = False
    ) -> None:
        """Two names for `up` mean a gate, then what it gates. So does one that is `fused`."""
        width, hidden = Width(model.mlp_size, "MLP channels"), model.hidden_size
        self.up = ColumnParallelLinear(
            up, [width] * (len(up) + fused), hidden, model.mlp_bias, model.activation
        )
        self.down = RowParallelLinear(down, width, hidden, model.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x))


class DecoderLayer(Part):
    def __init__(self, model: Architecture, index: int) -> None:
        family = model.family
        self.cache_index = index
        """Of the layer whose cache it uses. Layers that have none of their own come last."""
        self.prefix, self._inputs_first = family.layer.format(index), family.inputs_first
        self._is_last = index == model.layers - 1
        self.attention_norm = Norm(model, family.attention_norm)
        self.attention = family.attention(model, index)
        self.mlp_norm = Norm(model, family.mlp_norm)
        self.mlp = family.mlp(model, index)

    def matrices(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of each linear layer, by names such as `mlp.up_proj`."""
        return {name: shape for linear in self.find(Linear) for name, shape in linear.matrices.items()}

    def load(self, loader: WeightLoader) -> None:
        super().load(replace(loader, prefix=self.prefix, inputs_first=self._inputs_first))

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, pages: Tensor, embedded: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The hidden state is x + residual, which the next norm adds up. `embedded` is the first layer's."""
        x, residual = self.attention_norm(x, residual)
        x = self.attention.output(self.needed_rows(self.attention.mix(x, batch, pages), batch))
        x, residual = self.mlp_norm(x, self.needed_rows(residual, batch))
        return self.mlp(x), residual

    def needed_rows(self, x: Tensor, batch: Batch) -> Tensor:
        """Once the last layer has written its K and V, only the rows that give logits still matter."""
        if not self._is_last:
            return x
        self.adapters.slots = batch.logit_adapters
        return self.kernels.take_rows(x, batch.logit_rows)
