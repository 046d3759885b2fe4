from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.export.quantize.support import FAMILIES, divergences, tiny
from upwell_export.compression import walk
from upwell_export.compression.layers import LayeredModel
from upwell_export.quantize import gptq
from upwell_export.quantize.awq import rescale
from upwell_export.quantize.grid import Grid, Scheme
from upwell_export.quantize.pipeline import quantize

SCHEMES = [Scheme(4, 32, symmetric=True), Scheme(4, 32, symmetric=False), Scheme(8, 32, symmetric=True)]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_codes_stand_for_values_within_a_step_even_in_odd_groups(scheme):
    torch.manual_seed(0)
    weight = torch.randn(5, 64)
    weight[0], weight[1], weight[2], weight[3] = 0, 3, -weight[2].abs() - 1, 1e-12
    rounded = Grid.spanning(weight, scheme).round(weight)
    scales, zeros = (each.float().repeat_interleave(32, 1) for each in (rounded.scales, rounded.zeros))
    values = (rounded.codes - zeros) * scales
    assert scheme.lowest <= rounded.codes.min() and rounded.codes.max() <= scheme.highest
    assert ((values - weight).abs() <= scales.abs()).all()
    assert not values[0].any()


@pytest.mark.parametrize("scheme", SCHEMES[:2], ids=str)
def test_a_searched_grid_is_better_in_all_and_worse_for_no_group(scheme):
    torch.manual_seed(0)
    weight = torch.randn(64, 64)

    def cost(errors):
        return errors.square().sum(2)

    plain, searched = (
        cost((grid.nearest(weight) - weight).view(64, 2, 32))
        for grid in (Grid.spanning(weight, scheme), Grid.searched(weight, scheme, cost))
    )
    assert (searched <= plain).all() and searched.sum() < 0.93 * plain.sum()


@pytest.mark.parametrize("family", FAMILIES)
def test_awq_scaling_alone_changes_no_output(checkpoint, family, monkeypatch):
    monkeypatch.setattr(walk, "matmul_dtype", lambda: torch.float32)
    monkeypatch.setattr("upwell_export.quantize.awq.EXPONENTS", (1.0,))
    model, tokens = LayeredModel(checkpoint(family)), torch.arange(3, 83).view(2, 40)
    layer, before, after = model.layer(0), walk.Stream(model, tokens), walk.Stream(model, tokens)
    stages = list(before.through(layer))
    hessians = [stage.hessian() for stage in stages]
    for stage, hessian in zip(stages, hessians, strict=True):
        rescale(layer, stage.weights, hessian, stage.inputs.abs().mean(0), SCHEMES[1])
    rescaled = list(after.through(layer))
    assert torch.allclose(after.hidden, before.hidden, atol=1e-4)
    changed = [
        not torch.allclose(new.inputs, old.inputs, atol=1e-3)
        for new, old in zip(rescaled, stages, strict=True)
    ]
    assert changed == [True, True, True, family != "gpt2"]
    for stage, hessian in zip(rescaled, hessians, strict=True):
        assert torch.allclose(stage.hessian(), hessian, atol=1e-4)


@pytest.mark.parametrize(("family", "suffix"), [("llama", ""), ("qwen3", ".gguf"), ("gpt2", "")])
def test_calibrated_methods_beat_rounding_on_other_text(family, suffix, texts, tmp_path):
    source = tiny(tmp_path / "source", family)
    tensors = load_file(Path(source, "model.safetensors"))
    for name, tensor in tensors.items():
        if name.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight")):
            # As in trained models, a few inputs are much larger than the rest.
            tensor /= 3
            tensor[::16] *= 10
    save_file(tensors, Path(source, "model.safetensors"))
    calibrations = {"rtn": None, "gptq": texts[0], "awq": texts[0]}
    results = [
        quantize(source, tmp_path / f"{method}{suffix}", method=method, calibration=text).output
        for method, text in calibrations.items()
    ]
    by_rtn, by_gptq, by_awq = divergences(source, results, texts[1])
    assert by_gptq < 0.6 * by_rtn and by_awq < 0.6 * by_rtn


def test_gptq_aims_at_the_float_models_residual_stream(monkeypatch):
    monkeypatch.setattr(gptq, "TOKENS_AT_ONCE", 48)
    torch.manual_seed(0)
    weight, inputs, ideal_inputs = torch.randn(8, 16), torch.randn(200, 16), torch.randn(200, 16)
    hidden, ideal_hidden = torch.randn(200, 8), torch.randn(200, 8).sign()
    hessian, pull = gptq._toward_residual(
        weight, walk.Stage({}, inputs), walk.Stage({}, ideal_inputs), hidden, ideal_hidden
    )
    best = torch.linalg.lstsq(inputs, ideal_hidden + ideal_inputs @ weight.T - hidden).solution.T
    assert torch.allclose(weight + pull @ hessian.inverse(), best, atol=1e-4)


def test_gptq_on_few_tokens_does_not_fit_their_chance_correlations(monkeypatch):
    torch.manual_seed(0)
    weight, inputs = torch.randn(64, 256), torch.randn(300, 256)

    def error():
        hessian, pull = walk.mean_square(inputs), torch.zeros_like(weight)
        grid, solved = gptq.round_with_feedback(weight, hessian, pull, SCHEMES[0], len(inputs))
        torch.testing.assert_close(grid.nearest(solved), solved)
        return (solved - weight).square().sum()  # The error on fresh inputs, which are independent.

    shrunk = error()
    monkeypatch.setattr(gptq, "SHRINKAGE", 0)
    assert shrunk < 0.6 * error()


def test_gptq_leaves_the_weights_of_silent_inputs_finite():
    weight = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    grid, solved = gptq.round_with_feedback(weight, torch.zeros(32, 32), 0 * weight, SCHEMES[0], 512)
    assert torch.equal(solved, grid.nearest(weight))


@pytest.mark.parametrize(
    ("width", "context", "samples"), [(96, 512, 12), (4864, 4096, 38), (18944, 4096, 64), (768, 128, 24)]
)
def test_wider_models_get_more_text(checkpoint, width, context, samples):
    model = replace(LayeredModel(checkpoint("llama")).architecture, mlp_size=width, context=context)
    assert gptq.samples_needed(model) == samples
