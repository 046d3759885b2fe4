"""Tiny random checkpoints of the families that mix attention with Gated DeltaNet layers."""

import torch
import transformers

from tests.support.checkpoints import EOS, LLAMA_LIKE, byte_tokenizer

DENSE = LLAMA_LIKE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SPARSE = DENSE | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
HYBRIDS = {"qwen3_5_text": DENSE, "qwen3_5_moe_text": SPARSE, "qwen3_next": SPARSE}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


def write_hybrid(folder, family="qwen3_5_text", *, wrapped=False, dtype=torch.float32, **changes):
    """Returns transformers' model, which is the reference in float32."""
    tokenizer = byte_tokenizer()
    text = HYBRIDS[family] | {"vocab_size": len(tokenizer), "eos_token_id": EOS} | changes
    if wrapped:
        config = transformers.AutoConfig.for_model(
            family.removesuffix("_text"), text_config=text, vision_config=VISION
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **text)
        )
    torch.manual_seed(0)
    # Heads forget over tens of tokens, so that a wrong state shows. Only the gated norm is centred on 1.
    spreads = {"A_log": (-1, 1), "dt_bias": (-2, 1), "conv1d.weight": (0, 0.5), "attn.norm.weight": (1, 0.15)}
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(*next((spreads[end] for end in spreads if name.endswith(end)), (0, 0.15)))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()
