import pytest
import torch

from upwell_export.prune import channels, zeros


def problem(inputs=192, outputs=24):
    """A matrix, and inputs that are correlated and differ in size, as a real layer's do."""
    torch.manual_seed(0)
    x = (torch.randn(2000, 32) @ torch.randn(32, inputs) / 4 + torch.randn(2000, inputs)) * torch.randn(
        inputs
    ).exp()
    return torch.randn(outputs, inputs), x


@pytest.mark.parametrize("sparsity", [0.25, 0.5, "2:4"])
def test_each_method_zeroes_its_share_and_errs_less_than_the_last(sparsity):
    weight, x = problem()
    pruned = [weight.clone() for _ in range(3)]
    zeros.magnitude(pruned[0], sparsity)
    zeros.wanda(pruned[1], sparsity, x.square().mean(0).sqrt())
    zeros.sparsegpt([pruned[2]], sparsity, x.T @ x / len(x))
    for each in pruned:
        if sparsity == "2:4":
            assert ((each == 0).view(-1, 4).sum(1) == 2).all()
        else:
            assert (each == 0).sum() == sparsity * weight.numel()
    errors = [(x @ (each - weight).T).square().mean() for each in pruned]
    assert errors[0] > 1.2 * errors[1] > 1.4 * errors[2]


def test_magnitude_ranks_a_whole_matrix_and_wanda_each_row():
    weight = torch.tensor([[1.0, -2.0, 3.0, -4.0], [50.0, -60.0, 70.0, 0.5]])
    by_size, by_input = weight.clone(), weight.clone()
    zeros.magnitude(by_size, 0.5)
    zeros.wanda(by_input, 0.5, torch.tensor([10.0, 1.0, 1.0, 1.0]))
    assert by_size.tolist() == [[0, 0, 0, -4], [50, -60, 70, 0]]
    assert by_input.tolist() == [[1, 0, 0, -4], [50, 0, 70, 0]]


def test_sparsegpt_is_not_drowned_by_one_huge_input_or_stopped_by_a_dead_one():
    weight, x = problem()
    x[:, 5] = 0
    plain, scaled, gains = weight.clone(), weight.clone(), torch.ones(192)
    gains[x.norm(dim=0).argmax()] = 4096
    zeros.sparsegpt([plain], 0.5, x.T @ x / len(x))
    zeros.sparsegpt([scaled.div_(gains)], 0.5, (x * gains).T @ (x * gains) / len(x))
    torch.testing.assert_close(scaled * gains, plain)
    assert not plain[:, 5].any()


@pytest.mark.parametrize("sparsity", [0.5, "2:4"])
def test_sparsegpt_gives_no_huge_weight_to_an_input_that_is_all_but_silent(sparsity):
    weight, x = problem()
    x[:, 150] *= 1e-4 / x[:, 150].std()  # As behind a norm whose gain is almost zero.
    largest = weight.abs().max()
    zeros.sparsegpt([weight], sparsity, x.T @ x / len(x))
    assert weight[:, 150].abs().max() < largest


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sparsity", [1e-6, 0.3, 0.9])
def test_the_global_threshold_is_exact_even_among_ties(dtype, sparsity):
    torch.manual_seed(0)
    weights = [(torch.randn(rows, 50) * gain).to(dtype) for rows, gain in [(40, 1), (70, 0.2), (10, 5)]]
    ordered = torch.cat([each.flatten() for each in weights]).abs().sort().values
    for weight, share in zip(weights, zeros.global_shares(lambda: weights, sparsity), strict=True):
        zeros.magnitude(weight, share)
    left = torch.cat([each[each != 0] for each in weights]).abs().sort().values
    assert torch.equal(left, ordered[round(sparsity * len(ordered)) :])


def test_refitting_keeps_one_of_each_pair_of_twin_channels_and_loses_almost_nothing():
    torch.manual_seed(0)
    x, weight = torch.randn(2000, 8).repeat(1, 2), torch.randn(24, 16)
    refitted = weight.clone()
    kept = channels.by_refitting(refitted, 8, x.T @ x / len(x))
    assert kept.view(2, 8).sum(0).tolist() == [1] * 8
    assert not refitted[:, ~kept].any()
    assert (x @ (refitted - weight).T).norm() < 0.02 * (x @ weight.T).norm()


@pytest.mark.parametrize(
    ("width", "share", "left"), [(1536, 0.25, 1152), (1536, 0.3, 1024), (96, 0.5, 48), (7, 0.3, 5)]
)
def test_a_new_width_still_suits_quantisation(width, share, left):
    assert channels.narrower_width(width, share) == left
