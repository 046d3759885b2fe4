"""Reads config.json into the numbers that the decoder needs, and refuses what it would get wrong."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from upwell_engine.errors import LoadError
from upwell_engine.kernels.interface import Activation
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.families import FAMILIES

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
# The other kinds change their frequencies as a sequence grows, which would outdate cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Options that change what a model computes, each with the value at which it does nothing.
UNSUPPORTED_OPTIONS: dict[str, Any] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "auto_map": {},
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "logit_scale": 1,
    "logits_scaling": 1,
    "mrope_section": None,
    "num_experts": 0,
    "num_local_experts": 0,
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
}


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} must hold a JSON object")
    return content


def read_architecture(folder: Path) -> Architecture:
    written = read_json_object(folder / "config.json")
    return build_architecture(written, folder / "config.json", _eos_token_ids(folder, written))


def build_architecture(written: dict[str, Any], origin: Path, eos_token_ids: frozenset[int]) -> Architecture:
    name = str(written.get("model_type"))
    classes = [str(each) for each in written.get("architectures") or []]
    if name not in FAMILIES or not all(each.endswith(("ForCausalLM", "LMHeadModel")) for each in classes):
        raise LoadError(
            f"unsupported architecture {', '.join(classes) or name} (model_type {name}); "
            f"Upwell serves causal language models of the types {', '.join(FAMILIES)}. "
            "For an embedder or a classifier, use `upwell export`"
        )
    _refuse_unsupported_options({k: v for k, v in written.items() if k not in FAMILIES[name].options})
    try:
        config = AutoConfig.for_model(**{k: v for k, v in written.items() if k != "quantization_config"})
        own_fields = _gpt2_fields(config) if name == "gpt2" else _llama_fields(config)
    except LoadError:
        raise
    except Exception as error:  # transformers' validators raise many kinds.
        raise LoadError(f"{origin} is not valid: {' '.join(str(error).split())}") from None
    return Architecture(
        name=name,
        family=FAMILIES[name],
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        context=config.max_position_embeddings,
        tied_head=config.tie_word_embeddings,
        eos_token_ids=eos_token_ids,
        **own_fields,
    )


def _unsupported(option: str, value: Any, supported: Any = ()) -> LoadError:
    remedy = f"; the supported values are {', '.join(supported)}" if supported else ""
    return LoadError(f"the model's config sets {option} to {value!r}, which Upwell does not support{remedy}")


def _refuse_unsupported_options(options: dict[str, Any]) -> None:
    for option, harmless in UNSUPPORTED_OPTIONS.items():
        if options.get(option) not in (None, harmless):
            raise _unsupported(option, options[option])


def _activation(config: Any, option: str) -> Activation:
    name = getattr(config, option)
    if name not in ACTIVATIONS:
        raise _unsupported(option, name, ACTIVATIONS)
    return ACTIVATIONS[name]


def _gpt2_fields(config: Any) -> dict[str, Any]:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    depths = range(1, config.n_layer + 1)
    return {
        "mlp_size": config.n_inner or 4 * config.n_embd,
        "kv_heads": config.n_head,
        "head_dim": head_dim,
        "activation": _activation(config, "activation_function"),
        "norm_eps": config.layer_norm_epsilon,
        "qkv_bias": True,
        "attention_out_bias": True,
        "mlp_bias": True,
        "windows": (None,) * config.n_layer,
        "attention_scales": tuple(
            scale / d if config.scale_attn_by_inverse_layer_idx else scale for d in depths
        ),
        "rope_frequencies": None,
        "rope_gain": 1.0,
    }


def _llama_fields(config: Any) -> dict[str, Any]:
    name, heads = config.model_type, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % config.num_key_value_heads:
        raise _unsupported("num_key_value_heads", config.num_key_value_heads)
    frequencies, gain = _rope(config, head_dim)
    attention_bias = name != "qwen2" and getattr(config, "attention_bias", False)
    return {
        "mlp_size": config.intermediate_size,
        "kv_heads": config.num_key_value_heads,
        "head_dim": head_dim,
        "activation": _activation(config, "hidden_act"),
        "norm_eps": config.rms_norm_eps,
        "qkv_bias": name == "qwen2" or attention_bias,
        "attention_out_bias": attention_bias,
        "mlp_bias": getattr(config, "mlp_bias", False),
        "windows": _windows(config),
        "attention_scales": (head_dim**-0.5,) * config.num_hidden_layers,
        "rope_frequencies": frequencies,
        "rope_gain": gain,
    }


def _rope(config: Any, head_dim: int) -> tuple[Tensor, float]:
    rope = config.rope_parameters
    _refuse_unsupported_options(rope)
    if rope["rope_type"] not in ROPE_TYPES:
        raise _unsupported("rope_type", rope["rope_type"], ROPE_TYPES)
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return frequencies, gain


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    if window and config.model_type == "llama":
        raise _unsupported("sliding_window", window)
    by_kind = {"full_attention": None, "sliding_attention": window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        if kind not in by_kind:
            raise _unsupported("layer_types", kind, by_kind)
    return tuple(by_kind[kind] for kind in kinds)


def _eos_token_ids(folder: Path, config: dict[str, Any]) -> frozenset[int]:
    generation = folder / "generation_config.json"
    sources = [config, read_json_object(generation)] if generation.is_file() else [config]
    listed = [source.get("eos_token_id") for source in sources]
    ids = [each for entry in listed for each in (entry if isinstance(entry, list) else [entry])]
    return frozenset(each for each in ids if isinstance(each, int))
