"""Log-probabilities of chosen tokens, for the rows that ask."""

from typing import NamedTuple

import torch
from torch import Tensor

from upwell_engine.kernels.transfer import HostCopy
from upwell_engine.request import MAX_LOGPROBS


class Score(NamedTuple):
    """The token at `position`, under the model's own distribution."""

    position: int
    token: int
    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class PendingScores:
    def __init__(self, logprobs: Tensor, tokens: Tensor, positions: list[int]) -> None:
        """Row i of `logprobs` predicts positions[i], where tokens[i] stands. One row may serve for all."""
        self._positions = positions
        chosen = logprobs.expand(len(tokens), -1).gather(1, tokens[:, None].long())
        if len(logprobs) == len(tokens):
            ranks = (logprobs > chosen).sum(dim=1, dtype=torch.int32) + 1
        else:
            ordered = logprobs[0].sort().values
            ranks = len(ordered) - torch.searchsorted(ordered, chosen[:, 0], right=True) + 1
        # Always as many, so that the order of ties cannot depend on what a neighbour asked for.
        top = logprobs.topk(min(MAX_LOGPROBS, logprobs.shape[1]), dim=1)
        self._copy = HostCopy(tokens, chosen[:, 0], ranks, top.indices, top.values)

    def wait(self) -> list[Score]:
        tokens, logprobs, ranks, *tops = self._copy.lists()
        tops = [rows * (len(tokens) // len(rows)) for rows in tops]
        return [
            Score(*fields) for fields in zip(self._positions, tokens, logprobs, ranks, *tops, strict=True)
        ]
