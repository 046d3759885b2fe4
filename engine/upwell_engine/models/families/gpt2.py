"""GPT-2: learned positions, layer norms, and matrices that are stored turned."""

from functools import partial
from typing import Any

from upwell_engine.models.architecture import Family
from upwell_engine.models.fields import read_activation
from upwell_engine.models.layers import DecoderLayer, DenseMlp, SelfAttention


def _fields(config: Any) -> dict[str, Any]:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    depths = range(1, config.n_layer + 1)
    return {
        "mlp_size": config.n_inner or 4 * config.n_embd,
        "kv_heads": config.n_head,
        "head_dim": head_dim,
        "activation": read_activation(config, "activation_function"),
        "norm_eps": config.layer_norm_epsilon,
        "qkv_bias": True,
        "attention_out_bias": True,
        "mlp_bias": True,
        "windows": (None,) * config.n_layer,
        "attention_scales": tuple(
            scale / d if config.scale_attn_by_inverse_layer_idx else scale for d in depths
        ),
        "ropes": (None,) * config.n_layer,
    }


GPT2 = Family(
    fields=_fields,
    root="transformer.",
    tokens="wte",
    positions="wpe",
    layer="h.{}.",
    block=DecoderLayer,
    attention_norm="ln_1",
    attention=partial(SelfAttention, qkv=("attn.c_attn",), output="attn.c_proj"),
    mlp_norm="ln_2",
    mlp=partial(DenseMlp, up=("mlp.c_fc",), down="mlp.c_proj"),
    final_norm="ln_f",
    norms_have_bias=True,
    inputs_first=True,
    head_bears_int8=False,
)
FAMILIES = {"gpt2": GPT2}
