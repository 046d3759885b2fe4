"""Chooses weights to set to zero: by magnitude, by Wanda or by SparseGPT. Matrices are [outputs, inputs]."""

from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor

from upwell_export.compression.solver import BLOCK, inverse_factor, solve
from upwell_export.errors import ExportError

Sparsity = float | Literal["2:4"]
"""The share of weights to zero, or two of every four neighbouring inputs."""
HALF_WORD = 1 << 16


def read_share(name: str, value: float | str, alternative: str = "") -> float:
    try:
        if 0 < float(value) < 1:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ExportError(f"{name} must be above 0 and below 1, such as 0.5{alternative}, not {value}.")


def read_sparsity(name: str, value: float | str) -> Sparsity:
    return "2:4" if value == "2:4" else read_share(name, value, ", or else 2:4")


def lowest(scores: Tensor, count: int) -> Tensor:
    """Marks exactly `count` in each row, however many scores tie."""
    chosen = scores.topk(count, largest=False, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, chosen, True)


def _weakest(scores: Tensor, sparsity: Sparsity, rivals: int) -> Tensor:
    """Each run of `rivals` scores loses its own share."""
    rivals, count = (4, 2) if sparsity == "2:4" else (rivals, round(sparsity * rivals))
    return lowest(scores.reshape(-1, rivals), count).view(scores.shape)


def magnitude(weight: Tensor, sparsity: Sparsity) -> None:
    weight.masked_fill_(_weakest(weight.abs(), sparsity, weight.numel()), 0)


def wanda(weight: Tensor, sparsity: Sparsity, input_norms: Tensor) -> None:
    """Sun et al., 2023: a weight counts for its size times its input's, against the rest of its row."""
    weight.masked_fill_(_weakest(weight.abs() * input_norms, sparsity, weight.shape[1]), 0)


def unit_diagonal(hessian: Tensor, least: float = 0.0) -> tuple[Tensor, Tensor]:
    """The Hessian of inputs that are divided by their sizes, and those sizes, which are at least `least`.

    Damping is a share of the mean diagonal, so a few huge activations would otherwise drown all the rest.
    """
    sizes = hessian.diagonal().sqrt()
    sizes = sizes.clamp(min=max(least, 1e-6 * (sizes.max().item() or 1.0)))
    return hessian.div_(sizes).div_(sizes[:, None]), sizes


def sparsegpt(weights: Iterable[Tensor], sparsity: Sparsity, hessian: Tensor) -> None:
    """Frantar and Alistarh, 2023: the weights that remain make up for each one that goes."""
    # Small inputs stay small. Scaled up, one that is all but silent would be given huge weights to make up
    # for the others, and those would leave no precision to the rest of their row once it is quantised.
    hessian, sizes = unit_diagonal(hessian, least=hessian.diagonal().median().sqrt().item())
    factor = inverse_factor(hessian)
    span, doomed = 4 if sparsity == "2:4" else BLOCK, torch.empty(0)

    def decide(index: int, columns: Tensor, pivots: Tensor) -> Tensor:
        nonlocal doomed
        if index % span == 0:
            costs = (columns[:span] / pivots[:span, None]).abs().T
            doomed = _weakest(costs, sparsity, costs.numel()).T.contiguous()
        return columns[0].masked_fill(doomed[index % span], 0)

    for weight in weights:
        weight.copy_(solve(weight * sizes, factor, decide) / sizes)


def global_shares(read: Callable[[], Iterable[Tensor]], sparsity: float) -> list[float]:
    """What share of each tensor is among the smallest `sparsity` of them all.

    The bits of a positive float sort as it does. So one pass finds the threshold's upper 16 bits and a second
    its lower 16, with one tensor in memory at a time.
    """
    upper = torch.zeros(HALF_WORD, dtype=torch.long)
    for weight in read():
        upper += torch.bincount(_bits(weight) >> 16, minlength=HALF_WORD)
    wanted = round(sparsity * int(upper.sum()))
    bucket = int(torch.searchsorted(upper.cumsum(0), wanted))
    sizes, rows = [], []
    for bits in map(_bits, read()):
        # Bin 0 counts all that is below the bucket, and the last bin all that is above it.
        bins = (bits - (bucket * HALF_WORD - 1)).clamp_(0, HALF_WORD + 1)
        rows.append(torch.bincount(bins, minlength=HALF_WORD + 2))
        sizes.append(len(bits))
    counts = torch.stack(rows)
    threshold = int(torch.searchsorted(counts.sum(0).cumsum(0), wanted))
    below, tied = counts[:, :threshold].sum(1), counts[:, threshold]
    # 16-bit weights tie by the million. Each tensor gives up the same part of its ties.
    running = (tied.cumsum(0).double() * (wanted - below.sum()) / tied.sum().clamp(min=1)).round()
    taken = below + running.diff(prepend=running.new_zeros(1))
    return [count / size for count, size in zip(taken.tolist(), sizes, strict=True)]


def _bits(weight: Tensor) -> Tensor:
    return weight.detach().cpu().float().abs().flatten().view(torch.int32)
