"""Prunes the Linear and Conv2d layers of a user's own module, ahead of export."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from upwell_export.errors import ExportError
from upwell_export.modules import load_module
from upwell_export.prune import module_channels, zeros
from upwell_export.prune.module_channels import PRUNABLE
from upwell_export.source import Source

Layers = dict[str, nn.Linear | nn.Conv2d]


@dataclass(frozen=True)
class Pruned:
    module: nn.Module
    """A copy, on the CPU and in eval mode."""
    parameters_before: int
    parameters: int
    sparsity: float
    """The share of zeros among the weights of the Linear and Conv2d layers that were not skipped."""
    mse: float
    cosine: float
    """These two compare its outputs with the original's, on the example inputs."""
    left_whole: list[str]
    """Layers that kept their channels, because where those go could not be followed."""

    def __str__(self) -> str:
        lines = [
            f"Parameters: {self.parameters_before:,} -> {self.parameters:,}; {self.sparsity:.1%} zeros",
            f"Outputs on the example: MSE {self.mse:.3g}, cosine {self.cosine:.4f}",
        ]
        if self.left_whole:
            lines.append(
                f"Left whole, since their channels could not be followed: {', '.join(self.left_whole)}"
            )
        if self.parameters == self.parameters_before:
            lines.append("Zeros alone do not make a model smaller or faster. remove_channels does.")
        return "\n".join(lines)


def prune_module(
    model: nn.Module,
    example_inputs: Any,
    *,
    sparsity: float | str | None = None,
    globally: bool = False,
    remove_channels: float | None = None,
    skip: Sequence[str] = (),
) -> Pruned:
    """Removes a share of each layer's output channels, then zeroes a share of the weights, by magnitude.

    `example_inputs` is as for `export`. `skip` names submodules whose weights and output channels stay.
    """
    if sparsity is None and remove_channels is None:
        raise ExportError("Give sparsity, remove_channels or both.")
    pattern = None if sparsity is None else zeros.read_sparsity("sparsity", sparsity)
    share = None if remove_channels is None else zeros.read_share("remove_channels", remove_channels)
    if globally and pattern in (None, "2:4"):
        raise ExportError("globally needs a sparsity such as 0.5.")
    source = load_module(model, example_inputs, dynamic_axes={}, max_length=None)
    copy = source.module.get_submodule("module")
    layers, before, expected = _layers(copy, skip), _count(copy), _outputs(source)
    left_whole = []
    if share:
        left_whole = module_channels.remove(source, list(layers.values()), share)
        if _count(copy) == before:
            raise ExportError(
                "No channel could go: each layer is skipped, makes an output, or cannot be followed."
            )
    if pattern:
        _zero(layers, pattern, globally)
    ours, theirs = (torch.cat([each.flatten() for each in side]) for side in (_outputs(source), expected))
    weights = _weights(layers)
    zeroed = sum(int((each == 0).sum()) for each in weights) / sum(each.numel() for each in weights)
    mse, cosine = F.mse_loss(ours, theirs).item(), F.cosine_similarity(ours, theirs, dim=0).item()
    return Pruned(
        copy,
        before,
        _count(copy),
        zeroed,
        mse,
        cosine,
        [name for name in layers if layers[name] in left_whole],
    )


def _layers(model: nn.Module, skip: Sequence[str]) -> Layers:
    named, skipped = dict(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    for name in [skip] if isinstance(skip, str) else skip:
        if name not in named:
            raise ExportError(f"skip names {name}, and the model has no such submodule.")
        skipped.update(named[name].modules())
    layers = {
        name: each for name, each in named.items() if isinstance(each, PRUNABLE) and each not in skipped
    }
    if not layers:
        raise ExportError("The model has no Linear or Conv2d layer to prune.")
    for name, layer in layers.items():
        if not isinstance(layer.weight, nn.Parameter):
            raise ExportError(f"{name} computes its weight, as under weight_norm. Undo that, or skip it.")
        if not layer.weight.isfinite().all():
            raise ExportError(f"The weight of {name} holds NaN or infinity.")
    return layers


def _weights(layers: Layers) -> list[Tensor]:
    """A weight that layers share counts once."""
    return [each.data for each in {id(layer.weight): layer.weight for layer in layers.values()}.values()]


def _count(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters())


def _outputs(source: Source) -> list[Tensor]:
    return [torch.tensor(each).double() for each in source.run(source.example).values()]


def _zero(layers: Layers, sparsity: zeros.Sparsity, globally: bool) -> None:
    for name, layer in layers.items():
        if sparsity == "2:4" and (inputs := layer.weight.shape[1]) % 4:
            raise ExportError(f"2:4 needs inputs in fours, and {name} has {inputs}. Add it to skip.")
    weights = _weights(layers)
    shares = zeros.global_shares(lambda: weights, float(sparsity)) if globally else [sparsity] * len(weights)
    for weight, share in zip(weights, shares, strict=True):
        zeros.magnitude(weight.movedim(1, -1), share)  # 2:4 runs along a convolution's input channels.
