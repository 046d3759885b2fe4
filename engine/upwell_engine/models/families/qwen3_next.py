"""Qwen3-Next and Qwen3.5: most layers are Gated DeltaNets, and the rest attend through an output gate."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from upwell_engine.errors import NotNative
from upwell_engine.kernels.interface import Batch
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.delta_net import GatedDeltaNet
from upwell_engine.models.families.llama import LLAMA
from upwell_engine.models.families.mixtures import OPTIONS, qwen_mlp
from upwell_engine.models.fields import common_fields
from upwell_engine.models.fused import unfused
from upwell_engine.models.layers import SelfAttention
from upwell_engine.models.linear import ColumnParallelLinear
from upwell_engine.models.part import WeightLoader

LAYER_TYPES = ("full_attention", "linear_attention")
QUERY, GATE = "self_attn.q_proj.query", "self_attn.q_proj.gate"


class GatedAttention(SelfAttention):
    def __init__(self, model: Architecture, index: int) -> None:
        qkv, norms = (QUERY, "self_attn.k_proj", "self_attn.v_proj"), ("self_attn.q_norm", "self_attn.k_norm")
        super().__init__(model, index, qkv, "self_attn.o_proj", norms)
        self.gate = ColumnParallelLinear((GATE,), self.output.widths, model.hidden_size, model.qkv_bias)

    def load(self, loader: WeightLoader) -> None:
        model, sizes = self._model, dict.fromkeys((QUERY, GATE), self.gate.width(1))
        super().load(unfused(loader, "self_attn.q_proj", sizes, model.hidden_size, model.heads))

    def mix(self, x: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        gates = self.gate(x)
        return self.kernels.sigmoid_gate(super().mix(x, batch, pages), gates)


def _attention(model: Architecture, index: int) -> GatedDeltaNet | GatedAttention:
    is_linear = model.config.layer_types[index] == "linear_attention"
    return GatedDeltaNet(model) if is_linear else GatedAttention(model, index)


def _fields(config: Any) -> dict[str, Any]:
    fields = common_fields(config, other_layers=LAYER_TYPES)
    if others := set(config.layer_types).difference(LAYER_TYPES):
        raise NotNative.option("layer_types", min(others), LAYER_TYPES)
    # It is the convolution's activation too.
    if fields["activation"] != "silu":
        raise NotNative.option("hidden_act", config.hidden_act, ["silu"])
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise NotNative.option("linear_num_key_heads", config.linear_num_key_heads)
    # `mtp` is a head for multi-token prediction, which only drafts.
    return fields | {"norm_offset": 1.0, "mlp_bias": False, "unused": ("mtp.",)}


# Text has one position on all three axes of M-RoPE, which makes it plain rope.
QWEN3_5 = replace(
    LLAMA, fields=_fields, attention=_attention, options=("partial_rotary_factor", "mrope_section")
)
WITH_EXPERTS = replace(QWEN3_5, mlp=qwen_mlp, options=(*QWEN3_5.options, *OPTIONS))
FAMILIES = {"qwen3_5_text": QWEN3_5, "qwen3_5_moe_text": WITH_EXPERTS, "qwen3_next": WITH_EXPERTS}
