"""OLMo 2 and 3: norms after each part and none before, and Q and K normed over all their heads at once."""

from dataclasses import replace

import torch
from torch import Tensor

from upwell_engine.kernels.interface import Batch
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.families.llama import LLAMA
from upwell_engine.models.layers import DecoderLayer, Norm, SelfAttention
from upwell_engine.models.linear import ColumnParallelLinear, Width
from upwell_engine.models.part import Part


class NormedProjection(Part):
    def __init__(self, model: Architecture, name: str, width: Width) -> None:
        self._width = width
        self.linear = ColumnParallelLinear((f"{name}_proj",), [width], model.hidden_size, model.qkv_bias)
        self.norm = Norm(model, f"{name}_norm", width.per_rank())

    def __call__(self, x: Tensor) -> Tensor:
        group, width, own = self.group, self._width, self.linear(x)
        if group.size == 1:
            return self.norm.of(own)
        # The norm needs the other ranks' heads, and only one of any copies.
        shares = group.join_columns(own, own.shape[1] * group.size).chunk(group.size, dim=1)
        whole = torch.cat(shares[:: max(1, group.size // width.count)], dim=1)
        return self.norm.of(whole).narrow(1, width.first(group), own.shape[1])


class WholeNormAttention(SelfAttention):
    def __init__(self, model: Architecture, index: int) -> None:
        super().__init__(model, index, ("self_attn.v_proj",), "self_attn.o_proj")
        self.query = NormedProjection(model, "self_attn.q", self.queries)
        self.key = NormedProjection(model, "self_attn.k", self.keys)
        self.qkv = ColumnParallelLinear(self.qkv.names, [self.keys], model.hidden_size, model.qkv_bias)

    def mix(self, x: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        join = self.kernels.join
        return self.attend(join(self.query(x), join(self.key(x), self.qkv(x), False), False), batch, pages)


class PostNormLayer(DecoderLayer):
    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, pages: Tensor, embedded: Tensor
    ) -> tuple[Tensor, None]:
        mixed = self.attention.output(self.needed_rows(self.attention.mix(x, batch, pages), batch))
        x = self.kernels.add_scale(self.attention_norm.of(mixed), self.needed_rows(x, batch))
        return self.kernels.add_scale(self.mlp_norm.of(self.mlp(x)), x), None


OLMO2 = replace(
    LLAMA,
    block=PostNormLayer,
    attention=WholeNormAttention,
    attention_norm="post_attention_layernorm",
    mlp_norm="post_feedforward_layernorm",
)
FAMILIES = {"olmo2": OLMO2, "olmo3": OLMO2}
