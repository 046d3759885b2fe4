"""The gated delta rule and the sigmoid gate, against the reference and against themselves."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.engine.kernels.batches import same_bits
from tests.support.recurrence import SHAPES, check_against_the_reference, check_any_steps_give_the_same_bits
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.interface import DeltaShape


@pytest.fixture
def samples():
    return Samples(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("shape", [*SHAPES, DeltaShape(2, 6, 128, 128, 4)], ids=str)
def test_it_matches_the_reference(cpu, samples, shape):
    torch.set_num_threads(3)
    check_against_the_reference(cpu(), samples, shape, longest=70, tolerance=1e-4)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_steps_give_the_same_bits(cpu, samples, shape):
    torch.set_num_threads(2)
    check_any_steps_give_the_same_bits(cpu(), samples, shape, length=100)


@pytest.mark.parametrize(("read", "write"), [(2, 0), (0, 2), (-2, 0)])
def test_a_slot_outside_the_pool_is_refused_before_any_is_written(cpu, samples, read, write):
    rule, batch = samples.delta_rule(SHAPES[0], 2), samples.state_batch([(-1, [1]), (read, [write])])
    with pytest.raises(ValueError, match="a state is outside"):
        cpu().delta_rule(*samples.delta_inputs(rule.shape, 2), rule, batch)
    assert rule.states.isnan().all()


def test_a_batch_without_states_is_refused(cpu, samples):
    rule = samples.delta_rule(SHAPES[0], 2)
    with pytest.raises(ValueError, match="no states"):
        cpu().delta_rule(*samples.delta_inputs(rule.shape, 2), rule, samples.batch([(0, 2)]))
    narrow, batch = replace(rule, states=rule.states[:, 1:]), samples.state_batch([(-1, [-1, 0])])
    with pytest.raises(ValueError, match="states"):
        cpu().delta_rule(*samples.delta_inputs(rule.shape, 2), narrow, batch)


def test_the_sigmoid_gate(cpu):
    x, gates = torch.randn(5, 37), 40 * torch.randn(5, 37)
    gated = cpu().sigmoid_gate(x, gates)
    assert_close(gated, x * gates.sigmoid())
    assert same_bits(cpu().sigmoid_gate(x[3:4], gates[3:4]), gated[3:4])
