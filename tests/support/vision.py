"""Tiny random checkpoints that read images, each with its processor's files and a chat template."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import AddedToken

from tests.support.checkpoints import EOS, LLAMA_LIKE, SHAPES, byte_tokenizer
from tests.support.hybrids import DENSE, SPARSE

# The role and the text are as in `checkpoints.CHAT_TEMPLATE`.
TEMPLATE = (
    "{% if tools %}{{ '<|start|>tools\n' + (tools | tojson) + '<|end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|start|>' + m['role'] + '\n' }}"
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{% if part['type'] == 'image' %}{{ 'PLACEHOLDER' }}{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}{{ '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)


class Kind(NamedTuple):
    text: dict[str, Any]
    config: dict[str, Any]
    tokens: dict[str, str]
    """By the tokenizer's names for them. The config gets each one's id."""
    placeholder: str
    image_processor: dict[str, Any]
    processor: dict[str, Any]


def _qwen(text, sections, tower, processor):
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": sections}
    names = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    return Kind(
        text | {"rope_parameters": rope},
        {"vision_config": {"depth": 2, "num_heads": 2, "patch_size": 4} | tower},
        {f"{name}_token": f"<|{token}|>" for name, token in names.items()},
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "min_pixels": 64,
            "max_pixels": 4096,
        },
        {"processor_class": processor},
    )


def _gemma4(name, text, tower):
    prefix = "Gemma4Unified" if "unified" in name else "Gemma4"
    return Kind(
        SHAPES[f"{name}_text"] | text,
        {"vision_config": tower | {"patch_size": 2, "pooling_kernel_size": 2}},
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {f"{name}_token": f"<|{name}|>" for name in ("video", "audio", "boa", "eoa")},
        "<|image|>",
        {
            "image_processor_type": f"{prefix}ImageProcessor",
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
        {"processor_class": f"{prefix}Processor"},
    )


def _idefics(prefix):
    return Kind(
        LLAMA,
        {"vision_config": TOWER, "scale_factor": 2, "pad_token_id": 0},
        {
            "image_token": "<image>",
            "fake_image_token": "<fake_token_around_image>",
            "end_of_utterance_token": "<end_of_utterance>",
        },
        "<image>",
        {
            "image_processor_type": f"{prefix}ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"processor_class": f"{prefix}Processor", "image_seq_len": 4},
    )


TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
LLAMA = LLAMA_LIKE | {"model_type": "llama"}
SIDE = {"height": 16, "width": 16}
GRIDS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
CLIP = {"vision_config": TOWER | {"model_type": "clip_vision_model"}}
CLIP_PROCESSOR = {"size": {"shortest_edge": 16}, "crop_size": SIDE}
LLAVA = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64}
QWEN3 = LLAMA_LIKE | {"head_dim": 32, "num_hidden_layers": 3}
QWEN3_EXPERTS = QWEN3 | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 16}
DEEPSTACK = QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
TWO_WAY = {"use_bidirectional_attention": "vision"}
GEMMA4_TOWER = {key: TOWER[key] for key in list(TOWER)[:4]} | {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "position_embedding_size": 300,
}
KINDS = {
    "llava": Kind(
        LLAMA,
        CLIP,
        {"image_token": "<image>"},
        "<image>\n",
        CLIP_PROCESSOR | {"image_processor_type": "CLIPImageProcessor"},
        LLAVA | {"processor_class": "LlavaProcessor"},
    ),
    "llava_next": Kind(
        LLAMA,
        CLIP | GRIDS,
        {"image_token": "<image>"},
        "<image>\n",
        CLIP_PROCESSOR | GRIDS | {"image_processor_type": "LlavaNextImageProcessor"},
        LLAVA | {"processor_class": "LlavaNextProcessor"},
    ),
    "idefics3": _idefics("Idefics3"),
    "smolvlm": _idefics("SmolVLM"),
    "gemma3": Kind(
        SHAPES["gemma3_text"],
        {"vision_config": TOWER | {"image_size": 24}, "mm_tokens_per_image": 36},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 36},
    ),
    "gemma4": _gemma4("gemma4", TWO_WAY, GEMMA4_TOWER),
    "gemma4_unified": _gemma4(
        "gemma4_unified", TWO_WAY, {"mm_embed_dim": 16, "mm_posemb_size": 80, "output_proj_dims": 16}
    ),
    "qwen2_vl": _qwen(LLAMA_LIKE, [2, 3, 3], {"embed_dim": 16, "hidden_size": 64}, "Qwen2VLProcessor"),
    "qwen2_5_vl": _qwen(
        LLAMA_LIKE,
        [2, 3, 3],
        QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
    ),
    "qwen3_vl": _qwen(QWEN3, [6, 5, 5], DEEPSTACK, "Qwen3VLProcessor"),
    "qwen3_vl_moe": _qwen(QWEN3_EXPERTS, [6, 5, 5], DEEPSTACK, "Qwen3VLProcessor"),
    "qwen3_5": _qwen(DENSE, [2, 1, 1], QWEN3_TOWER, "Qwen3VLProcessor"),
    "qwen3_5_moe": _qwen(SPARSE, [2, 1, 1], QWEN3_TOWER, "Qwen3VLProcessor"),
}


def write_vision_checkpoint(folder, family="llava", *, dtype=torch.float32, seed=0, **text_config):
    """Returns the folder as a string. With `llava`, the placeholder is `<image>`, and becomes 16 tokens."""
    kind, tokenizer, folder = KINDS[family], byte_tokenizer(), Path(folder)
    tokenizer.add_tokens(
        [AddedToken(token, special=True) for token in kind.tokens.values()], special_tokens=True
    )
    tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", kind.placeholder)
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    files = {
        "tokenizer_config.json": settings | {"extra_special_tokens": kind.tokens},
        "preprocessor_config.json": kind.image_processor,
        "processor_config.json": kind.processor,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in kind.tokens.items()}
    text = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS}
    written = json.dumps(kind.config | ids | {"text_config": kind.text | text | text_config})
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **json.loads(written))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # A recurrent layer forgets over tens of tokens, so that a wrong state shows.
            spread = {"A_log": (-1, 1), "dt_bias": (-2, 1)}.get(name.rpartition(".")[2])
            parameter.normal_(*spread) if spread else parameter.add_(0.15 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder)
    return str(folder)
