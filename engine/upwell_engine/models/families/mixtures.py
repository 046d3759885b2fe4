"""The families whose MLPs are mixtures of experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from upwell_engine.kernels.interface import Mixture
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.experts import Experts, Projections, Router, SharedExpert, SparseMlp
from upwell_engine.models.families.llama import LLAMA, LLAMA_ATTENTION, QWEN3
from upwell_engine.models.fields import common_fields

# transformers reads either spelling of the count.
OPTIONS = ("num_experts", "num_local_experts")


def qwen_mlp(model: Architecture, index: int) -> Any:
    """That of every Qwen with experts. Their configs say which layers have them, and if one is shared."""
    config, hidden = model.config, model.hidden_size
    is_dense = index in (getattr(config, "mlp_only_layers", None) or ())
    if is_dense or not config.num_experts or (index + 1) % getattr(config, "decoder_sparse_step", 1):
        return LLAMA.mlp(model, index)
    # These normalise whatever their configs say.
    normalize = model.name.startswith(("qwen3_5", "qwen3_vl")) or config.norm_topk_prob
    mixture = Mixture(config.num_experts, config.num_experts_per_tok, model.activation, normalize)
    experts, rows = (
        Experts("experts", mixture, hidden, config.moe_intermediate_size),
        {"gate": mixture.experts},
    )
    if model.name in ("qwen3_moe", "qwen3_vl_moe_text"):
        return SparseMlp(("mlp",), Router(rows, hidden), experts)
    shared = SharedExpert("shared_expert", mixture, hidden, config.shared_expert_intermediate_size)
    return SparseMlp(("mlp",), Router(rows | {"shared_expert_gate": 1}, hidden), experts, shared)


def _mixtral_mlp(model: Architecture, index: int) -> SparseMlp:
    config, hidden = model.config, model.hidden_size
    mixture = Mixture(config.num_local_experts, config.num_experts_per_tok, model.activation)
    experts = Experts("experts", mixture, hidden, model.mlp_size, Projections("w1", "w3", "w2"))
    return SparseMlp(("block_sparse_moe", "mlp"), Router({"gate": mixture.experts}, hidden), experts)


def _gpt_oss_mlp(model: Architecture, index: int) -> SparseMlp:
    config, hidden = model.config, model.hidden_size
    # Older versions of transformers have these two in the model's code.
    clamp = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    mixture = Mixture(config.num_local_experts, config.num_experts_per_tok, model.activation, clamp=clamp)
    experts = Experts(
        "experts", mixture, hidden, model.mlp_size, bias=True, interleaved=True, router_bias="router.bias"
    )
    return SparseMlp(("mlp",), Router({"router": mixture.experts}, hidden), experts)


def _qwen2_fields(config: Any) -> dict[str, Any]:
    return common_fields(config) | {"qkv_bias": config.qkv_bias, "attention_out_bias": False}


GPT_OSS_ATTENTION = partial(LLAMA_ATTENTION, sinks="self_attn.sinks")
FAMILIES = {
    "gpt_oss": replace(LLAMA, attention=GPT_OSS_ATTENTION, mlp=_gpt_oss_mlp, options=OPTIONS),
    "mixtral": replace(LLAMA, mlp=_mixtral_mlp, options=OPTIONS),
    "qwen2_moe": replace(LLAMA, fields=_qwen2_fields, mlp=qwen_mlp, options=OPTIONS),
    "qwen3_moe": replace(QWEN3, mlp=qwen_mlp, options=OPTIONS),
}
