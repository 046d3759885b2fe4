"""GPTQ (Frantar et al., 2022): round one input's weights at a time, and let the rest make up for the error.

The target is the float model's output, not the float weights' output on inputs that earlier rounding has
already disturbed. So each matrix also takes back what it can of the error before it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from upwell_engine.models.architecture import Architecture
from upwell_engine.models.linear import RowParallelLinear
from upwell_export.compression.layers import Layer, LayeredModel, linear_shapes
from upwell_export.compression.samples import LENGTH, SAMPLES
from upwell_export.compression.solver import DAMPINGS, inverse_factor, refine, solve
from upwell_export.compression.walk import TOKENS_AT_ONCE, Stage, Stream, mean_product, mean_square
from upwell_export.quantize.grid import Grid, Rounded, Scheme

# Much of what a few thousand tokens show is chance, and fitting it harms other text. So the correlations
# between inputs are discounted, the more so the fewer tokens there are for each input, and only a share of
# the earlier error is taken back.
SHRINKAGE = 2.0
PULL = 0.5
SWEEPS = 2
TOKENS_PER_INPUT = 4
FEWEST_SAMPLES = 12


def samples_needed(model: Architecture) -> int:
    """The time taken grows with the text, and the text needed with the inputs of the widest matrix."""
    tokens = TOKENS_PER_INPUT * max(inputs for _, inputs in linear_shapes(model).values())
    return min(max(math.ceil(tokens / min(LENGTH, model.context)), FEWEST_SAMPLES), SAMPLES)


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
        grid, solved = round_with_feedback(weight, hessian, pull, scheme, len(stage.inputs))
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
    return mean_square(stage.inputs, shares), mean_product(lacking, stage.inputs, shares)


@torch.inference_mode()  # Its many small operations then cost less.
def round_with_feedback(
    weight: Tensor, hessian: Tensor, pull: Tensor, scheme: Scheme, tokens: int
) -> tuple[Grid, Tensor]:
    """A symmetric grid, and the matrix on it. `hessian`, a mean over `tokens`, is overwritten.

    The busiest inputs go first, while most others can still make up for them. The grid is fixed beforehand,
    so groups stay runs of neighbouring inputs and no reader needs to know the order.
    """
    hessian.diagonal().mul_(1 + SHRINKAGE * len(hessian) / tokens)
    order = hessian.diagonal().argsort(descending=True, stable=True)
    back = order.argsort()
    factor = inverse_factor(torch.index_select(hessian[order], 1, order, out=hessian))
    target = weight[:, order].addmm_(pull[:, order] @ factor.T, factor, alpha=PULL)
    harm = factor.diagonal()[back].pow(-2).view(-1, scheme.group_size)
    grid = Grid.searched(target[:, back], scheme, lambda errors: errors.square_().mul_(harm).sum(2))

    by_group = grid.scales[..., 0].T.contiguous().unbind()
    scales = [by_group[group] for group in (order // scheme.group_size).tolist()]
    lowest, highest = scheme.lowest - scheme.middle, scheme.highest - scheme.middle

    def nearest(index: int, column: Tensor) -> Tensor:
        return (column / scales[index]).round_().clamp_(lowest, highest).mul_(scales[index])

    solved = solve(target, factor, lambda index, columns, _: nearest(index, columns[0]))
    del factor
    hessian.diagonal().add_(DAMPINGS[0] * hessian.diagonal().mean())
    for _ in range(SWEEPS):
        refine(solved, target, hessian, nearest)
    return grid, solved[:, back]
