"""Random mixtures of experts: as weights for kernels, and as tiny checkpoints."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import LLAMA_LIKE, SHAPES, write_tiny_checkpoint
from tests.support.quantized import FORMS, random_quantized
from upwell_engine.kernels.interface import ExpertWeights, Mixture

QWEN = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONFIGS = {
    "mixtral": {"num_local_experts": 3},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 80},
    "qwen3_moe": QWEN | {"head_dim": 32, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 5, "head_dim": 16, "sliding_window": 24, "swiglu_limit": 1.5},
}
MIXTURES = {
    "plain": Mixture(5, 2, "silu"),
    "shared, not normalised": Mixture(19, 3, "gelu_tanh", normalize=False),
    "clamped, with biases": Mixture(4, 4, "silu", clamp=(1.702, 1.0)),
    "one of many, scaled": Mixture(9, 1, "relu"),
}


def write_mixture(folder, family, **config):
    with mock.patch.dict(SHAPES, {family: LLAMA_LIKE | CONFIGS[family]}):
        return write_tiny_checkpoint(folder, family, **config)


def rewrite(folder, change, **config):
    """`change` edits the checkpoint's dictionary of tensors."""
    folder = Path(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def random_weights(name, hidden, channels, form=torch.float32):
    """`form` is a dtype, "MXFP4", or one of FORMS."""
    count = MIXTURES[name].experts

    def matrix(outputs, inputs):
        if form == "MXFP4":
            return replace(random_quantized(outputs, inputs, "Q4_0"), float4=True)
        if form in FORMS:
            return random_quantized(outputs, inputs, form)
        return (torch.randn(outputs, inputs) * inputs**-0.5).to(form)

    sides = (2 * channels, hidden), (hidden, channels)
    biases = [torch.randn(count, 2 * channels), torch.randn(count, hidden), torch.randn(count)]
    return ExpertWeights(
        *([matrix(*shape) for _ in range(count)] for shape in sides),
        *(biases if "biases" in name else []),
        scales=torch.rand(count) + 0.5 if "scaled" in name else None,
    )


def random_step(name, rows, hidden):
    """x, scores and the shared expert's result."""
    scores = torch.randn(rows, MIXTURES[name].experts + 2)
    return torch.randn(rows, hidden), scores, torch.randn(rows, hidden) if "shared" in name else None
