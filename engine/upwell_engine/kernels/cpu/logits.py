"""Penalties and masks in NumPy, which finds a row's few counted tokens several times faster than PyTorch."""

import numpy as np
import torch
from torch import Tensor

from upwell_engine.kernels.interface import Penalties


def penalize(logits: Tensor, penalties: Penalties) -> None:
    table, all_counts = logits.numpy(), penalties.counts.numpy()
    each = zip(penalties.rows.tolist(), penalties.slots.tolist(), penalties.strengths.numpy(), strict=True)
    for row, slot, (repetition, presence, frequency) in each:
        seen = np.flatnonzero(all_counts[slot] != 0)
        values, counts = table[row, seen], (all_counts[slot, seen] >> 1).astype(np.float32)
        repeated = np.where(values > 0, values / repetition, values * repetition)
        table[row, seen] = repeated - (counts > 0) * (presence + frequency * counts)


def mask(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    for row, bits in zip(rows.tolist(), allowed.numpy(), strict=True):
        forbidden = np.unpackbits(~bits, count=logits.shape[1], bitorder="little").view(np.bool_)
        logits[row].masked_fill_(torch.from_numpy(forbidden), -torch.inf)
