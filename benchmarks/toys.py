"""A tiny random checkpoint of any causal architecture in transformers, shrunk from its default config."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

VOCABULARY, LAYERS, CONTEXT, MOST_PARAMETERS = 320, 4, 256, 20_000_000
# Windows and sparse budgets are small, so that the census's prompts run far past them.
SIZES = {
    """num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers encoder_layers depth
    num_decoder_layers num_encoder_layers""": LAYERS,
    """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width
    input_embedding_size output_embedding_size attention_hidden_size ple_embed_dim out_hidden_size""": 64,
    """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_inner dim_ff mlp_dim
    dense_intermediate_size intermediate_size_mlp first_dense_intermediate_size feed_forward_size
    mlp_only_intermediate_size""": 96,
    """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank
    shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size o_lora_rank
    index_head_dim indexer_head_dim global_head_dim""": 32,
    """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads num_kv_heads
    encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads linear_num_heads
    linear_num_value_heads swa_num_attention_heads""": 4,
    """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk
    num_experts_per_token n_group num_expert_group n_groups o_groups num_kv_shared_layers""": 2,
    """head_dim d_head dim_head kv_channels attention_head_size swa_head_dim linear_head_dim v_head_dim
    linear_key_head_dim linear_value_head_dim qk_nope_head_dim mamba_d_head mamba_head_dim state_size
    mamba_d_state ssm_state_size hidden_size_per_layer_input hc_lowrank chunk_size mamba_chunk_size
    index_n_heads indexer_n_heads index_num_heads floor_scale log_scaling_n_floor rel_extent""": 16,
    """num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num qk_rope_head_dim
    rotary_dim mamba_n_heads mamba_num_heads time_step_rank mamba_dt_rank adapter_rank laurel_rank""": 8,
    """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
    local_attention keep_window_size index_topk indexer_budget""": 24,
    "topk_group first_k_dense_replace": 1,
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base": VOCABULARY,
    "max_position_embeddings original_max_position_embeddings n_positions max_seq_len": CONTEXT,
}
SIZE_OF = {option: size for options, size in SIZES.items() for option in options.split()}
# What those rules leave inconsistent, or too large. None keeps an option's default.
HEAD = {"head_dim": 16}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
HYBRID = ["linear_attention", "hybrid"] * 2
SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": VOCABULARY},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    # Past this window repeated tokens tie, and transformers' own logits then depend on the text's length.
    "doge": {"keep_window_size": None},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": EXPERTS,
    "dots3_note_text": {
        "per_layer_config": {},
        "head_dim": 24,
        "n_group": 1,
        "layer_types": ["indexed_attention", "sliding_attention"] * 2,
    },
    "emu3": {"vocabulary_map": {}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 32},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": SHARING,
    "gemma4_text": SHARING,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD | {"num_experts": 8, "moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_num_local_tokens": 4, "index_compression": 4},
    "lfm2": CONVOLVING | {"block_multiple_of": 32},
    "lfm2_moe": CONVOLVING,
    "longcat_flash": {"head_dim": 8, "num_layers": 2, "num_hidden_layers": None},
    "mamba2": {"num_heads": 8},
    "ministral": HEAD,
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"num_global_layers": 1, "vision_output_dim": 64, "image_size": 28},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 24,
        "indexer_compress_ratio": 4,
    },
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_shape": [16, 16], "axial_pos_embds_dim": [32, 32]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zamba": {"layer_types": None, "layers_block_type": HYBRID, "attention_hidden_size": None},
    "zamba2": {
        "layer_types": None,
        "layers_block_type": HYBRID,
        "attention_hidden_size": None,
        "kv_channels": None,
    },
}


def shrink(config: Any) -> dict[str, Any]:
    """Only what differs from the defaults, so that the config works out the rest."""
    defaults = config.to_dict()
    small: dict[str, Any] = {
        option: SIZE_OF[option]
        for option, value in defaults.items()
        if option in SIZE_OF and type(value) is int and value > 0
    }
    for option, value in defaults.items():
        if option.endswith("token_id") and type(value) is int and value >= VOCABULARY:
            small[option] = {"pad": 0, "bos": 1, "eos": 2}.get(option[:3], VOCABULARY - 1)
        elif option in config.sub_configs and value:
            small[option] = {"model_type": value["model_type"]} | shrink(getattr(config, option))
    if kinds := defaults.get("layer_types"):
        absent = [kind for kind in dict.fromkeys(kinds) if kind not in kinds[: LAYERS - 1]]
        small["layer_types"] = (kinds[: LAYERS - max(1, len(absent))] + (absent or kinds[LAYERS - 1 :]))[
            :LAYERS
        ]
    if "kv_lora_rank" in small:
        small.pop("head_dim", None)
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "is_decoder" in defaults:
        small["is_decoder"] = True
    small |= EXCEPTIONS.get(config.model_type, {})
    return {option: value for option, value in small.items() if value is not None}


def write_toy(model_type: str, folder: Path) -> None:
    """Raises whatever transformers does if the architecture does not shrink."""
    options = shrink(transformers.AutoConfig.for_model(model_type))
    config = transformers.AutoConfig.for_model(model_type, **options)
    # A multimodal checkpoint is published whole, although its causal class may be the text model alone.
    is_whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and "text_config" in options
    auto_class = transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    # transformers starts biases at 0 and norms at 1, which would hide a forward pass that ignores them.
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(("_bias", "_biases"))]
    for name, tensor in (*model.requires_grad_(False).named_parameters(), *biases):
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1 and "A_log" not in name:
            tensor.normal_(std=0.12)
        else:
            tensor.add_(0.15 * torch.randn_like(tensor))
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    words = {f"w{index}": index for index in range(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
