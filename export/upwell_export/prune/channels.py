"""Removes channels from a layer's MLP: rows of the matrices that feed it, and columns of the one after."""

from dataclasses import replace

import torch
from torch import Tensor

from upwell_export.compression.layers import Layer, dense_parts
from upwell_export.compression.solver import inverse_factor
from upwell_export.errors import ExportError
from upwell_export.prune.zeros import lowest, unit_diagonal

ROUNDS = 16
# The quantised formats cut a row into groups, so the new width must suit them as the old one did.
WIDTH_MULTIPLES = (128, 64, 32, 16, 8, 1)


def narrower_width(width: int, share: float) -> int:
    multiple = next(
        each for each in WIDTH_MULTIPLES if width % each == 0 and (width >= 8 * each or each == 1)
    )
    narrower = round(width * (1 - share) / multiple) * multiple
    if not 0 < narrower < width:
        raise ExportError(
            f"--remove-channels {share} would leave {narrower} of the MLP's {width} channels, which go "
            f"{multiple} at a time. Give a share from {multiple / width:.3g} to {1 - multiple / width:.3g}."
        )
    return narrower


def by_magnitude(layer: Layer, width: int) -> Tensor:
    """Marks the channels to keep. A channel's effect grows with the product of its weights' norms."""
    _, mlp = dense_parts(layer.parts)
    scores = layer.tensors[f"{mlp.down.name}.weight"].norm(dim=0)
    for name in mlp.up.names:
        scores *= layer.tensors[f"{name}.weight"].norm(dim=1)
    return lowest(-scores, width)


def by_activation(weight: Tensor, width: int, input_norms: Tensor) -> Tensor:
    """Wanda's score for whole columns of the MLP's last matrix. Zeroes those that it does not mark."""
    kept = lowest(-weight.norm(dim=0) * input_norms, width)
    weight.masked_fill_(~kept, 0)
    return kept


def by_refitting(weight: Tensor, width: int, hessian: Tensor) -> Tensor:
    """As `by_activation`, with SparseGPT's costs, and the columns that remain are refitted by least squares.

    Two channels that copy each other are each cheap to lose, but not both. So they go in several rounds.
    """
    hessian, sizes = unit_diagonal(hessian)
    factor = inverse_factor(hessian)
    inverse, scaled, alive = factor.T @ factor, weight * sizes, torch.arange(len(sizes))
    del factor
    for rounds_left in range(ROUNDS, 0, -1):
        if count := (len(alive) - width) // rounds_left:
            gone = lowest(scaled.square().sum(0) / inverse.diagonal(), count)
            rows, stay = inverse[gone], ~gone
            shift = torch.linalg.solve(rows[:, gone], rows[:, stay])
            scaled = scaled[:, stay].addmm_(scaled[:, gone], shift, alpha=-1)
            inverse = inverse[stay][:, stay].addmm_(rows[:, stay].T, shift, alpha=-1)
            alive = alive[stay]
    weight.zero_()[:, alive] = scaled / sizes[alive]
    return torch.zeros(len(sizes), dtype=torch.bool).index_fill_(0, alive, True)


def narrowed(layer: Layer, kept: Tensor) -> Layer:
    (_, mlp), tensors = dense_parts(layer.parts), dict(layer.tensors)
    for name in mlp.up.shapes():
        tensors[name] = tensors[name][kept]
    tensors[f"{mlp.down.name}.weight"] = tensors[f"{mlp.down.name}.weight"][:, kept]
    return replace(layer, tensors=tensors)
