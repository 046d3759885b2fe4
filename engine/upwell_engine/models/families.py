"""A model family is data: where its tensors live in a checkpoint."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    """Names lack `.weight` or `.bias`. A tuple lists projections that we join into one."""

    root: str
    """A prefix that some checkpoints put before every name but the head's."""
    tokens: str
    positions: str | None
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    query_key_norms: tuple[str, str] | None
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]
    """Two names mean a gate, then what it gates."""
    mlp_out: str
    final_norm: str
    norms_have_bias: bool = False
    inputs_first: bool = False
    """The layers' matrices are stored [inputs, outputs]."""
    head_bears_int8: bool = True
    """GPT-2's final norm leaves a few huge channels, which magnify any rounding in the head."""

    def stores_inputs_first(self, name: str) -> bool:
        return self.inputs_first and name.startswith(self.layer.partition("{")[0])


LLAMA = Family(
    root="model.",
    tokens="embed_tokens",
    positions=None,
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    query_key_norms=None,
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
    final_norm="norm",
)
GPT2 = Family(
    root="transformer.",
    tokens="wte",
    positions="wpe",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    query_key_norms=None,
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    final_norm="ln_f",
    norms_have_bias=True,
    inputs_first=True,
    head_bears_int8=False,
)
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": replace(LLAMA, query_key_norms=("self_attn.q_norm", "self_attn.k_norm")),
    "gpt2": GPT2,
}
