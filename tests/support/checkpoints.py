"""Checkpoints for tests: two real ones by name, and tiny random ones written by transformers."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"

SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
EOS = 2
CHAT_TEMPLATE = (
    "{% if tools %}{{ '<|start|>tools\n' + (tools | tojson) + '<|end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|start|>' + m['role'] + '\n' + m['content'] + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
LLAMA_LIKE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
WINDOWED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 300,
    "final_logit_softcapping": 3.0,
}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.3,
    "rms_norm_eps": 0.01,
}
GRANITE4 = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
}
SHAPES = {
    "llama": LLAMA_LIKE,
    "mistral": LLAMA_LIKE | {"sliding_window": 24},
    "qwen2": LLAMA_LIKE,
    "qwen3": LLAMA_LIKE | {"head_dim": 32},
    "gemma": LLAMA_LIKE | {"head_dim": 32},
    "gemma2": LLAMA_LIKE | WINDOWED | GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": LLAMA_LIKE | WINDOWED | GEMMA,
    "gemma4_text": LLAMA_LIKE | WINDOWED | GEMMA4,
    "gemma4_unified_text": LLAMA_LIKE | WINDOWED | {"head_dim": 16, "global_head_dim": 32},
    "granite": LLAMA_LIKE | GRANITE,
    "granitemoehybrid": LLAMA_LIKE | GRANITE | GRANITE4,
    "ministral": LLAMA_LIKE | WINDOWED | {"head_dim": 16},
    "olmo2": LLAMA_LIKE,
    "olmo3": LLAMA_LIKE | WINDOWED,
    "phi3": LLAMA_LIKE,
    "smollm3": LLAMA_LIKE | {"no_rope_layers": [0, 1]},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 2048},
}


def byte_tokenizer():
    """One token per byte, after the three special ones."""
    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    pad, bos, eos = SPECIAL_TOKENS
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=CHAT_TEMPLATE
    )


def write_tiny_checkpoint(
    folder, family="llama", *, tokenizer=None, dtype=torch.float32, seed=0, max_shard_size="1GB", **config
):
    """Writes a random model of `family` with its tokenizer, and returns the folder as a string."""
    tokenizer = tokenizer or byte_tokenizer()
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **(SHAPES[family] | ids | config))
    )
    # transformers starts biases at 0 and norms at 1, which would hide a forward pass that ignores them.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_norm = parameter.dim() == 1 and name.endswith(("weight", "scale"))
            parameter.normal_(mean=float(is_norm), std=0.15)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer.save_pretrained(folder)
    return str(folder)


def load_reference(model):
    """transformers' float32 model and its tokenizer."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    return network, transformers.AutoTokenizer.from_pretrained(model)
