"""The layer-by-layer walk and the solver, which pruning uses too."""

import gc
import json
import weakref
from pathlib import Path

import pytest
import torch

from tests.export.quantize.support import FAMILIES, tiny
from tests.support.checkpoints import load_reference
from upwell_export.compression import walk
from upwell_export.compression.layers import LayeredModel
from upwell_export.compression.solver import DAMPINGS, inverse_factor, refine, solve
from upwell_export.errors import ExportError

TOKENS = torch.randint(3, 259, (3, 40), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@torch.no_grad()
def test_each_linear_layer_sees_what_it_sees_in_transformers(
    checkpoint, family, dtype, tolerance, monkeypatch
):
    monkeypatch.setattr(walk, "matmul_dtype", lambda: dtype)
    monkeypatch.setattr(walk, "TOKENS_AT_ONCE", 80)
    network, seen = load_reference(checkpoint(family))[0], {}
    for name, module in network.named_modules():
        module.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({name: inputs}))
    network(TOKENS)

    model = LayeredModel(checkpoint(family))
    stream = walk.Stream(model, TOKENS)
    for layer in model.layers("Walking"):
        stages = list(stream.through(layer))
        assert len(stages) == 4
        for stage in stages:
            for name in stage.weights:
                inputs = seen[layer.prefix + name][0].flatten(0, 1)
                hessian = inputs.T @ inputs / len(inputs)
                assert (stage.inputs - inputs).norm() < tolerance * inputs.norm()
                assert (stage.hessian() - hessian).norm() < tolerance * hessian.norm()
                assert torch.allclose(stage.input_norms(), hessian.diagonal().sqrt(), rtol=3 * tolerance)


def test_later_stages_see_changed_weights(checkpoint):
    model = LayeredModel(checkpoint("llama"))
    stages = walk.Stream(model, TOKENS).through(model.layer(0))
    next(stages).weights["self_attn.v_proj"].zero_()
    assert not next(stages).inputs.any()
    assert model.layer(0).tensors["self_attn.v_proj.weight"].all()


def test_a_matrix_that_adds_to_the_residual_stream_finds_it_as_it_is_there(checkpoint, monkeypatch):
    monkeypatch.setattr(walk, "matmul_dtype", lambda: torch.float32)
    model = LayeredModel(checkpoint("llama"))
    stream, plain = walk.Stream(model, TOKENS), walk.Stream(model, TOKENS)
    expected = stream.hidden.clone()
    for stage in stream.through(model.layer(0)):
        if len(stage.weights) == 1:
            torch.testing.assert_close(stream.hidden, expected)
            expected += stage.inputs @ next(iter(stage.weights.values())).T
    plain.advance(model.layer(0))
    torch.testing.assert_close(stream.hidden, expected)
    torch.testing.assert_close(plain.hidden, expected)


def test_only_one_layers_weights_and_one_piece_of_text_are_held(checkpoint, monkeypatch, request):
    monkeypatch.setattr(walk, "TOKENS_AT_ONCE", 80)
    model, rows = LayeredModel(checkpoint("llama")), set()
    stream, layer = walk.Stream(model, TOKENS), model.layer(0)
    memory = weakref.ref(layer.tensors["mlp.up_proj.weight"].untyped_storage())
    gc.disable()
    request.addfinalizer(gc.enable)
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda _, x: rows.update(map(len, x))):
        assert len(list(stream.through(layer))) == 4
    del layer
    assert (memory(), rows) == (None, {1, 2})


@pytest.mark.parametrize("setting", [{"pad_token_id": 9999}, {"attn_implementation": "flash_attention_2"}])
def test_settings_that_the_engine_ignores_change_nothing(checkpoint, tmp_path, setting):
    config = Path(tiny(tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    ours, usual = (walk.Stream(LayeredModel(str(each)), TOKENS) for each in (tmp_path, checkpoint("llama")))
    assert torch.equal(ours.hidden, usual.hidden)


def test_the_solver_makes_the_least_squares_amends_across_blocks():
    torch.manual_seed(0)
    inputs, weight, zeroed = torch.randn(900, 300) @ torch.randn(300, 300), torch.randn(5, 300), 150
    hessian = inputs.T @ inputs / len(inputs)
    solved = solve(weight, inverse_factor(hessian), lambda index, columns, _: columns[0] * (index >= zeroed))
    damped = hessian + DAMPINGS[0] * hessian.diagonal().mean() * torch.eye(300)
    best = torch.linalg.solve(damped[zeroed:, zeroed:], damped[zeroed:] @ weight.T).T
    assert not solved[:, :zeroed].any()
    assert torch.allclose(solved[:, zeroed:], best, atol=1e-3)


def test_refining_moves_each_weight_to_its_best_value_across_blocks():
    torch.manual_seed(0)
    inputs, target = torch.randn(900, 300) + torch.randn(900, 1), 5 * torch.randn(5, 300)
    hessian, solved = inputs.T @ inputs / len(inputs), target.round()
    expected = solved.clone()
    for index, row in enumerate(hessian):
        expected[:, index] = (expected[:, index] + (target - expected) @ row / row[index]).round()
    refine(solved, target, hessian, lambda _, ideal: ideal.round())
    assert torch.equal(solved, expected) and not torch.equal(solved, target.round())


def test_the_symmetric_product_equals_the_whole_one(monkeypatch):
    monkeypatch.setattr(walk, "TOKENS_AT_ONCE", 80)
    x, shares = torch.randn(200, 300), torch.rand(200, 1)
    torch.testing.assert_close(walk.mean_square(x, shares), walk.mean_product(x, x, shares))


def test_silent_inputs_are_solvable_and_infinite_ones_are_refused():
    assert inverse_factor(torch.zeros(4, 4)).isfinite().all()
    with pytest.raises(ExportError, match="not finite"):
        inverse_factor(torch.full((4, 4), torch.inf))
