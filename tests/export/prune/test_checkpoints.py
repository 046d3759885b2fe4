import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.export.prune.support import FAMILIES, prose, tiny
from tests.export.quantize.support import divergences
from tests.support.checkpoints import load_reference
from upwell_engine import LLM, SamplingParams
from upwell_engine.models.config import read_architecture
from upwell_export import ExportError
from upwell_export.prune.pipeline import prune
from upwell_server.cli.prune import command

IDS = torch.arange(3, 63)[None]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(prose(600))
    return path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("source"))


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def test_at_half_both_calibrated_methods_beat_magnitude(tmp_path, text):
    network, _ = load_reference(folder := tiny(tmp_path / "source"))
    for name, parameter in network.named_parameters():
        if "layernorm" in name:  # Trained models have a few inputs far larger than the rest.
            parameter.data *= torch.randn(64).exp() / 3
    network.save_pretrained(folder)
    outputs = {method: tmp_path / method for method in ("magnitude", "wanda", "sparsegpt")}
    for method, output in outputs.items():
        summary = prune(folder, output, method=method, calibration=None if method == "magnitude" else text)
        assert "50.0% of 61,440 weights are zero" in str(summary)
    (held_out := tmp_path / "held-out.txt").write_text(prose(600, seed=1))
    magnitude, wanda, sparsegpt = divergences(folder, outputs.values(), held_out)
    assert magnitude > wanda > sparsegpt


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt"])
def test_two_of_four_runs_along_the_inputs_and_changes_nothing_else(tmp_path, text, method):
    folder = tiny(tmp_path / "source", "gpt2", dtype=torch.bfloat16)
    calibration = None if method == "magnitude" else text
    prune(folder, tmp_path / "pruned", method=method, sparsity="2:4", calibration=calibration)
    old, new = weights(folder), weights(tmp_path / "pruned")
    assert old.keys() == new.keys()
    for name, tensor in new.items():
        assert tensor.dtype == torch.bfloat16
        if ".h." in name and tensor.dim() == 2:  # GPT-2 stores [inputs, outputs].
            assert ((tensor.T == 0).reshape(-1, 4).sum(1) == 2).all()
        else:
            assert torch.equal(tensor, old[name])


def test_a_global_threshold_takes_more_from_a_matrix_of_small_weights(tmp_path):
    folder, small = tiny(tmp_path / "source"), "model.layers.1.mlp.up_proj.weight"
    save_file(weights(folder) | {small: weights(folder)[small] / 100}, Path(folder, "model.safetensors"))
    prune(folder, tmp_path / "pruned", method="magnitude", sparsity=0.3, globally=True)
    new = weights(tmp_path / "pruned")
    assert not new[small].any()
    assert sum((each == 0).sum() for name, each in new.items() if "_proj" in name) == 0.3 * 61_440


@pytest.mark.parametrize(
    ("family", "method"),
    (dict.fromkeys(FAMILIES, "sparsegpt") | {"llama": "wanda", "mistral": "magnitude"}).items(),
)
def test_idle_layers_and_channels_are_the_ones_removed(tmp_path, text, family, method):
    windowed = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 2}
    options = {"llama": {"mlp_bias": True}, "qwen2": windowed}.get(family, {})
    folder = tiny(
        tmp_path / "source", family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 3}, **options
    )
    network, _ = load_reference(folder)
    for name, parameter in network.named_parameters():
        if re.search(r"\.1\..*(o_proj|down_proj|c_proj)", name):
            parameter.data.zero_()
        elif re.search(r"mlp\.(down|c)_proj\.weight", name):
            (parameter.data if family == "gpt2" else parameter.data.T)[1::2] = 0
    network.save_pretrained(folder)

    output = tmp_path / "pruned"
    summary = prune(folder, output, method=method, remove_channels=0.5, remove_layers=1, calibration=text)
    assert "Layers: 3 -> 2 (without 1)" in str(summary)
    old, new = read_architecture(Path(folder)), read_architecture(output)
    assert (new.mlp_size, new.windows) == (old.mlp_size // 2, old.windows[::2])
    torch.testing.assert_close(load_reference(output)[0](IDS).logits, network(IDS).logits, atol=1e-4, rtol=0)
    assert divergences(folder, [output], text)[0] < 1e-4


def test_refitting_beats_dropping_channels(source, tmp_path, text):
    outputs = {method: tmp_path / method for method in ("wanda", "sparsegpt")}
    for method, output in outputs.items():
        prune(source, output, method=method, remove_channels=0.5, calibration=text)
    dropped, refitted = divergences(source, outputs.values(), text)
    assert refitted < 0.8 * dropped


def test_the_defaults_need_no_text_and_say_that_zeros_are_not_faster(source, tmp_path, capsys):
    command(source, tmp_path / "pruned", samples=4)
    out, err = capsys.readouterr()
    assert re.search(r"zero \(sparsegpt\)\nZeros alone do not .* faster.*perplexity +\S+ -> ", out, re.DOTALL)
    assert "Sampling text" in err and "Pruning: 100%" in err
    (answer,) = LLM(tmp_path / "pruned").generate("the", SamplingParams(max_tokens=4, ignore_eos=True))
    assert len(answer.outputs[0].token_ids) == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sparsity": "50%"}, "--sparsity must be above 0 and below 1, such as 0.5, or else 2:4, not 50%"),
        ({"sparsity": "nan"}, "--sparsity must be"),
        ({"sparsity": "1"}, "--sparsity must be"),
        ({"sparsity": "0.5", "remove_layers": 1}, "Prune in two runs"),
        ({"globally": True}, "--global needs --method magnitude"),
        ({"method": "magnitude", "globally": True, "sparsity": "2:4"}, "--global needs"),
        ({"method": "magnitude", "samples": 4}, "reads no text"),
        ({"remove_layers": 2}, "below the model's 2, not 2"),
        ({"remove_layers": 0}, "at least 1"),
        ({"remove_channels": 0.0}, "--remove-channels must be"),
        ({"remove_channels": 0.01}, "would leave 96 of the MLP's 96"),
        ({"remove_channels": 0.99}, "would leave 0 of"),
        ({"calibration": Path("absent.txt")}, "absent.txt"),
    ],
)
def test_bad_options_are_refused_before_any_work(source, tmp_path, capsys, options, cause):
    with pytest.raises(SystemExit, match=f"upwell prune: .*{cause}.*\nNothing was written"):
        command(source, tmp_path / "pruned", **options)
    assert not list(tmp_path.iterdir())
    assert "layer/s" not in capsys.readouterr().err


def test_layers_that_scale_by_their_number_are_not_renumbered(tmp_path):
    folder = tiny(tmp_path / "source", "gpt2", scale_attn_by_inverse_layer_idx=True)
    with pytest.raises(ExportError, match="cannot be renumbered"):
        prune(folder, tmp_path / "pruned", remove_layers=1)


def test_a_damaged_last_layer_leaves_no_output(tmp_path):
    folder, name = tiny(tmp_path / "source"), "model.layers.1.mlp.up_proj.weight"
    save_file(weights(folder) | {name: torch.full((96, 64), torch.nan)}, Path(folder, "model.safetensors"))
    with pytest.raises(ExportError, match="holds NaN"):
        prune(folder, tmp_path / "pruned", method="magnitude")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
