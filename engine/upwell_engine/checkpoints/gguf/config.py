"""A GGUF file's metadata as the config.json that its model would have."""

import math
from typing import Any

from upwell_engine.checkpoints.gguf.header import REQUIRED, Header
from upwell_engine.errors import LoadError

# Mistral's files are of the architecture llama.
ARCHITECTURES = ("llama", "qwen2", "qwen3", "gpt2")
# Keys that change what a model computes, each with the value at which it does nothing.
UNSUPPORTED_KEYS: dict[str, Any] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 1,
    "expert_count": 0,
    "final_logit_softcapping": 0,
    "logit_scale": 1,
    "pooling_type": 0,
    "residual_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


class _Keys:
    """Those under the architecture's name."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header, self._architecture = header, architecture

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        return self._header.get(f"{self._architecture}.{key}", kind, default)

    def size(self, key: str, default: Any = REQUIRED, most: int = 2**31) -> int:
        if not 0 < (size := self.get(key, int, default)) <= most:
            raise self._refusal(key, size)
        return size

    def positive(self, key: str, default: Any = REQUIRED) -> float:
        """Any other value would load, and make every logit NaN."""
        if not 0 < (number := self.get(key, float, default)) < math.inf:
            raise self._refusal(key, number)
        return number

    def require(self, key: str, supported: Any) -> None:
        if (value := self.get(key, object, supported)) != supported:
            raise self._refusal(key, value)

    def _refusal(self, key: str, value: Any) -> LoadError:
        path, name = self._header.path, f"{self._architecture}.{key}"
        return LoadError(f"{path} sets {name} to {value!r}, which Upwell does not support")


def read_config(header: Header) -> dict[str, Any]:
    if (kind := header.get("general.type", str, "model")) != "model":
        raise LoadError(f"{header.path} is not a model: its general.type is {kind}")
    if (architecture := header.get("general.architecture", str)) not in ARCHITECTURES:
        raise LoadError(
            f"{header.path} is of the unsupported architecture {architecture}; "
            f"Upwell reads GGUF files of {', '.join(ARCHITECTURES)}"
        )
    keys = _Keys(header, architecture)
    for key, harmless in UNSUPPORTED_KEYS.items():
        keys.require(key, harmless)
    if "token_embd.weight" not in header.tensors:
        raise LoadError(f"{header.path} lacks the tensor token_embd.weight")
    config = {
        "model_type": architecture,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    layers = keys.size("block_count", most=len(header.tensors))
    return config | (_gpt2(keys, layers) if architecture == "gpt2" else _llama(keys, layers, header))


def _gpt2(keys: _Keys, layers: int) -> dict[str, Any]:
    return {
        "n_layer": layers,
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_head": keys.size("attention.head_count"),
        "n_positions": keys.size("context_length"),
        "layer_norm_epsilon": keys.positive("attention.layer_norm_epsilon"),
    }


def _llama(keys: _Keys, layers: int, header: Header) -> dict[str, Any]:
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden // heads)
    keys.require("attention.value_length", head_dim)
    keys.require("rope.dimension_count", head_dim)
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "rope_parameters": _rope(keys),
    }


def _rope(keys: _Keys) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10000.0)}
    factor_key = "rope.scaling.factor" if keys.get("rope.scaling.factor", float, 0) else "rope.scale_linear"
    kind = keys.get("rope.scaling.type", str, "linear")
    if keys.get(factor_key, float, 0) and kind != "none":
        rope |= {"rope_type": kind, "factor": keys.positive(factor_key)}
    if rope["rope_type"] == "yarn":
        original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
        rope |= {
            "original_max_position_embeddings": original,
            "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", 1.0),
        }
    return rope
