"""Matrices that come quantised, against their plain float32 form."""

from dataclasses import replace

import pytest
import torch

from tests.engine.kernels.batches import same_bits
from tests.support.quantized import FORMS, random_quantized
from upwell_engine.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()


def unrounded_inputs(rows, inputs):
    """Whole numbers that reach 127 in every run of 16, however it is ordered, so int8 holds them exactly."""
    return (torch.randint(0, 2, (rows, inputs)) * 254 - 127).float()


@pytest.mark.parametrize("form", FORMS)
def test_codes_and_scales_are_kept_exactly_at_every_remainder(cpu, form):
    kernels = cpu(quantization="int4")
    for outputs, inputs in [(n, 272) for n in (1, 7, 8, 15, 16, 17, 33, 65)] + [(9, k) for k in (1, 31, 300)]:
        weight, bias = random_quantized(outputs, inputs, form), torch.randn(outputs)
        dense, x = weight.dense(), unrounded_inputs(7, inputs)
        looked_up = kernels.embed(torch.arange(outputs).int(), kernels.pack_embedding(weight))
        assert torch.equal(looked_up, dense), (outputs, inputs)
        error = kernels.linear(x, kernels.pack_linear(weight, bias)) - (x @ dense.T + bias)
        assert error.abs().max() <= 1e-5 * (x.abs() @ dense.abs().T).max() + 1e-6, (outputs, inputs)


@pytest.mark.parametrize("form", FORMS)
def test_a_row_is_accurate_and_has_the_same_bits_in_any_batch_on_any_threads(cpu, form):
    kernels, weight, bias, x = (
        cpu(),
        random_quantized(106, 272, form),
        torch.randn(106),
        torch.randn(420, 272),
    )
    packed, plain = (
        each.pack_linear(weight, bias, activation="silu", gated=True) for each in (kernels, REFERENCE)
    )
    whole, expected = kernels.linear(x, packed), REFERENCE.linear(x, plain)
    assert (whole - expected).norm() < 0.012 * expected.norm()
    for count in [*range(14), 192, 193]:
        torch.set_num_threads(1 + count % 3)
        rows = torch.randperm(len(x))[:count]
        assert same_bits(kernels.linear(x[rows], packed), whole[rows]), count


@pytest.mark.parametrize(
    ("form", "code", "weight"), [("Q4_0", 255, 7), ("Q8_0", 127, 127), ("Q8_0", -128, -128)]
)
def test_the_largest_codes_do_not_saturate(cpu, form, code, weight):
    kernels, matrix = cpu(), random_quantized(3, 64, form)
    matrix.codes.fill_(code), matrix.scales.fill_(1)
    x = torch.tensor([[127.0], [-127.0]]).expand(2, 64)
    assert torch.equal(kernels.linear(x, kernels.pack_linear(matrix)), x[:, :3] * 64 * weight)


@pytest.mark.parametrize("form", ["Q4_K", "Q8_0"])
def test_zero_and_nan_rows_stay_to_themselves(cpu, form):
    kernels, x = cpu(), torch.randn(4, 256)
    x[0], x[1], x[2, 3] = 0, torch.nan, torch.inf
    weights = kernels.pack_linear(random_quantized(40, 256, form))
    y = kernels.linear(x, weights)
    assert not y[0].any()
    assert same_bits(y[3:], kernels.linear(x[3:], weights))


@pytest.mark.parametrize("form", FORMS)
def test_packing_takes_no_more_memory(cpu, form):
    weight = random_quantized(64, 1536, form)
    assert len(cpu().pack_linear(weight).referents["layer"].referents["data"]) <= 1.01 * weight.nbytes


def test_parts_that_disagree_never_reach_the_library(cpu):
    weight = random_quantized(8, 64, "act-order")
    for wrong in (
        {"shape": (9, 64)},
        {"zeros": weight.zeros[:, :1]},
        {"order": weight.order + 1},
        {"group": 8},
    ):
        with pytest.raises(ValueError, match=r"do not fit|each input once|not supported"):
            cpu().pack_linear(replace(weight, **wrong))


@pytest.mark.parametrize(("multiply", "width"), [(False, 5), (True, 19)])
def test_join(cpu, multiply, width):
    left, right = torch.randn(9, 19), torch.randn(9, width)
    assert torch.equal(cpu().join(left, right, multiply), REFERENCE.join(left, right, multiply))


@pytest.mark.parametrize("form", sorted(set(FORMS) - {"act-order"}))
def test_a_ranks_part_is_the_same_weights(form):
    weight = random_quantized(6, 576, form)
    for start, length in [(288, 288), (192, 192), (432, 144)]:
        part = weight.narrow(1, start, length).narrow(0, 2, 3)
        part.check()
        assert torch.equal(part.dense(), weight.dense()[2:5, start : start + length])
