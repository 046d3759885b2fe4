"""What GPTQ and SparseGPT share: fix one column of a matrix at a time, and let later ones make up for it."""

from collections.abc import Callable

import torch
from torch import Tensor

from upwell_export.errors import ExportError

BLOCK = 128
DAMPINGS = (0.01, 0.1, 1.0)

Decide = Callable[[int, Tensor, Tensor], Tensor]
"""Takes (index, columns, pivots) and returns the final value of column `index`, as [outputs].

`columns` is [n, outputs]: the present values from that column to the end of its block of BLOCK. `pivots` is
[n]. Moving a weight of column i by d adds (d / pivots[i])² to the squared error.
"""


def inverse_factor(hessian: Tensor) -> Tensor:
    """The upper triangular U for which UᵀU is the inverse of the damped Hessian."""
    size = hessian.diagonal().mean().item() or 1.0
    for damping in DAMPINGS:
        # Factoring in reverse order gives U's inverse, without ever inverting the Hessian itself.
        backwards = hessian.flip(0, 1)
        backwards.diagonal().add_(damping * size)
        lower, failed = torch.linalg.cholesky_ex(backwards)
        del backwards
        if not failed and lower.diagonal().isfinite().all():
            # Each of these is over a gigabyte in a 7B model, so at most two exist at once.
            inverse = torch.eye(len(lower)).T
            torch.linalg.solve_triangular(lower, inverse, upper=False, out=inverse)
            del lower
            inverse = inverse.flip(0, 1)
            return inverse.contiguous()
    raise ExportError("The model's activations on the calibration text are not finite.")


def solve(weight: Tensor, factor: Tensor, decide: Decide) -> Tensor:
    """Returns the decided [outputs, inputs] matrix. `factor` is from `inverse_factor`."""
    columns = weight.T.clone(memory_format=torch.contiguous_format)
    for start in range(0, len(columns), BLOCK):
        end = start + BLOCK
        block, local = columns[start:end], factor[start:end, start:end]
        pivots, errors = local.diagonal(), torch.empty_like(block)
        for at in range(len(block)):
            final = decide(start + at, block[at:], pivots[at:])
            torch.div(block[at] - final, pivots[at], out=errors[at])
            block[at] = final
            block[at + 1 :].addr_(local[at, at + 1 :], errors[at], alpha=-1)
        columns[end:].addmm_(factor[start:end, end:].T, errors, alpha=-1)
    return columns.T


def refine(solved: Tensor, target: Tensor, hessian: Tensor, nearest: Callable[[int, Tensor], Tensor]) -> None:
    """One sweep of coordinate descent over `solved`, in place, which never raises its error from `target`.

    `solve` fixes a column before it knows how the later ones round. Here each takes its best value given all
    the others. `nearest` takes a column's index and its ideal values, and gives the nearest allowed ones.
    """
    columns = solved.T
    lacking = torch.sub(target.T, columns, out=torch.empty(columns.shape))
    for start in range(0, len(columns), BLOCK):
        end = start + BLOCK
        # A silent input has a row of zeros, and stays as it is.
        rows = (hessian[start:end] / hessian.diagonal()[start:end, None]).nan_to_num_(0)
        block, local = columns[start:end], rows[:, start:end].T.contiguous()
        ideals, moves = torch.addmm(block, rows, lacking), torch.empty_like(block)
        for at, (column, ideal, move) in enumerate(zip(block, ideals, moves, strict=True)):
            torch.sub(nearest(start + at, ideal), column, out=move)
            ideals[at + 1 :].addr_(local[at, at + 1 :], move, alpha=-1)
        block += moves
        lacking[start:end] -= moves
