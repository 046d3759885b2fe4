"""Llama, and the families that differ from it in a detail or two."""

from dataclasses import replace
from functools import partial
from typing import Any

from upwell_engine.errors import NotNative
from upwell_engine.models.architecture import Family
from upwell_engine.models.fields import common_fields
from upwell_engine.models.layers import DecoderLayer, DenseMlp, SelfAttention


def _llama_fields(config: Any) -> dict[str, Any]:
    fields = common_fields(config)
    # transformers' Llama has no window, though its cache has.
    if any(fields["windows"]):
        raise NotNative.option("sliding_window", config.sliding_window)
    return fields


def _qwen2_fields(config: Any) -> dict[str, Any]:
    return common_fields(config) | {"qkv_bias": True, "attention_out_bias": False}


def _smollm3_fields(config: Any) -> dict[str, Any]:
    fields = common_fields(config)
    # Despite its name, the list has 1 where a layer has the rope.
    ropes = zip(fields["ropes"], config.no_rope_layers, strict=False)
    return fields | {"ropes": tuple(rope if has_rope else None for rope, has_rope in ropes)}


LLAMA_ATTENTION = partial(
    SelfAttention, qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), output="self_attn.o_proj"
)
LLAMA = Family(
    fields=common_fields,
    root="model.",
    tokens="embed_tokens",
    positions=None,
    layer="layers.{}.",
    block=DecoderLayer,
    attention_norm="input_layernorm",
    attention=LLAMA_ATTENTION,
    mlp_norm="post_attention_layernorm",
    mlp=partial(DenseMlp, up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj"),
    final_norm="norm",
)
QWEN3 = replace(LLAMA, attention=partial(LLAMA_ATTENTION, norms=("self_attn.q_norm", "self_attn.k_norm")))
PHI3 = replace(
    LLAMA,
    attention=partial(LLAMA_ATTENTION, qkv=("self_attn.qkv_proj",)),
    mlp=partial(DenseMlp, up=("mlp.gate_up_proj",), down="mlp.down_proj", fused=True),
    options=("partial_rotary_factor",),
)
FAMILIES = {
    "llama": replace(LLAMA, fields=_llama_fields),
    "ministral": LLAMA,
    "mistral": LLAMA,
    "phi3": PHI3,
    "qwen2": replace(LLAMA, fields=_qwen2_fields),
    "qwen3": QWEN3,
    "smollm3": replace(LLAMA, fields=_smollm3_fields),
}
