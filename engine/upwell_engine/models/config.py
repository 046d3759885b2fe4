"""Reads config.json into the numbers that the decoder needs, and refuses what it would get wrong."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from upwell_engine.errors import LoadError, NotNative
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.families import FAMILIES
from upwell_engine.models.rope import read_context, rope_settings
from upwell_engine.models.vision.config import read_vision

# Multimodal models that give text to their text model as it is. PaliGemma, for one, changes its mask.
WRAPPERS = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "internvl",
    "llava",
    "llava_next",
    "llava_next_video",
    "llava_onevision",
    "mistral3",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smolvlm",
    "vipllava",
)
TOWERS = (
    "audio_tower.",
    "connector.",
    "embed_audio.",
    "embed_vision.",
    "image_newline",
    "multi_modal_projector.",
    "vision_embedder.",
    "vision_model.",
    "vision_tower.",
    "visual.",
)
# Options that change what a model computes, each with the value at which it does nothing.
UNSUPPORTED_OPTIONS: dict[str, Any] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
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
        content = json.loads(path.read_bytes(), object_hook=_special_float)
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} must hold a JSON object")
    return content


def _special_float(found: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(found["__float__"])) if found.keys() == {"__float__"} else found


def read_architecture(folder: Path) -> Architecture:
    written = read_json_object(folder / "config.json")
    return build_architecture(written, folder / "config.json", read_eos_token_ids(folder, written))


def build_architecture(written: dict[str, Any], origin: Path, eos_token_ids: frozenset[int]) -> Architecture:
    """Raises `NotNative` for a config that is sound, but that no family here would run rightly."""
    name = str(written.get("model_type"))
    classes = [str(each) for each in written.get("architectures") or []]
    refusal = (
        f"unsupported architecture {', '.join(classes) or name} (model_type {name}); "
        "Upwell serves causal language models. "
        "For an embedder or a classifier, use `upwell export`"
    )
    if name not in (*FAMILIES, *WRAPPERS):
        raise NotNative(f"its model_type is {name}, and the native ones are {', '.join(sorted(FAMILIES))}")
    if not all(each.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for each in classes):
        raise LoadError(refusal)
    try:
        whole = AutoConfig.for_model(**{k: v for k, v in written.items() if k != "quantization_config"})
        config = whole.get_text_config()
        if (family := FAMILIES.get(config.model_type)) is None:
            raise NotNative.option("text_config.model_type", config.model_type, sorted(FAMILIES))
        for options in (config.to_dict(), *rope_settings(config).values()):
            _refuse_unsupported_options(options, family.options)
        fields: dict[str, Any] = {"context": read_context(config), "unused": ()} | family.fields(config)
    except LoadError:
        raise
    except Exception as error:  # transformers' validators raise many kinds.
        raise LoadError(f"{origin} is not valid: {' '.join(str(error).split())}") from None
    return Architecture(
        name=config.model_type,
        family=family,
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        tied_head=any(getattr(each, "tie_word_embeddings", False) for each in (whole, config)),
        eos_token_ids=eos_token_ids,
        unused=fields.pop("unused") + TOWERS,
        vision=read_vision(whole),
        **fields,
    )


def _refuse_unsupported_options(options: dict[str, Any], followed: tuple[str, ...]) -> None:
    for option, harmless in UNSUPPORTED_OPTIONS.items():
        if option not in followed and options.get(option) not in (None, harmless):
            raise NotNative.option(option, options[option])


def read_eos_token_ids(folder: Path, config: dict[str, Any]) -> frozenset[int]:
    generation = folder / "generation_config.json"
    sources = [config, config["text_config"]] if isinstance(config.get("text_config"), dict) else [config]
    sources += [read_json_object(generation)] if generation.is_file() else []
    listed = [source.get("eos_token_id") for source in sources]
    ids = [each for entry in listed for each in (entry if isinstance(entry, list) else [entry])]
    return frozenset(each for each in ids if isinstance(each, int))
