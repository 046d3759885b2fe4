"""The native sampler picks the reference's tokens."""

import itertools

import pytest
import torch

from upwell_engine.kernels import reference
from upwell_engine.kernels.interface import Draws

EVERY_FILTER = list(itertools.product([0, 0.3, 1, 5], [0, 1, 2, 50, 600, 10**6], [1, 0.9, 0.2], [0, 0.05, 1]))


def draws_for(settings):
    temperature, top_k, top_p, min_p = torch.tensor(settings, dtype=torch.float32).T
    keys = torch.randint(-(2**63), 2**63 - 1, (len(settings),))
    return Draws(temperature, top_k.int(), top_p, min_p, keys, all_greedy=False, any_filter=True)


@pytest.mark.parametrize("vocabulary", [1, 3, 16, 127, 128, 259, 7001])
@pytest.mark.parametrize("kind", ["smooth", "ties", "masked"])
def test_every_filter(cpu, vocabulary, kind):
    logits = torch.randn(len(EVERY_FILTER), vocabulary) * 3
    if kind == "ties":
        logits = logits.round()
    if kind == "masked":
        logits[:, 1:][torch.rand(len(logits), vocabulary - 1) < 0.97] = -torch.inf
    draws, before = draws_for(EVERY_FILTER), logits.clone()
    expected = reference.sample(logits, draws)
    torch.set_num_threads(2)
    assert torch.equal(cpu().sample(logits, draws), expected)
    assert torch.equal(logits, before)


def test_a_real_vocabulary(cpu):
    settings = [(0.7, 50, 0.9, 0), (1, 0, 0.95, 0), (1, 0, 1, 0), (1e-5, 0, 1, 0)] * 6
    logits, draws = torch.randn(len(settings), 50257) * 3, draws_for(settings)
    assert torch.equal(cpu().sample(logits, draws), reference.sample(logits, draws))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("share", [0.5, 1])
def test_broken_logits_still_give_a_token(cpu, poison, share):
    logits = torch.randn(len(EVERY_FILTER), 300)
    tokens = cpu().sample(
        logits.masked_fill(torch.rand_like(logits) <= share, poison), draws_for(EVERY_FILTER)
    )
    assert tokens.min() >= 0
    assert tokens.max() < 300
