"""Chooses whole layers to remove, and describes the model that remains."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from upwell_export.compression.layers import LayeredModel
from upwell_export.compression.walk import Stream
from upwell_export.errors import ExportError


def require_removable(model: LayeredModel, count: int) -> None:
    layers = model.architecture.layers
    if not 0 < count < layers:
        raise ExportError(f"--remove-layers must be at least 1 and below the model's {layers}, not {count}.")
    if len(set(model.architecture.attention_scales)) > 1:
        raise ExportError(
            "This model sets scale_attn_by_inverse_layer_idx, so its layers cannot be renumbered. "
            "Leave out --remove-layers."
        )


def least_influential(model: LayeredModel, tokens: Tensor, count: int) -> list[int]:
    """The layers that turn the residual stream least: the block influence of Men et al., 2024."""
    stream, similarities = Stream(model, tokens), []
    for layer in model.layers("Ranking layers"):
        before = stream.hidden.clone()
        stream.advance(layer)
        similarities.append(F.cosine_similarity(before, stream.hidden).mean().item())
    if not stream.hidden.isfinite().all():
        raise ExportError("The model's activations on the calibration text are not finite.")
    return sorted(sorted(range(len(similarities)), key=similarities.__getitem__)[-count:])


def smaller_config(model: LayeredModel, layers: list[int], width: int) -> dict[str, Any]:
    """`layers` are those that remain, and `width` is their MLP's."""
    old, config = model.architecture, dict(model.config)
    is_gpt2 = old.name == "gpt2"
    if width != old.mlp_size:
        config["n_inner" if is_gpt2 else "intermediate_size"] = width
    if len(layers) != old.layers:
        config["n_layer" if is_gpt2 else "num_hidden_layers"] = len(layers)
        windows = [old.windows[index] for index in layers]
        if "max_window_layers" in config:  # Qwen's count of the first layers, which have no window.
            config["max_window_layers"] = windows.count(None)
        if config.get("layer_types") or len(set(old.windows)) > 1:
            config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in windows]
    return config
