"""The families that run natively, by `model_type`. Each file has a line of models: their parts and names."""

from upwell_engine.models.families import (
    gemma,
    gemma4,
    gpt2,
    granite,
    llama,
    mixtures,
    olmo,
    qwen3_next,
    qwen_vl,
)

FAMILIES = {
    **gemma.FAMILIES,
    **gemma4.FAMILIES,
    **gpt2.FAMILIES,
    **granite.FAMILIES,
    **llama.FAMILIES,
    **mixtures.FAMILIES,
    **olmo.FAMILIES,
    **qwen3_next.FAMILIES,
    **qwen_vl.FAMILIES,
}
