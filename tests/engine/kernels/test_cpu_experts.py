"""The experts operation against the reference, and invariant to the bit."""

import pytest
import torch
from torch.testing import assert_close

from tests.engine.kernels.batches import same_bits
from tests.support.experts import MIXTURES, random_step, random_weights
from upwell_engine.kernels.experts import mix
from upwell_engine.kernels.gpu.self_check import row_error
from upwell_engine.kernels.reference import ReferenceKernels

HIDDEN, CHANNELS = 100, 41


def runner(kernels, name, weights):
    packed = kernels.pack_experts(MIXTURES[name], weights)
    return lambda x, scores, shared: kernels.experts(x, scores, packed, shared)


@pytest.mark.parametrize("name", MIXTURES)
def test_it_matches_the_reference(cpu, name):
    weights = random_weights(name, HIDDEN, CHANNELS)
    native, reference = runner(cpu(), name, weights), runner(ReferenceKernels(), name, weights)
    for rows in (0, 1, 7, 450):
        step = random_step(name, rows, HIDDEN)
        step[1][:2] = 0.5  # Ties.
        assert_close(native(*step), reference(*step), atol=2e-5, rtol=0)


@pytest.mark.parametrize("form", ["int8", "int4", "Q4_K", "Q6_K", "Q3_K", "Q8_0", "act-order", "MXFP4"])
def test_a_quantised_row_is_what_linear_layers_give_and_has_the_same_bits_in_any_company(cpu, form):
    name, method = "shared, not normalised", form if form.startswith("int") else None
    weights = random_weights(name, HIDDEN, CHANNELS, torch.bfloat16 if method else form)
    kernels, step = cpu(quantization=method), random_step(name, 300, HIDDEN)
    step[1][:, 0] += 3  # Most rows choose this one, which gives it several blocks of them.

    def run(x, index):
        up = kernels.pack_linear(weights.up[index], activation="gelu_tanh", gated=True)
        return kernels.linear(kernels.linear(x, up), kernels.pack_linear(weights.down[index]))

    native, routed = runner(kernels, name, weights), ReferenceKernels().pack_experts(MIXTURES[name], weights)
    assert row_error(whole := native(*step), mix(*step[:2], routed, step[2], run)) < 1e-5
    for threads, rows in (1, [5]), (3, [299]), (2, [8, 1, 4]), (4, list(range(40, 280))):
        torch.set_num_threads(threads)
        assert same_bits(native(*(each[rows] for each in step)), whole[rows])


def test_nan_stays_in_its_row_and_in_an_expert_that_nobody_chose(cpu):
    weights, step = random_weights("plain", HIDDEN, CHANNELS), random_step("plain", 9, HIDDEN)
    step[1][:, 4] = -torch.inf
    expected = runner(cpu(), "plain", weights)(*step)
    weights.up[4].fill_(torch.nan), weights.down[4].fill_(torch.nan)
    step[0][0] = step[1][0] = torch.nan
    assert same_bits(runner(cpu(), "plain", weights)(*step)[1:], expected[1:])


def test_wrong_shapes_are_refused(cpu):
    weights, (x, scores, _) = random_weights("plain", HIDDEN, CHANNELS), random_step("plain", 2, HIDDEN)
    native = runner(cpu(), "plain", weights)
    for step in (x[:, 1:], scores, None), (x, scores[:, :4], None), (x, scores[:, :5], x), (x, scores, x[1:]):
        with pytest.raises(ValueError, match="has the shape"):
            native(*step)
    weights.down[3] = weights.down[3][1:]
    with pytest.raises(ValueError, match="do not make"):
        runner(cpu(), "plain", weights)


def test_four_bit_floats_match_the_reference(cpu):
    kernels, matrix = cpu(), random_weights("plain", HIDDEN, CHANNELS, "MXFP4").up[0]
    halved = random_weights("plain", 96, CHANNELS, "MXFP4").up[0].narrow(1, 48, 48)
    for each in matrix, halved:
        x = torch.randn(9, each.shape[1])
        assert row_error(kernels.linear(x, kernels.pack_linear(each)), x @ each.dense().T) < 0.02
    assert torch.equal(kernels.embed(torch.arange(82), kernels.pack_embedding(matrix)), matrix.dense())
