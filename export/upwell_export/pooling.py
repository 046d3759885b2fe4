"""Token states to one vector, the way a sentence-transformers checkpoint says."""

from typing import Any

import safetensors.torch
import torch

from upwell_export.errors import ExportError
from upwell_export.kinds import find_file, read_json
from upwell_export.sentence_config import SentenceConfig

# In the order in which sentence-transformers joins them.
MODE_OF_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Pooling(torch.nn.Module):
    def __init__(self, modes: list[str], layers: list[torch.nn.Module], include_prompt: bool = True) -> None:
        super().__init__()
        self.modes, self.include_prompt = modes, include_prompt
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, states: torch.Tensor, mask: torch.Tensor, pooled: torch.Tensor | None) -> torch.Tensor:
        """`pooled` leaves out tokens that the model did read."""
        rank = mask.cumsum(dim=1).unsqueeze(-1).to(states.dtype)
        weights = (mask if pooled is None else mask * pooled).unsqueeze(-1).to(states.dtype)
        return self.layers(torch.cat([_pool(mode, states, weights, rank) for mode in self.modes], dim=1))


def _pool(mode: str, states: torch.Tensor, weights: torch.Tensor, rank: torch.Tensor) -> torch.Tensor:
    if mode == "max":
        return states.masked_fill(weights == 0, -1e4).amax(dim=1)
    if mode == "weightedmean":
        weights = weights * rank
    elif mode in ("cls", "lasttoken"):
        chosen = weights.sum(dim=1, keepdim=True) if mode == "lasttoken" else 1
        weights = weights * (weights.cumsum(dim=1) == chosen)
    total = weights.sum(dim=1, keepdim=True).clamp(min=1)
    return (states * (weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total))).sum(dim=1)


class _Normalize(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=1)


class _Truncate(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors[:, : self.width]


class _Dense(torch.nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = torch.nn.Linear(*sizes, bias=config.get("bias", True))
        activation = config.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.nn."):
            raise ExportError(f"A Dense module uses the activation {activation}, which cannot be exported.")
        self.activation = getattr(torch.nn, activation.rpartition(".")[2])()
        self.residual: torch.nn.Module | None = None
        if config.get("use_residual"):
            self.residual = torch.nn.Identity() if sizes[0] == sizes[1] else torch.nn.Linear(*sizes, False)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        result = self.activation(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


def load_pooling(sentence: SentenceConfig, default_mode: str) -> Pooling:
    """The checkpoint's own pooling and the modules that follow it."""
    if sentence.modules is None:
        return Pooling([default_mode], [])
    kind, folder = (sentence.modules or [("no module", "")])[0]
    if kind != "Pooling":
        raise ExportError(f"{sentence.model} has {kind} where an export needs a Pooling module.")
    config = read_json(sentence.model, folder, "config.json") or {}
    modes = config.get("pooling_mode") or [mode for flag, mode in MODE_OF_FLAG.items() if config.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or set(modes) - set(MODE_OF_FLAG.values()):
        raise ExportError(
            f"{folder}/config.json of {sentence.model} is missing, or names no known pooling mode."
        )
    layers = [_load_layer(sentence.model, *module) for module in sentence.modules[1:]]
    if width := sentence.library.get("truncate_dim"):
        layers.append(_Truncate(width))
    return Pooling(modes, layers, config.get("include_prompt", True))


def _load_layer(model: str, kind: str, folder: str) -> torch.nn.Module:
    config = read_json(model, folder, "config.json") or {}
    reads = config.get("module_input_name", "sentence_embedding")
    if kind not in ("Normalize", "Dropout", "Dense", "LayerNorm") or reads != "sentence_embedding":
        raise ExportError(f"{model} uses the module {kind} on {reads}, which cannot be exported.")
    if kind in ("Normalize", "Dropout"):
        return _Normalize() if kind == "Normalize" else torch.nn.Identity()
    if file := find_file(model, folder, "model.safetensors"):
        state = safetensors.torch.load_file(file)
    elif file := find_file(model, folder, "pytorch_model.bin"):
        state = torch.load(file, "cpu", weights_only=True)
    else:
        raise ExportError(f"{model} lacks the weights of its module {kind}, in {folder}.")
    layer = _Dense(config) if kind == "Dense" else torch.nn.LayerNorm(config["dimension"])
    layer.load_state_dict({name.removeprefix("norm."): value for name, value in state.items()})
    return layer
