"""Packed matmuls, embeddings and norms against the reference."""

import pytest
import torch
from torch.testing import assert_close

from tests.engine.kernels.batches import int32, same_bits
from upwell_engine.kernels.interface import Norm
from upwell_engine.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
FORMATS = [
    (torch.float32, None),
    (torch.float16, None),
    (torch.bfloat16, None),
    (torch.bfloat16, "int8"),
    (torch.float16, "int4"),
]
# The largest error of one output, over the size that an output of that row has.
TOLERANCE = {None: 1e-5, "int8": 0.06, "int4": 0.4}


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
def test_every_remainder_of_outputs_and_inputs(cpu, dtype, quantization):
    kernels = cpu(torch.float32, quantization)
    for outputs, inputs in [(n, 70) for n in range(1, 67)] + [(33, k) for k in range(1, 131)]:
        weight, bias, x = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs), torch.randn(3, inputs)
        error = kernels.linear(x, kernels.pack_linear(weight, bias)) - (x @ weight.float().T + bias)
        usual = x.norm(dim=1, keepdim=True) * weight.float().norm(dim=1) / inputs**0.5
        assert (error.abs() <= TOLERANCE[quantization] * usual + 1e-6).all(), (outputs, inputs)


def test_the_default_cache_lets_bfloat16_weights_round_their_inputs_and_no_more(cpu):
    kernels = cpu()
    for inputs in range(1, 131):
        weight, x = torch.randn(33, inputs).bfloat16(), torch.randn(13, inputs)
        met = x.bfloat16().float() if kernels.name in ("amx", "avx512bf16") else x
        assert_close(kernels.linear(x, kernels.pack_linear(weight)), met @ weight.float().T)


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(cpu, dtype, quantization):
    kernels = cpu(quantization=quantization)
    weights = kernels.pack_linear(
        torch.randn(106, 200).to(dtype), torch.randn(106), activation="silu", gated=True
    )
    x = torch.randn(420, 200)
    alone = torch.cat([kernels.linear(row[None], weights) for row in x])
    for count in [*range(27), 192, 193, 400]:
        torch.set_num_threads(1 + count % 3)
        rows = torch.randperm(len(x))[:count]
        assert same_bits(kernels.linear(x[rows], weights), alone[rows]), count


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations(cpu, activation, gated):
    x = torch.randn(8, 24) * torch.tensor([0, 0.01, 0.1, 0.3, 1, 1, 3, 100])[:, None]
    for outputs in range(2, 70, 6):
        weight, bias = torch.randn(outputs, 24), torch.randn(outputs)
        actual, expected = (
            kernels.linear(x, kernels.pack_linear(weight, bias, activation=activation, gated=gated))
            for kernels in (cpu(), REFERENCE)
        )
        assert ((actual - expected).norm(dim=1) <= 1e-5 * expected.norm(dim=1) + 1e-6).all()


@pytest.mark.parametrize(("quantization", "limit"), [("int8", 0.015), ("int4", 0.08)])
def test_quantisation_survives_outliers(cpu, quantization, limit):
    weight, x = torch.randn(128, 576), torch.randn(16, 576) + 2
    x[:, 7] *= 30
    weight[:, 7] /= 3
    kernels = cpu(quantization=quantization)
    actual = kernels.linear(x, kernels.pack_linear(weight))
    assert relative_error(actual, x @ weight.T) < 2 * limit
    plain = torch.randn(16, 576)
    assert relative_error(kernels.linear(plain, kernels.pack_linear(weight)), plain @ weight.T) < limit


def test_the_largest_codes_do_not_saturate(cpu):
    # One spike per block rotates to +-127 everywhere, in both the weights and the activations.
    weight = torch.zeros(2, 8192)
    weight[0, ::64], weight[1, ::64] = 1, -1
    kernels = cpu(quantization="int8")
    assert_close(kernels.linear(weight, kernels.pack_linear(weight)), weight @ weight.T)


@pytest.mark.parametrize(("quantization", "limit"), [("int8", 0.02), ("int4", 0.1)])
def test_inputs_that_follow_the_weights_do_not_overflow(cpu, quantization, limit):
    # A row times itself has the largest sums that its length allows, and few spikes rotate to even sizes.
    rows = torch.randn(64, 256) * (torch.rand(64, 256) < torch.logspace(-1.7, 0, 64)[:, None])
    rows[:, 0], kernels = 1, cpu(quantization=quantization)
    for sign in (1, -1):
        actual = kernels.linear(sign * rows, kernels.pack_linear(rows)).diagonal()
        assert_close(actual, sign * rows.square().sum(1), rtol=limit, atol=0)


def test_int4_takes_at_most_four_and_a_half_bits(cpu):
    packed = cpu(quantization="int4").pack_linear(torch.randn(960, 576))
    assert 8 * len(packed.referents["data"]) <= 4.5 * 960 * 576


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
def test_zero_and_nan_rows_stay_to_themselves(cpu, dtype, quantization):
    kernels = cpu(quantization=quantization)
    weight, x = torch.randn(40, 70).to(dtype), torch.randn(4, 70)
    weight[5], x[0], x[1], x[2, 3] = 0, 0, torch.nan, torch.inf
    weights = kernels.pack_linear(weight)
    y = kernels.linear(x, weights)
    assert not y[0].any()
    assert y[3, 5].abs() < 1e-20
    assert same_bits(y[3:], kernels.linear(x[3:], weights))


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
def test_strides_do_not_matter(cpu, dtype, quantization):
    kernels = cpu(quantization=quantization)
    weight, x = torch.randn(75, 90).to(dtype)[3:, ::2].T, torch.randn(72, 5).T
    expected = kernels.linear(x.contiguous(), kernels.pack_linear(weight.contiguous()))
    assert same_bits(kernels.linear(x, kernels.pack_linear(weight)), expected)


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
def test_embeddings(cpu, dtype, quantization):
    kernels = cpu(quantization=quantization)
    table, ids = torch.randn(77, 100).to(dtype), torch.randperm(77).int()
    assert torch.equal(kernels.embed(ids, kernels.pack_embedding(table)), table[ids].float())
    tied = kernels.embed(ids, kernels.pack_embedding(table, kernels.pack_head(table)))
    assert relative_error(tied, table[ids].float()) <= (0.01 if quantization else 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_finite_16_bit_weight_is_kept_exactly(cpu, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    table, kernels = values.nan_to_num(0, 0, 0).view(256, 256), cpu()
    assert torch.equal(kernels.embed(int32(range(256)), kernels.pack_embedding(table)), table.float())


@pytest.mark.parametrize("layer_norm", [False, True])
def test_add_norm_at_every_width(cpu, layer_norm):
    for width in [*range(4, 40), 576]:
        norm = Norm(torch.randn(width), torch.randn(width) if layer_norm else None, 1e-5)
        x = torch.randn(14, width) + 1
        for residual in (None, torch.randn(14, width)):
            expected = REFERENCE.add_norm(x, residual, norm)
            assert_close(cpu().add_norm(x, residual, norm), expected, atol=2e-5, rtol=1e-5)


def test_take_rows(cpu):
    x = torch.randn(30, 7)
    for rows in ([], [29], [0, 3, 4, 17]):
        assert torch.equal(cpu().take_rows(x, int32(rows)), x[rows])
