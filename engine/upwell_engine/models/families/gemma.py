"""Gemma 1 to 3: scaled embeddings, norms that add 1 to their weights, and from 2 on, four norms a layer."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from upwell_engine.kernels.interface import Batch
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.families.llama import LLAMA, QWEN3
from upwell_engine.models.fields import common_fields
from upwell_engine.models.layers import DecoderLayer, Norm


class SandwichLayer(DecoderLayer):
    """Each part's output is normed too."""

    def __init__(self, model: Architecture, index: int) -> None:
        super().__init__(model, index)
        self.after_attention, self.after_mlp = (
            Norm(model, f"post_{part}_layernorm", model.hidden_size, gain=model.residual_scale)
            for part in ("attention", "feedforward")
        )

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, pages: Tensor, embedded: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = self.attention_norm(x, residual)
        x = self.attention.output(self.needed_rows(self.attention.mix(x, batch, pages), batch))
        x, residual = self.feed_forward(self.after_attention.of(x), self.needed_rows(residual, batch))
        return self.after_mlp.of(x), residual

    def feed_forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.mlp_norm(x, residual)
        return self.mlp(x), residual


def _gemma_fields(config: Any, activation: str = "hidden_act") -> dict[str, Any]:
    return common_fields(config, activation) | {
        "norm_offset": 1.0,
        "embedding_scale": config.hidden_size**0.5,
    }


def _gemma2_fields(config: Any) -> dict[str, Any]:
    return _gemma_fields(config, "hidden_activation") | {
        "attention_scales": (config.query_pre_attn_scalar**-0.5,) * config.num_hidden_layers,
        "attention_softcap": config.attn_logit_softcapping,
        "logit_softcap": config.final_logit_softcapping,
        # What the layers add to the hidden state outgrows float16. A power of two changes no bit.
        "residual_scale": 1 / 32,
    }


GEMMA3 = replace(QWEN3, fields=_gemma2_fields, block=SandwichLayer, mlp_norm="pre_feedforward_layernorm")
FAMILIES = {
    "gemma": replace(LLAMA, fields=_gemma_fields),
    "gemma2": replace(
        GEMMA3, attention=LLAMA.attention, options=("attn_logit_softcapping", "final_logit_softcapping")
    ),
    "gemma3_text": GEMMA3,
}
