import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.export.quantize.support import prose, tiny
from tests.support.checkpoints import load_reference, write_tiny_checkpoint
from upwell_engine.checkpoints.source import Source
from upwell_engine.settings import EngineSettings
from upwell_export.compare.weights import examine_weights
from upwell_export.quantize.pipeline import quantize


def examine(reference, model, **settings):
    variants = [EngineSettings(model=reference), EngineSettings(model=model, **settings)]
    return examine_weights([(each, Source.open(each.model)) for each in variants])[1]


def edited(model, folder, edit):
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    edit({name.removeprefix("model.layers."): tensor for name, tensor in tensors.items()})
    save_file(tensors, folder / "edited", metadata={"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")
    return str(folder)


def test_the_layers_of_other_families_are_left_unexamined(tiny_llama, tmp_path):
    assert examine(tiny_llama, write_tiny_checkpoint(tmp_path, "gemma4_text")) is None


def test_an_error_shows_in_its_own_layer(tiny_llama, tmp_path):
    pruned = edited(tiny_llama, tmp_path / "pruned", lambda t: t["1.mlp.up_proj.weight"].zero_())
    layers = load_reference(pruned)[0].model.layers
    mlp = load_reference(tiny_llama)[0].model.layers[1].mlp
    error = mlp.up_proj.weight.norm() / torch.cat([each.flatten() for each in mlp.parameters()]).norm()
    values = torch.cat([each.flatten() for each in layers.parameters() if each.dim() == 2]).detach()

    found = examine(tiny_llama, pruned)

    assert found.attention_error == [0, 0] and found.mlp_error == [0, pytest.approx(error.item())]
    assert found.zeros == pytest.approx(96 * 64 / len(values))
    in_middle_bin = (values.abs() < found.bound / len(found.histogram)).float().mean().item()
    shown = (values.abs() <= found.bound).float().mean().item()
    assert found.histogram[len(found.histogram) // 2] == pytest.approx(in_middle_bin, abs=1e-4)
    assert sum(found.histogram) == pytest.approx(shown, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [
        ({"dtype": "bfloat16"}, 0.001, 0.003),
        ({"quantization": "int8"}, 0.004, 0.01),
        ({"quantization": "int4"}, 0.05, 0.12),
    ],
)
def test_rounding_while_loading_counts(tmp_path, family, settings, low, high):
    model = write_tiny_checkpoint(tmp_path, family)
    found = examine(model, model, **settings)
    assert all(low < error < high for error in found.attention_error + found.mlp_error)


def test_scales_moved_between_tensors_are_no_error(tiny_llama, tmp_path):
    def rescale(t):
        hidden, values, channels = (torch.rand(size) + 0.5 for size in (64, 32, 96))
        t["0.input_layernorm.weight"] /= hidden
        for name in "qkv":
            t[f"0.self_attn.{name}_proj.weight"] *= hidden
        t["1.self_attn.v_proj.weight"] /= values[:, None]
        t["1.self_attn.o_proj.weight"] *= values.view(2, 16)[[0, 0, 1, 1]].flatten()
        t["1.mlp.up_proj.weight"] /= channels[:, None]
        t["1.mlp.down_proj.weight"] *= channels

    rescaled = edited(tiny_llama, tmp_path / "rescaled", rescale)
    logits = [load_reference(model)[0](torch.arange(9)[None]).logits for model in (tiny_llama, rescaled)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)

    found = examine(tiny_llama, rescaled)

    assert found.rescaled and max(found.attention_error + found.mlp_error) < 1e-6


@pytest.mark.parametrize(
    ("config", "attention_compares"),
    [({"intermediate_size": 64}, True), ({"num_hidden_layers": 1}, False), ({"family": "gpt2"}, False)],
)
def test_other_shapes_are_not_comparable(tiny_llama, tmp_path, config, attention_compares):
    found = examine(tiny_llama, write_tiny_checkpoint(tmp_path, **config))
    assert found.mlp_error is None and (found.attention_error is not None) == attention_compares
    assert sum(found.histogram) > 0.99


@pytest.mark.parametrize(
    ("family", "name", "method"),
    [("llama", "small.gguf", "rtn"), ("gpt2", "small", "gptq"), ("llama", "small", "awq")],
)
def test_quantised_checkpoints_are_read_as_the_weights_they_stand_for(tmp_path, family, name, method):
    source, text = tiny(tmp_path / "source", family), tmp_path / "text"
    text.write_text(prose(300))
    quantize(source, tmp_path / name, method=method, calibration=None if method == "rtn" else text)
    found = examine(source, str(tmp_path / name))
    assert found.rescaled == (method == "awq")
    # Rows in the wrong order, or a matrix the wrong way round, would give about 1.4.
    assert all(0.05 < error < 0.4 for error in found.attention_error + found.mlp_error)
