import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.export.quantize.support import tiny
from upwell_engine import LLM, SamplingParams
from upwell_engine.runtime import host
from upwell_export.errors import ExportError
from upwell_export.prune.pipeline import prune
from upwell_export.quantize.pipeline import quantize
from upwell_server.cli.quantize import command


def test_the_defaults_end_in_a_model_that_generates_and_an_account(
    upwell_here, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result = upwell_here("quantize", checkpoint("llama"), "-o", "small", "--samples", 4)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Wrote small (GPTQ format) by gptq on 512 tokens")
    assert re.search(r"4 bits in groups of 32.*size .* -> .*perplexity .* -> ", result.stdout, re.DOTALL)
    assert "Sampling text" in result.stderr and "GPTQ: 100%" in result.stderr
    (answer,) = LLM(tmp_path / "small").generate("the", SamplingParams(max_tokens=4, ignore_eos=True))
    assert len(answer.outputs[0].token_ids) == 4


def test_the_default_group_is_the_largest_that_suits_and_every_stored_bit_counts(tmp_path):
    source = tiny(tmp_path / "source", intermediate_size=128)
    summary = quantize(source, tmp_path / "small", method="rtn")
    stored = load_file(tmp_path / "small" / "model.safetensors")
    weights = sum(8 * tensor.numel() for name, tensor in stored.items() if name.endswith("qweight"))
    bits = sum(8 * tensor.nbytes for name, tensor in stored.items() if "_proj." in name)
    assert summary.scheme.group_size == 64
    assert summary.bits_per_weight == bits / weights


@pytest.mark.parametrize(
    ("output", "options", "cause"),
    [
        ("small", {"bits": 3}, "--bits must be 4 or 8, not 3"),
        ("small", {"method": "awq", "group_size": 64}, r"down_proj has 96 inputs.*takes 32, 16\."),
        ("small", {"group_size": 0}, "--group-size cannot be 0"),
        ("small.gguf", {"group_size": 16}, "Q4_0 has groups of 32"),
        ("small", {"method": "rtn", "samples": 4}, "rtn reads no text"),
        ("small", {"calibration": Path("absent.txt")}, "absent.txt"),
        (".", {}, "exists already"),
    ],
)
def test_bad_options_are_refused_before_any_work(checkpoint, tmp_path, capsys, output, options, cause):
    with pytest.raises(SystemExit, match=f"upwell quantize: .*{cause}.*\nNothing was written"):
        command(checkpoint("llama"), tmp_path / output, **options)
    assert not list(tmp_path.iterdir())
    assert "layer/s" not in capsys.readouterr().err


@pytest.mark.parametrize(("compress", "method"), [(quantize, "gptq"), (prune, "sparsegpt")])
def test_samples_that_cannot_fit_in_memory_are_refused_before_sampling(
    checkpoint, texts, tmp_path, capsys, monkeypatch, compress, method
):
    monkeypatch.setattr(host, "memory_limit", lambda: 10**8)
    with pytest.raises(
        ExportError, match=rf"{method} on 4096 samples needs over .* 0\.1 GB\. Lower --samples"
    ):
        compress(checkpoint("llama"), tmp_path / "small", samples=4096)
    assert "Sampling" not in capsys.readouterr().err
    # This file has far fewer.
    assert compress(
        checkpoint("llama"), tmp_path / "small", calibration=texts[0], samples=4096
    ).output.is_dir()


def test_a_quantised_model_is_not_quantised_again(checkpoint, tmp_path):
    def refusal(path):
        with pytest.raises(ExportError) as caught:
            quantize(str(path), tmp_path / "smaller")
        return str(caught.value)

    file, folder = (
        quantize(checkpoint("llama"), tmp_path / to, method="rtn").output for to in ("a.gguf", "b")
    )
    assert "is a GGUF file" in refusal(file)
    assert "is a GGUF file" in refusal(file.rename(tmp_path / "blob"))
    assert "quantised already" in refusal(folder)
    shutil.copyfile(Path(checkpoint("llama"), "config.json"), folder / "config.json")  # As early AutoGPTQ's.
    assert "quantised already" in refusal(folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda weight: weight.fill_(float("nan")), r"layers\.1\.mlp\.up_proj\.weight holds NaN"),
        (lambda weight: weight.fill_(1e7), "too large for a float16 scale"),
        (lambda weight: weight[:8], r"up_proj\.weight is \[8, 64\]"),
    ],
)
def test_a_damaged_last_layer_leaves_no_output(tmp_path, damage, cause):
    file, name = Path(tiny(tmp_path / "source"), "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    tensors = load_file(file)
    save_file(tensors | {name: damage(tensors[name].clone())}, file)
    with pytest.raises(ExportError, match=cause):
        quantize(str(file.parent), tmp_path / "small", method="rtn")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
