"""Removes channels from a user's own module.

Torch-Pruning finds the group of layers that must lose a channel together: across residuals, norms and
concatenations. It takes an operation that it does not know for an elementwise one, so each group is checked.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from upwell_export.errors import ExportError, explained
from upwell_export.source import Source

PRUNABLE = (nn.Linear, nn.Conv2d)
# Any channel's loss shifts their statistics, so the check would fail a group that is right.
MIXING_NORMS = (nn.LayerNorm, nn.GroupNorm)
REMEDY = "Name the layers whose width forward() relies on in skip."


def remove(source: Source, layers: list[Any], share: float) -> list[nn.Module]:
    """Narrows `layers` in place, and returns those whose group failed the check."""
    import torch_pruning  # It imports matplotlib, which nothing else here should wait for.

    model, left_whole = source.module, []
    shapes = [each.shape for each in source.run(source.example).values()]
    frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
    staying = [
        each
        for each in model.modules()
        if isinstance(each, nn.MultiheadAttention) or (isinstance(each, PRUNABLE) and each not in layers)
    ]
    with explained(f"The model does not run with fewer channels. {REMEDY}"):
        with torch.enable_grad():  # Dependencies are read from autograd's graph.
            pruner = torch_pruning.pruner.BasePruner(
                model.requires_grad_(),
                source.arguments(source.example),
                torch_pruning.importance.GroupMagnitudeImportance(p=2),
                pruning_ratio=share,
                ignored_layers=staying,
                root_module_types=list(PRUNABLE),
                # A last operation of its own makes each output a node, even where a layer gives it.
                forward_fn=lambda module, inputs: [each * 1 for each in module(*inputs) if each.grad_fn],
            )
            for group in pruner.step(interactive=True):
                if any(link.target.type == torch_pruning.ops.OPTYPE.OUTPUT for link, _ in group):
                    continue
                members = [
                    (link.target.module, pruner.DG.is_out_channel_pruning_fn(link.handler), indices)
                    for link, indices in group
                ]
                if _is_closed(source, members):
                    group.prune()
                else:
                    left_whole += [module for module, makes, _ in members if makes]
        after = [each.shape for each in source.run(source.example).values()]
    if after != shapes:
        raise ExportError(f"With fewer channels, the model's outputs change shape. {REMEDY}")
    for name, each in model.named_parameters():
        each.requires_grad_(name not in frozen)
    return left_whole


def _is_closed(source: Source, members: list[tuple[Any, bool, list[int]]]) -> bool:
    """Whether nothing else reads the group's channels: with its readers cut off, its makers cannot matter.

    A member is a module, whether it makes the channels or reads them, and their indices there.
    """
    layers = [member for member in members if isinstance(member[0], PRUNABLE)]
    is_unchecked = any(
        isinstance(module, MIXING_NORMS)
        or (not makes and isinstance(module, nn.Module) and _reads_in_its_own_way(module))
        for module, makes, _ in members
    )
    if is_unchecked:
        return True
    saved = {each: each.data for layer, _, _ in layers for each in layer.parameters()}
    try:
        for each in saved:
            each.data = each.data.clone()
        for layer, makes, indices in layers:
            if not makes:
                layer.weight.data[:, [index for index in indices if index < layer.weight.shape[1]]] = 0
        expected = source.run(source.example)
        for layer, makes, indices in layers:
            for each in layer.parameters() if makes else ():
                each.data[indices] *= -2  # What a ReLU hid now shows, and columns that were cut stay zero.
        changed = source.run(source.example)
    finally:
        for each, data in saved.items():
            each.data = data
    return all(np.allclose(changed[name], expected[name], equal_nan=True) for name in expected)


def _reads_in_its_own_way(module: nn.Module) -> bool:
    """Such as an LSTM or a grouped convolution, whose weight's columns are not simply its inputs."""
    is_plain = isinstance(module, PRUNABLE) and getattr(module, "groups", 1) == 1
    return not is_plain and any(True for _ in module.parameters())
