"""Each model family: the parts that its layers are made of, and where their tensors live in a checkpoint."""

from dataclasses import replace
from functools import partial

from upwell_engine.models.architecture import Family
from upwell_engine.models.layers import DenseMlp, SelfAttention

LLAMA_ATTENTION = partial(
    SelfAttention, qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), output="self_attn.o_proj"
)
LLAMA = Family(
    root="model.",
    tokens="embed_tokens",
    positions=None,
    layer="layers.{}.",
    attention_norm="input_layernorm",
    attention=LLAMA_ATTENTION,
    mlp_norm="post_attention_layernorm",
    mlp=partial(DenseMlp, up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj"),
    final_norm="norm",
)
QWEN3 = replace(LLAMA, attention=partial(LLAMA_ATTENTION, norms=("self_attn.q_norm", "self_attn.k_norm")))
GPT2 = Family(
    root="transformer.",
    tokens="wte",
    positions="wpe",
    layer="h.{}.",
    attention_norm="ln_1",
    attention=partial(SelfAttention, qkv=("attn.c_attn",), output="attn.c_proj"),
    mlp_norm="ln_2",
    mlp=partial(DenseMlp, up=("mlp.c_fc",), down="mlp.c_proj"),
    final_norm="ln_f",
    norms_have_bias=True,
    inputs_first=True,
    head_bears_int8=False,
)
FAMILIES = {"llama": LLAMA, "mistral": LLAMA, "qwen2": LLAMA, "qwen3": QWEN3, "gpt2": GPT2}
