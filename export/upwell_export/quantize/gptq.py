"""GPTQ (Frantar et al., 2022): round one input's weights at a time, and let the rest make up for the error.

The target is the float model's output, not the float weights' output on inputs that earlier rounding has
already disturbed. So each matrix also takes back what it can of the error before it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from upwell_engine.models.linear import RowParallelLinear
from upwell_export.compression.layers import Layer, LayeredModel
from upwell_export.compression.solver import inverse_factor, solve
from upwell_export.compression.walk import TOKENS_AT_ONCE, Stage, Stream, mean_product
from upwell_export.quantize.grid import Grid, Rounded, Scheme


def gptq(model: LayeredModel, scheme: Scheme, tokens: Tensor) -> Iterator[tuple[Layer, dict[str, Rounded]]]:
    adding = {linear.name for linear in model.parts.find(RowParallelLinear)}
    stream, original = Stream(model, tokens), Stream(model, tokens)

    def round_stage(stage: Stage, ideal: Stage) -> dict[str, Rounded]:
        """A function of its own, so that one stage's large buffers are gone before the next one's."""
        weight = torch.cat(list(stage.weights.values()))
        if stage.weights.keys() & adding:
            hessian, pull = _toward_residual(weight, stage, ideal, stream.hidden, original.hidden)
        else:
            hessian, pull = stage.hessian(), weight @ mean_product(ideal.inputs - stage.inputs, stage.inputs)
        grid, solved = round_with_feedback(weight, hessian, pull, scheme)
        sizes = [len(each) for each in stage.weights.values()]
        parts = zip(solved.split(sizes), grid.scales.split(sizes), grid.zeros.split(sizes), strict=True)
        return {
            name: Grid(scheme, scales, zeros).round(own.copy_(values))
            for (name, own), (values, scales, zeros) in zip(stage.weights.items(), parts, strict=True)
        }

    for layer in model.layers("GPTQ"):
        stages = zip(stream.through(layer), original.through(layer.copy()), strict=True)
        yield layer, {name: matrix for pair in stages for name, matrix in round_stage(*pair).items()}


def _toward_residual(
    weight: Tensor, stage: Stage, ideal: Stage, hidden: Tensor, ideal_hidden: Tensor
) -> tuple[Tensor, Tensor]:
    """The Hessian, and the mean of (what the outputs lack) xᵀ. This mends the residual stream's drift too."""
    # Norms divide an error by the size of its token's state, and a few tokens' states are huge.
    sizes = ideal_hidden.norm(dim=1, keepdim=True)
    shares = (sizes.median() / sizes).nan_to_num(1).clamp(max=1).to(stage.inputs.dtype)
    lacking, turned = ideal_hidden - hidden, weight.T.to(stage.inputs.dtype)
    # In pieces, because the MLP's activations are the largest thing in memory.
    for start in range(0, len(lacking), TOKENS_AT_ONCE):
        rows = slice(start, start + TOKENS_AT_ONCE)
        lacking[rows] += (ideal.inputs[rows] - stage.inputs[rows]) @ turned
    return mean_product(stage.inputs, stage.inputs, shares), mean_product(lacking, stage.inputs, shares)


def round_with_feedback(weight: Tensor, hessian: Tensor, pull: Tensor, scheme: Scheme) -> tuple[Grid, Tensor]:
    """A grid, and the matrix on it. `hessian` is reordered in place.

    The busiest inputs go first, while most others can still make up for them. The grid is fixed beforehand,
    so groups stay runs of neighbouring inputs and no reader needs to know the order.
    """
    order = hessian.diagonal().argsort(descending=True, stable=True)
    back = order.argsort()
    factor = inverse_factor(hessian.copy_(hessian[order[:, None], order]))
    target = weight[:, order] + pull[:, order] @ factor.T @ factor
    harm = factor.diagonal()[back].pow(-2).view(-1, scheme.group_size)
    grid = Grid.searched(target[:, back], scheme, lambda errors: errors.square_().mul_(harm).sum(2))

    scales, zeros = grid.scales[..., 0].T.contiguous(), grid.zeros[..., 0].T.contiguous()
    ladders = list(zip(scales, scheme.lowest - zeros, scheme.highest - zeros, strict=True))
    groups = (order // scheme.group_size).tolist()

    def nearest(index: int, columns: Tensor, pivots: Tensor) -> Tensor:
        scale, lowest, highest = ladders[groups[index]]
        return (columns[0] / scale).round_().clamp_(lowest, highest).mul_(scale)

    return grid, solve(target, factor, nearest)[:, back]
