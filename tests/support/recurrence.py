"""What every implementation of the gated delta rule must do. Slots start as NaN."""

import random
from dataclasses import replace

import torch

from upwell_engine.kernels.gpu.self_check import row_error
from upwell_engine.kernels.interface import DeltaShape
from upwell_engine.kernels.reference import ReferenceKernels

SHAPES = [DeltaShape(2, 4, 16, 32, 4), DeltaShape(1, 2, 10, 19, 2), DeltaShape(2, 4, 20, 6, 6)]


def check_against_the_reference(kernels, samples, shape, longest, tolerance):
    """A step is a list of sequences: the slot that each reads, and the slot that each token writes."""
    steps = [
        [(-1, [0]), (-1, [-1, 1] + [-1] * longest + [2]), (-1, [])],
        # In place, a fork with drafts, another from the same slot, and padding.
        [(0, [0]), (1, [3, 4, 5]), (1, [-1, 6]), (-1, [-1])],
        # Its own slot first and another after, and a slot that another sequence has left.
        [(2, [2, -1, 7]), (4, [4]), (1, [1]), (-1, [5]), (0, [0]), (6, [3])],
        [(slot, [-1, slot]) for slot in range(8)],
    ]
    rule = samples.delta_rule(shape, 9)
    plain = replace(rule, states=rule.states.clone())
    for step in steps:
        batch = samples.state_batch(step)
        qkvz, gates = samples.delta_inputs(shape, len(batch.ids))
        gates[0], gates[-1] = 80, -80
        expected = ReferenceKernels(kernels.device).delta_rule(qkvz, gates, plain, batch)
        assert row_error(kernels.delta_rule(qkvz, gates, rule, batch), expected) < tolerance
    assert rule.states[8].isnan().all()


def check_any_steps_give_the_same_bits(kernels, samples, shape, length):
    """Each step runs beside a stranger, and goes on from any of its tokens, as after rejected drafts."""
    rule, (qkvz, gates), rng = (
        samples.delta_rule(shape, 4),
        samples.delta_inputs(shape, length),
        random.Random(0),
    )
    whole = kernels.delta_rule(qkvz, gates, rule, samples.state_batch([(-1, [-1] * length)]))
    start, slot = 0, -1
    while start < length:
        count = min(length - start, rng.choice([1, 1, 2, 3, length // 2]))
        kept, (target, last) = rng.choice([count, rng.randint(1, count)]), rng.sample(range(3), 2)
        writes = [-1] * (count - 1) + [last]
        writes[kept - 1] = target
        rows = [0, 1, *range(start, start + count)]
        batch = samples.state_batch([(-1, [-1, 3]), (slot, writes)])
        assert torch.equal(kernels.delta_rule(qkvz[rows], gates[rows], rule, batch), whole[rows])
        start, slot = start + kept, target
