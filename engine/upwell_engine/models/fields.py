"""Reads the fields of `Architecture` from a config that is spelt as Llama's is, which most are."""

from typing import Any

from upwell_engine.errors import NotNative
from upwell_engine.kernels.interface import Activation
from upwell_engine.models.rope import read_context, read_ropes

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def common_fields(
    config: Any, activation: str = "hidden_act", other_layers: tuple[str, ...] = ()
) -> dict[str, Any]:
    """`other_layers` are the family's `layer_types` besides full and sliding attention."""
    sizes = [_sizes(config.per_layer_config[index]) for index in range(config.num_hidden_layers)]
    attention_bias = getattr(config, "attention_bias", False)
    return sizes[0] | {
        "by_layer": {index: own for index, own in enumerate(sizes) if own != sizes[0]},
        "activation": read_activation(config, activation),
        "norm_eps": config.rms_norm_eps,
        "qkv_bias": attention_bias,
        "attention_out_bias": attention_bias,
        "mlp_bias": getattr(config, "mlp_bias", False),
        "windows": _windows(config, other_layers),
        "attention_scales": tuple(own["head_dim"] ** -0.5 for own in sizes),
        "ropes": read_ropes(config),
    }


def read_activation(config: Any, option: str) -> Activation:
    name = getattr(config, option)
    if name not in ACTIVATIONS:
        raise NotNative.option(option, name, ACTIVATIONS)
    return ACTIVATIONS[name]


def _sizes(config: Any) -> dict[str, Any]:
    if config.num_attention_heads % config.num_key_value_heads:
        raise NotNative.option("num_key_value_heads", config.num_key_value_heads)
    return {
        "mlp_size": getattr(config, "intermediate_size", 0),
        "kv_heads": config.num_key_value_heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
    }


def _windows(config: Any, other_layers: tuple[str, ...]) -> tuple[int | None, ...]:
    by_kind = dict.fromkeys(("full_attention", *other_layers))
    window = getattr(config, "sliding_window", None)
    by_kind["sliding_attention"] = window if window and window < read_context(config) else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        if kind not in by_kind:
            raise NotNative.option("layer_types", kind, by_kind)
    return tuple(by_kind[kind] for kind in kinds)
