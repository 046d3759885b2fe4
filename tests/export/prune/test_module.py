import pytest
import torch
from torch import nn

from upwell_export import ExportError, prune_module


class Net(nn.Module):
    """Has what ties channels together: norms, a residual, a depthwise layer, a concatenation, a flatten."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(
            nn.Conv2d(8, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 8, 1)
        )
        self.side = nn.Conv2d(8, 4, 1)
        self.mix = nn.Conv2d(12, 12, 1)
        self.hidden, self.head = nn.Linear(12 * 4 * 4, 32), nn.Linear(32, 6)

    def forward(self, image):
        x = self.stem(image)
        x = x + self.block(x)
        return self.head(self.hidden(self.mix(torch.cat([x, self.side(x)], 1)).flatten(1)).relu())


def net():
    torch.manual_seed(0)
    return Net().eval(), torch.randn(2, 3, 4, 4)


def test_idle_channels_go_from_every_layer_that_shares_them_and_the_result_exports(exported):
    model, image = net()
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.BatchNorm2d) and layer is not model.head:
            layer.weight.data[::2] = layer.bias.data[::2] = 0
            layer.weight.data[1::2] *= 5
    pruned = prune_module(model, image, remove_channels=0.5)
    small = pruned.module
    assert [small.stem[0].out_channels, small.block[0].out_channels, small.side.out_channels] == [4, 8, 2]
    assert (small.hidden.weight.shape, small.head.weight.shape) == ((16, 96), (6, 16))
    assert (
        pruned.parameters == sum(each.numel() for each in small.parameters()) < pruned.parameters_before / 3
    )
    assert pruned.mse < 1e-8 and model.hidden.out_features == 32
    _, run = exported(small, example_inputs=image)
    other = torch.randn(5, 3, 4, 4)
    torch.testing.assert_close(run(image=other)[0], model(other), atol=1e-3, rtol=1e-4)


def test_skipped_layers_outputs_and_frozen_parameters_stay_as_they_are():
    model, image = net()
    model.side.requires_grad_(False)
    with torch.no_grad():
        small = prune_module(nn.Sequential(model, nn.Softmax(1)), image, remove_channels=0.5, skip=["0.stem"])
    small = small.module[0]
    assert [small.block[3].out_channels, small.block[0].out_channels, small.head.out_features] == [8, 8, 6]
    assert small.hidden.weight.requires_grad and not small.side.weight.requires_grad


def test_magnitude_per_layer_globally_and_two_of_four():
    model, image = net()
    local = prune_module(model, image, sparsity=0.5)
    overall = prune_module(model, image, sparsity=0.5, globally=True)
    assert local.sparsity == overall.sparsity == 0.5 and "Zeros alone" in str(local)
    assert local.mse == pytest.approx((local.module(image) - model(image)).square().mean().item())
    old, new = model.stem[0].weight, local.module.stem[0].weight
    assert torch.equal(new, old * (old.abs() > old.abs().median()))
    assert (overall.module.stem[0].weight == 0).float().mean() < 0.3
    fours = prune_module(model, image, sparsity="2:4", skip=["stem", "block.2"]).module
    assert ((fours.block[0].weight == 0).view(-1, 4).sum(1) == 2).all() and fours.stem[0].weight.all()


class Tangled(nn.Module):
    def __init__(self, tangle):
        super().__init__()
        self.left, self.right, self.tangle = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1), tangle
        self.hidden, self.head = nn.Linear(8 * 4 * 4, 8), nn.Linear(8, 2)

    def forward(self, image):
        joined = torch.cat([self.left(image), self.right(image)], 1)
        return self.head(self.hidden(self.tangle(joined).flatten(1)).tanh())


@pytest.mark.parametrize("tangle", [lambda x: x.flip(1), lambda x: x.permute(0, 2, 3, 1)])
def test_channels_that_cannot_be_followed_are_left_whole_and_named(tangle):
    _, image = net()
    pruned = prune_module(Tangled(tangle), image, remove_channels=0.5)
    assert pruned.left_whole == ["left", "right"] and "left, right" in str(pruned)
    assert pruned.module.hidden.weight.shape == (4, 128)


class FixedWidth(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 12), nn.Linear(12, 2)

    def forward(self, x):
        return self.last(self.first(x).view(len(x), 12))


def test_a_width_that_forward_spells_out_is_reported():
    with pytest.raises(ExportError, match=r"does not run with fewer channels.*skip"):
        prune_module(FixedWidth(), torch.ones(2, 4), remove_channels=0.5)
    with pytest.raises(ExportError, match="No channel could go"):
        prune_module(FixedWidth(), torch.ones(2, 4), remove_channels=0.5, skip=["first"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "Give sparsity"),
        ({"sparsity": 50}, "sparsity must be above 0 and below 1"),
        ({"sparsity": "2:4"}, "stem.0 has 3"),
        ({"remove_channels": 0.5, "globally": True}, "globally needs"),
        ({"sparsity": 0.5, "skip": ["trunk"]}, "no such submodule"),
        ({"sparsity": 0.5, "skip": [""]}, "no Linear or Conv2d"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(ExportError, match=cause):
        prune_module(*net(), **options)
