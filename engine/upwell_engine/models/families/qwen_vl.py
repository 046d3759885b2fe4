"""Qwen-VL's text models. Text has one position on all three axes of M-RoPE, which makes it plain rope."""

from dataclasses import replace

from upwell_engine.models.families import llama, mixtures

BASES = {
    "qwen2_vl_text": llama.FAMILIES["qwen2"],
    "qwen2_5_vl_text": llama.FAMILIES["qwen2"],
    "qwen3_vl_text": llama.FAMILIES["qwen3"],
    "qwen3_vl_moe_text": mixtures.FAMILIES["qwen3_moe"],
}
FAMILIES = {name: replace(base, options=(*base.options, "mrope_section")) for name, base in BASES.items()}
