"""Gated DeltaNet: linear attention, whose cache is one state for a sequence and not keys for each token."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from upwell_engine.kernels.interface import Batch, DeltaRule, DeltaShape
from upwell_engine.kernels.quantization import dense
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.fused import unfused
from upwell_engine.models.layers import Norm
from upwell_engine.models.linear import ColumnParallelLinear, RowParallelLinear, Width
from upwell_engine.models.part import Part, WeightLoader
from upwell_engine.models.protocol import StateSpec

PROJECTION = "linear_attn.in_proj_"


class GatedDeltaNet(Part):
    def __init__(self, model: Architecture) -> None:
        config, self._hidden = model.config, model.hidden_size
        self._taps = config.linear_conv_kernel_dim
        keys = Width(
            config.linear_num_key_heads, "linear key heads", config.linear_key_head_dim, replicable=True
        )
        values = Width(config.linear_num_value_heads, "linear value heads", config.linear_value_head_dim)
        self._keys, self._values, self._heads = keys, values, replace(values, size=1)
        names = tuple(PROJECTION + each for each in "qkvz")
        self.qkvz = ColumnParallelLinear(names, [keys, keys, values, values], self._hidden, False)
        self.norm = Norm(replace(model, norm_offset=0), "linear_attn.norm", values.size)
        self.output = RowParallelLinear("linear_attn.out_proj", values, self._hidden, False)

    def delta_shape(self, ranks: int) -> DeltaShape:
        keys, values = self._keys, self._values
        heads = keys.per_rank(ranks) // keys.size, self._heads.per_rank(ranks)
        return DeltaShape(*heads, keys.size, values.size, self._taps)

    def cache_spec(self, ranks: int) -> StateSpec:
        return StateSpec(self.delta_shape(ranks).state_size)

    def load(self, loader: WeightLoader) -> None:
        loader = self._unfused(loader)
        super().load(loader)
        heads = self._heads.count
        # Never quantised: they are a few rows, and an error in a decay compounds over the tokens.
        gates = [self._own(dense(loader.matrix(PROJECTION + each, heads, self._hidden))) for each in "ba"]
        self._gates = self.kernels.pack_head(
            torch.cat([each.to(loader.dtype) for each in gates]), quantize=False
        )
        pieces = [loader.piece(PROJECTION + each, heads, self._hidden) for each in "ba"]
        self._gate_adapters = self.adapters.add([self._heads.shard(each, 0, self.group) for each in pieces])
        widths = self.qkvz.widths[:3]
        sizes = [width.per_rank() for width in widths]
        stored = loader.read("linear_attn.conv1d.weight", sum(sizes), 1, self._taps)[:, 0].split(sizes)
        convolution = torch.cat([self._own(*pair) for pair in zip(stored, widths, strict=True)]).T
        rates, biases = (
            self._own(loader.read(f"linear_attn.{each}", heads)) for each in ("A_log", "dt_bias")
        )
        convolution, rates, biases = (
            each.to(self.kernels.device, torch.float32, copy=True).contiguous()
            for each in (convolution, rates.float().exp(), biases)
        )
        shape = self.delta_shape(self.group.size)
        self._over = partial(DeltaRule, shape, convolution, rates, biases, self.norm.packed)

    def _own(self, rows: Tensor, width: Width | None = None) -> Tensor:
        return dense((width or self._heads).shard(rows, 0, self.group))

    def _unfused(self, loader: WeightLoader) -> WeightLoader:
        """Qwen3.5 joins Q, K and V end to end. Qwen3-Next interleaves them with Z, and B with A."""
        keys, values, heads = self._keys.per_rank(), self._values.per_rank(), self._heads.count
        sizes = {"q": keys, "k": keys, "v": values, "z": values, "b": heads, "a": heads}
        for fused, groups in ("qkv", 1), ("qkvz", self._keys.count), ("ba", self._keys.count):
            if f"{loader.prefix}{PROJECTION}{fused}.weight" in loader.checkpoint:
                parts = {PROJECTION + each: sizes[each] for each in fused}
                loader = unfused(loader, PROJECTION + fused, parts, self._hidden, groups)
        return loader

    def mix(self, x: Tensor, batch: Batch, states: Tensor) -> Tensor:
        gates = self.kernels.linear(x, self._gates, self.adapters.at(self._gate_adapters))
        return self.kernels.delta_rule(self.qkvz(x), gates, self._over(states), batch)
