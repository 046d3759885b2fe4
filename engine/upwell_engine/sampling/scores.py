"""Log-probabilities of chosen tokens and their rivals, for the rows that ask."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from upwell_engine.kernels.transfer import HostCopy, integers
from upwell_engine.request import MAX_LOGPROBS, Logprob, Logprobs

Spell = Callable[[int], bytes]


def logprobs_of(logits: Tensor, rows: Tensor) -> Tensor:
    return logits.index_select(0, rows).log_softmax(dim=1)


def rank(logprobs: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    """Each token, its logprob and how many beat it; then the best tokens of its row, and their logprobs."""
    chosen = logprobs.expand(len(tokens), -1).gather(1, tokens[:, None].long())
    if len(logprobs) == len(tokens):
        better = (logprobs > chosen).sum(dim=1, dtype=torch.int32)
    else:
        ordered = logprobs[0].sort().values
        better = len(ordered) - torch.searchsorted(ordered, chosen[:, 0], right=True)
    # Always as many, so that the order of ties cannot depend on what a neighbour asked for.
    top = logprobs.topk(min(MAX_LOGPROBS, logprobs.shape[1]), dim=1)
    return tokens, chosen, better, top.indices.expand(len(tokens), -1), top.values.expand(len(tokens), -1)


class PendingScores:
    def __init__(self, logprobs: Tensor, tokens: Tensor, rivals: Sequence[int]) -> None:
        """Row i of `logprobs` scores tokens[i] and its rivals[i] best. One row may serve for all."""
        self._rivals = integers(rivals)
        self._copy = HostCopy(*rank(logprobs, tokens))

    def wait(self, spell: Spell) -> list[Logprobs]:
        """Makes objects only of what was asked for, and all in one pass: they are most of the cost."""
        tokens, chosen, better, top_tokens, top_logprobs = self._copy.arrays()
        most = self._rivals.max()
        ids = np.concatenate([tokens[:, None], top_tokens[:, :most]], axis=1)
        values = np.concatenate([chosen, top_logprobs[:, :most]], axis=1)
        ranks = np.arange(ids.shape[1])[None].repeat(len(ids), axis=0)
        kept = (ranks <= self._rivals[:, None]) & (ids != tokens[:, None])
        kept[:, 0], ranks[:, 0] = True, better + 1
        listed = ids[kept].tolist()
        entries = list(map(Logprob, listed, values[kept].tolist(), ranks[kept].tolist(), map(spell, listed)))
        return [entries[start:end] for start, end in pairwise([0, *kept.sum(axis=1).cumsum().tolist()])]
