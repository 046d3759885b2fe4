"""Qwen-VL's text models. Text has one position on all three axes of M-RoPE, which makes it plain rope."""

from dataclasses import replace

from upwell_engine.models.families import llama

FAMILIES = {
    f"{name}_vl_text": replace(llama.FAMILIES[base], options=("mrope_section",))
    for name, base in {"qwen2": "qwen2", "qwen2_5": "qwen2", "qwen3": "qwen3"}.items()
}
