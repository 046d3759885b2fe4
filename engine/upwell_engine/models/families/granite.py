"""Granite: Llama with four multipliers. Granite 4 is here only where it has no Mamba layer or expert."""

from dataclasses import replace
from functools import partial
from typing import Any

from upwell_engine.models.families.llama import LLAMA
from upwell_engine.models.fields import common_fields
from upwell_engine.models.layers import DenseMlp


def _fields(config: Any) -> dict[str, Any]:
    return common_fields(config) | {
        "attention_scales": (config.attention_multiplier,) * config.num_hidden_layers,
        "embedding_scale": config.embedding_multiplier,
        # Instead of multiplying each part's output, divide what it is added to.
        "residual_scale": 1 / config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


def _granite4_fields(config: Any) -> dict[str, Any]:
    ropes = {} if config.position_embedding_type == "rope" else {"ropes": (None,) * config.num_hidden_layers}
    return _fields(config) | ropes | {"mlp_size": config.shared_intermediate_size}


GRANITE = replace(
    LLAMA,
    fields=_fields,
    options=("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"),
)
FAMILIES = {
    "granite": GRANITE,
    "granitemoehybrid": replace(
        GRANITE,
        fields=_granite4_fields,
        mlp=partial(DenseMlp, up=("shared_mlp.input_linear",), down="shared_mlp.output_linear", fused=True),
    ),
}
