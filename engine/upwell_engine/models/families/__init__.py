"""The families that run natively, by `model_type`. Each file has a line of models: their parts and names."""

from upwell_engine.models.families import gpt2, llama, mixtures

FAMILIES = {
    **gpt2.FAMILIES,
    **llama.FAMILIES,
    **mixtures.FAMILIES,
}
