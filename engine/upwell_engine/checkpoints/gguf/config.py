"""A GGUF file's metadata as the config.json that its model would have.

What a file leaves unsaid, such as which layers have a window, is what llama.cpp assumes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from upwell_engine.checkpoints.gguf.header import Header
from upwell_engine.checkpoints.gguf.keys import Keys
from upwell_engine.errors import LoadError

Config = dict[str, Any]
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
LONGROPE_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("long", "short")}
# Keys that change what a model computes, each with the value at which it does nothing.
UNSUPPORTED_KEYS: dict[str, Any] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 1,
    "expert_count": 0,
    "expert_gating_func": 1,
    "expert_weights_scale": 1,
    "final_logit_softcapping": 0,
    "logit_scale": 1,
    "pooling_type": 0,
    "residual_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


def read_config(header: Header) -> Config:
    if (kind := header.get("general.type", str, "model")) != "model":
        raise LoadError(f"{header.path} is not a model: its general.type is {kind}")
    if (architecture := header.get("general.architecture", str)) not in ARCHITECTURES:
        raise LoadError(
            f"{header.path} is of the unsupported architecture {architecture}; "
            f"Upwell reads GGUF files of {', '.join(ARCHITECTURES)}"
        )
    if rotated := [key for key in header.metadata if ".hadamard." in key]:
        raise LoadError(f"{header.path} has rotated weights ({rotated[0]}), which Upwell does not support")
    if "token_embd.weight" not in header.tensors:
        raise LoadError(f"{header.path} lacks the tensor token_embd.weight")
    keys, (model_type, *readers) = Keys(header, architecture), ARCHITECTURES[architecture]
    config = {
        "model_type": model_type,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    for read in readers:
        config |= read(keys, config)
    for key in UNSUPPORTED_KEYS.keys() - keys.followed:
        keys.require(key, UNSUPPORTED_KEYS[key])
    if "rope.dimension_count" not in keys.followed and "head_dim" in config:
        keys.require("rope.dimension_count", config["head_dim"])
    return config


def _gpt2(keys: Keys, config: Config) -> Config:
    return {
        "n_layer": keys.layers,
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_head": keys.size("attention.head_count"),
        "n_positions": keys.size("context_length"),
        "layer_norm_epsilon": keys.positive("attention.layer_norm_epsilon"),
    }


def _attention(keys: Keys, config: Config) -> Config:
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden // heads)
    keys.require("attention.value_length", head_dim)
    return {
        "num_hidden_layers": keys.layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads, layer=0),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "attention_bias": "blk.0.attn_output.bias" in keys.header.tensors,
        "rope_parameters": _rope(keys),
    }


def _rope(keys: Keys) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10000.0)}
    factor = keys.unless_zero("rope.scaling.factor") or keys.unless_zero("rope.scale_linear")
    if factor and (kind := keys.get("rope.scaling.type", str, "linear")) != "none":
        rope |= {"rope_type": kind, "factor": factor}
        if kind not in ("linear", "yarn"):
            raise keys.refusal("rope.scaling.type", kind)
    if rope["rope_type"] == "yarn":
        original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
        rope |= {
            "original_max_position_embeddings": original,
            "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", 1.0),
            # gpt-oss was trained so, and its first files have no key to say it.
            "truncate": keys.get("rope.scaling.yarn_truncate", bool, keys.architecture != "gpt-oss"),
        }
    return rope


def _partial_rope(keys: Keys, config: Config) -> Config:
    width = keys.size("rope.dimension_count", config["head_dim"], most=config["head_dim"])
    share = width / config["head_dim"]
    # transformers multiplies back and rounds down.
    share = share if int(share * config["head_dim"]) == width else (width + 0.5) / config["head_dim"]
    return {"rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": share}}


def _mlp(keys: Keys, config: Config) -> Config:
    has_bias = "blk.0.ffn_down.bias" in keys.header.tensors
    return {"intermediate_size": keys.size("feed_forward_length", layer=0), "mlp_bias": has_bias}


def _experts(keys: Keys) -> tuple[int, int, int]:
    """How many there are, how many a token uses, and the channels of each."""
    count = keys.size("expert_count", most=4096)
    if (down := keys.header.tensors.get("blk.0.ffn_down_exps.weight")) is None:
        raise LoadError(f"{keys.header.path} has experts, but lacks the tensor blk.0.ffn_down_exps.weight")
    return count, keys.size("expert_used_count", most=count), down.shape[-1]


def _local_experts(keys: Keys, config: Config) -> Config:
    return dict(
        zip(("num_local_experts", "num_experts_per_tok", "intermediate_size"), _experts(keys), strict=True)
    )


def _mixtral(keys: Keys, config: Config) -> Config:
    return (
        {"model_type": "mixtral"} | _local_experts(keys, config) if keys.get("expert_count", int, 0) else {}
    )


def _qwen_experts(keys: Keys, config: Config) -> Config:
    own: Config = dict(
        zip(("num_experts", "num_experts_per_tok", "moe_intermediate_size"), _experts(keys), strict=True)
    )
    if shared := keys.header.tensors.get("blk.0.ffn_down_shexp.weight"):
        own["shared_expert_intermediate_size"] = shared.shape[-1]
    return own | {"norm_topk_prob": keys.architecture != "qwen2moe"}


def _windows(period: int, window: int = 0) -> Callable[[Keys, Config], Config]:
    def read(keys: Keys, config: Config) -> Config:
        if not keys.get("attention.sliding_window", int, window):
            return {"layer_types": [FULL] * keys.layers}
        pattern = keys.pattern("attention.sliding_window_pattern", period)
        return {
            "sliding_window": keys.size("attention.sliding_window", window),
            "layer_types": [SLIDING if is_sliding else FULL for is_sliding in pattern],
        }

    return read


def _local_rope(keys: Keys, config: Config) -> Config:
    """The windowed layers' rope is never stretched."""
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {FULL: config["rope_parameters"], SLIDING: local}}


def _gemma(layers_of_27b: int, attention_cap: float, logit_cap: float) -> Callable[[Keys, Config], Config]:
    def read(keys: Keys, config: Config) -> Config:
        """No key has the queries' scale, which differs in the largest model."""
        of_27b = config["hidden_size"] // config["num_attention_heads"]
        return {
            "query_pre_attn_scalar": of_27b if keys.layers == layers_of_27b else config["head_dim"],
            "attn_logit_softcapping": keys.unless_zero("attn_logit_softcapping", attention_cap),
            "final_logit_softcapping": keys.unless_zero("final_logit_softcapping", logit_cap),
        }

    return read


def _gemma4(keys: Keys, config: Config) -> Config:
    """Its proportional rope comes as divisors in a tensor, like Llama 3's."""
    kinds, tensors = config["layer_types"], keys.header.tensors
    if FULL not in kinds:
        raise keys.refusal("attention.sliding_window_pattern", kinds)
    full, head_dim = kinds.index(FULL), keys.size("attention.key_length_swa")
    keys.require("rope.dimension_count", config["head_dim"])
    keys.require("rope.dimension_count_swa", head_dim)
    own = {
        "head_dim": head_dim,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": keys.size("attention.head_count_kv", layer=full),
        "attention_k_eq_v": not any(f"blk.{full}.attn_{each}.weight" in tensors for each in ("v", "qkv")),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "use_double_wide_mlp": keys.size("feed_forward_length", layer=-1) != config["intermediate_size"],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": keys.unless_zero("final_logit_softcapping"),
    }
    if keys.get("expert_count", int, 0):
        own |= zip(("num_experts", "top_k_experts", "moe_intermediate_size"), _experts(keys), strict=True)
    return own | {"enable_moe_block": "num_experts" in own}


def _longrope(keys: Keys, config: Config) -> Config:
    original = keys.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    rope = config["rope_parameters"]
    for field, name in LONGROPE_FACTORS.items():
        if (entry := keys.header.tensors.get(name)) and entry.type == "F32":
            factors = np.fromfile(entry.path, np.float32, entry.size // 4, offset=entry.start).tolist()
            gain = keys.positive("rope.scaling.attn_factor", 1.0)
            rope = rope | {"rope_type": "longrope", field: factors, "attention_factor": gain}
    return {"original_max_position_embeddings": original, "rope_parameters": rope}


def _smollm3(keys: Keys, config: Config) -> Config:
    return {"no_rope_layers": list(map(int, keys.pattern("attention.rope_pattern", 4)))}


def _granite(keys: Keys, config: Config) -> Config:
    keys.require("rope.scaling.finetuned", True)  # Its switch for having rope at all.
    return {
        "attention_multiplier": keys.unless_zero("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.unless_zero("embedding_scale") or 1.0,
        "residual_multiplier": keys.unless_zero("residual_scale") or 1.0,
        "logits_scaling": keys.unless_zero("logit_scale") or 1.0,
    }


def _olmo3(keys: Keys, config: Config) -> Config:
    if SLIDING not in config["layer_types"]:
        return {}
    local = {"rope_type": "default", "rope_theta": config["rope_parameters"]["rope_theta"]}
    return {"model_type": "olmo3", "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local}}


def _delta_net(keys: Keys, config: Config) -> Config:
    recurrent = keys.by_layer("attention.recurrent_layers") or keys.pattern("full_attention_interval", 4)
    key_heads, value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    if value_heads % key_heads:
        raise keys.refusal("ssm.time_step_rank", value_heads)
    return {
        "layer_types": [LINEAR if each else FULL for each in recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }


# By llama.cpp's name: transformers' `model_type`, then what reads the config's parts.
ARCHITECTURES: dict[str, tuple[Any, ...]] = {
    "gemma": ("gemma", _attention, _mlp),
    "gemma2": ("gemma2", _attention, _mlp, _windows(2, 4096), _gemma(46, 50.0, 30.0)),
    "gemma3": ("gemma3_text", _attention, _mlp, _windows(6), _local_rope, _gemma(62, 0, 0)),
    "gemma4": ("gemma4_text", _attention, _mlp, _windows(6), _local_rope, _gemma4),
    "gpt-oss": ("gpt_oss", _attention, _local_experts, _windows(2)),
    "gpt2": ("gpt2", _gpt2),
    "granite": ("granite", _attention, _mlp, _granite),
    "llama": ("llama", _attention, _mlp, _mixtral),  # Mistral's files too.
    "olmo2": ("olmo2", _attention, _mlp, _windows(4), _olmo3),
    "phi3": ("phi3", _attention, _mlp, _partial_rope, _longrope),  # llama.cpp distrusts their windows.
    "qwen2": ("qwen2", _attention, _mlp),
    "qwen2moe": ("qwen2_moe", _attention, _qwen_experts),
    "qwen3": ("qwen3", _attention, _mlp),
    "qwen35": ("qwen3_5_text", _attention, _mlp, _partial_rope, _delta_net),
    "qwen35moe": ("qwen3_5_moe_text", _attention, _qwen_experts, _partial_rope, _delta_net),
    "qwen3moe": ("qwen3_moe", _attention, _qwen_experts),
    "qwen3next": ("qwen3_next", _attention, _qwen_experts, _partial_rope, _delta_net),
    "smollm3": ("smollm3", _attention, _mlp, _smollm3),
}
