"""Token states to one unit vector, the way a sentence-transformers checkpoint says."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers.utils import cached_file

from upwell_export.errors import ExportError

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
    def __init__(self, modes: list[str], layers: list[torch.nn.Module]) -> None:
        super().__init__()
        self.modes = modes
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        weights = mask.unsqueeze(-1).to(states.dtype)
        pooled = torch.cat([_pool(mode, states, weights) for mode in self.modes], dim=1)
        return torch.nn.functional.normalize(self.layers(pooled), dim=1)


class _Normalize(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=1)


def _pool(mode: str, states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if mode == "max":
        return states.masked_fill(weights == 0, -1e4).amax(dim=1)
    if mode in ("cls", "lasttoken", "weightedmean"):
        rank = weights.cumsum(dim=1) * weights
        chosen = weights.sum(dim=1, keepdim=True) if mode == "lasttoken" else 1
        weights = rank if mode == "weightedmean" else (rank == chosen).to(states.dtype)
    total = weights.sum(dim=1, keepdim=True).clamp(min=1)
    return (states * (weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total))).sum(dim=1)


def find_file(model: str, *path: str) -> str | None:
    return cached_file(model, str(Path(*path)), _raise_exceptions_for_missing_entries=False)


def read_json(model: str, *path: str) -> Any:
    file = find_file(model, *path)
    return json.loads(Path(file).read_bytes()) if file else None


def load_pooling(model: str) -> Pooling:
    """The checkpoint's own pooling and dense layers, or the mean where it names none."""
    modes = ["mean"]
    layers: list[torch.nn.Module] = []
    for entry in read_json(model, "modules.json") or []:
        kind = entry["type"].rpartition(".")[2]
        if kind == "Pooling":
            modes = _read_modes(model, entry["path"])
        elif kind == "Dense":
            layers += _load_dense(model, entry["path"])
        elif kind == "Normalize":
            layers.append(_Normalize())
        elif kind != "Transformer":
            raise ExportError(f"{model} uses the module {entry['type']}, which cannot be exported.")
    return Pooling(modes, layers)


def _read_modes(model: str, folder: str) -> list[str]:
    config = read_json(model, folder, "config.json") or {}
    modes = config.get("pooling_mode") or [mode for flag, mode in MODE_OF_FLAG.items() if config.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or set(modes) - set(MODE_OF_FLAG.values()):
        raise ExportError(f"{folder}/config.json of {model} is missing, or names no known pooling mode.")
    return modes


def _load_dense(model: str, folder: str) -> list[torch.nn.Module]:
    config = read_json(model, folder, "config.json")
    if file := find_file(model, folder, "model.safetensors"):
        state = safetensors.torch.load_file(file)
    else:
        state = torch.load(cached_file(model, f"{folder}/pytorch_model.bin"), "cpu", weights_only=True)
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in state.items()})
    return [linear, getattr(torch.nn, config["activation_function"].rpartition(".")[2])()]
