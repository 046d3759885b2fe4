import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.export.prune.support import FAMILIES, prose, tiny
from tests.export.quantize.support import divergences
from tests.support.checkpoints import byte_tokenizer, load_reference
from upwell_engine import LLM, SamplingParams
from upwell_export import ExportError
from upwell_export.compression.layers import LayeredModel
from upwell_export.distill import language, pipeline
from upwell_export.distill.checkpoint import open_checkpoint
from upwell_export.distill.pipeline import distill
from upwell_export.distill.recipe import Recipe
from upwell_export.distill.teacher import Teacher
from upwell_export.prune.pipeline import prune
from upwell_server.cli.distill import command

QUICK = {"length": 32, "learning_rate": 3e-3}
KILLED_SAVING_STEP_3 = """
import signal
from upwell_export.distill import checkpoint
from upwell_server.cli import main

def save_file(tensors, path, save=checkpoint.save_file):
    if len(tensors.get("losses", ())) == 3:
        path.with_name(".tmp123456").write_text("safetensors writes here first")
        signal.raise_signal(9)
    save(tensors, path)

checkpoint.save_file = save_file
main()
"""


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(prose(2000))
    return path


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A teacher, and a student with half of its channels."""
    teacher, student = tiny(tmp_path_factory.mktemp("teacher")), tmp_path_factory.mktemp("student") / "half"
    prune(teacher, student, method="magnitude", remove_channels=0.5)
    return teacher, str(student)


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_teacher_read_layer_by_layer_gives_transformers_logits(tmp_path, monkeypatch, family):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr("upwell_export.distill.teacher.TOKENS_PER_PASS", 3 * 2 * 40)
    folder, recipe = tiny(tmp_path, family), Recipe(steps=5, batch_size=2)
    tokens = torch.randint(3, 250, (7, 40))
    teacher = Teacher(LayeredModel(folder), tokens, recipe)
    expected = load_reference(folder)[0](tokens).logits.log_softmax(2)
    for step in (4, 1):
        ours = (teacher.states(step) @ teacher.head.T).log_softmax(1)
        torch.testing.assert_close(ours, expected[recipe.rows(step, 7)].flatten(0, 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("at_once", [None, 1])
def test_a_pruned_model_recovers_on_text_that_it_has_not_seen(pair, text, tmp_path, at_once):
    distill(*pair, tmp_path / "healed", data=text, steps=70, layers_at_once=at_once, **QUICK)
    (held_out := tmp_path / "held-out.txt").write_text(prose(600, seed=1))
    before, after = divergences(pair[0], [pair[1], tmp_path / "healed"], held_out)
    assert after < 0.7 * before
    old, new = weights(pair[1]), weights(tmp_path / "healed")
    unchanged = {name for name in old if torch.equal(old[name], new[name])}
    assert unchanged == {"lm_head.weight", "model.embed_tokens.weight"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["healed", "held-out.txt"]


@pytest.mark.parametrize(
    ("family", "dtype", "at_once"),
    [("gpt2", torch.float32, None), ("qwen3", torch.bfloat16, 1), ("gpt2", torch.float16, 1)],
)
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_a_student_of_another_family_and_width_learns(
    pair, text, tmp_path, monkeypatch, family, dtype, at_once, has_bfloat16
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    width = {"n_embd" if family == "gpt2" else "hidden_size": 32}
    student, output = tiny(tmp_path / "student", family, dtype=dtype, seed=1, **width), tmp_path / "trained"
    distill(pair[0], student, output, data=text, steps=10, layers_at_once=at_once, **QUICK)
    before, after = divergences(pair[0], [student, output], text)
    assert after < 0.95 * before
    old, new = weights(student), weights(output)
    assert {name: each.dtype for name, each in new.items()} == dict.fromkeys(old, dtype)
    assert at_once or not any(torch.equal(old[name], new[name]) for name in old)


def test_pruned_zeros_stay_zero(pair, text, tmp_path):
    prune(pair[0], tmp_path / "sparse", method="magnitude", sparsity="2:4")
    distill(pair[0], str(tmp_path / "sparse"), tmp_path / "healed", data=text, steps=3, **QUICK)
    old, new = weights(tmp_path / "sparse"), weights(tmp_path / "healed")
    for name in (name for name in old if "_proj" in name):
        assert torch.equal(old[name] == 0, new[name] == 0) and not torch.equal(old[name], new[name])


def test_saving_memory_does_not_change_what_is_learnt(pair, text, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    options = {"data": text, "steps": 2, **QUICK}
    distill(*pair, tmp_path / "plain", **options)
    monkeypatch.setattr(language, "MOST_ACTIVATION_BYTES", 0)
    monkeypatch.setattr(language, "LOGITS_AT_ONCE", 1)
    distill(*pair, tmp_path / "frugal", **options)
    torch.testing.assert_close(weights(tmp_path / "plain"), weights(tmp_path / "frugal"), atol=2e-4, rtol=0)


def test_a_student_too_large_for_memory_is_told_how_many_layers_fit(text, tmp_path, monkeypatch):
    model = tiny(tmp_path / "deep", num_hidden_layers=8)
    monkeypatch.setattr(language, "PROGRAM_BYTES", 0)
    monkeypatch.setattr(pipeline, "memory_limit", lambda: 7_000_000)
    with pytest.raises(ExportError, match=r"Give --layers-at-once [1-7],") as refusal:
        distill(model, model, tmp_path / "out", data=text, steps=8, **QUICK)
    fitting = int(re.search(r"once (\d)", str(refusal.value))[1])
    with pytest.raises(ExportError, match="Training needs about"):
        distill(model, model, tmp_path / "out", data=text, steps=8, layers_at_once=fitting + 1, **QUICK)
    distill(model, model, tmp_path / "out", data=text, steps=8, layers_at_once=fitting, **QUICK)


@pytest.mark.parametrize("at_once", [None, 1])
def test_an_interrupted_run_ends_in_the_very_same_weights(tmp_path, capsys, interrupted, at_once):
    # GPT-2 has dropout, and the text is sampled.
    models = [tiny(tmp_path / str(seed), "gpt2", seed=seed, dtype=torch.bfloat16) for seed in (0, 1)]
    options = {"steps": 8, "layers_at_once": at_once, **QUICK}
    distill(*models, tmp_path / "unbroken", **options)
    for steps in (2, 2, 1):
        with interrupted(steps):
            distill(*models, tmp_path / "broken", **options)
        assert not (tmp_path / "broken").exists()
    capsys.readouterr()
    distill(*models, tmp_path / "broken", **options)
    said = capsys.readouterr().err
    assert "Resuming after step 5 of 8" in said and "Sampling" not in said
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")
    assert not (tmp_path / "broken.checkpoint").exists()


def test_the_command_survives_a_kill_and_its_result_drafts_for_the_teacher(pair, text, tmp_path, capsys):
    output, options = tmp_path / "healed", {"data": text, "steps": 5, **QUICK}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    arguments = ["distill", *pair, "-o", output, "--checkpoint-seconds=0", *flags]
    assert subprocess.run([sys.executable, "-c", KILLED_SAVING_STEP_3, *arguments]).returncode == -9
    command(*pair, output, **options)
    out, err = capsys.readouterr()
    assert "Resuming after step 2 of 5" in err
    assert list(tmp_path.iterdir()) == [output]
    assert re.search(r"Training: 5 steps.*perplexity +\S+ -> \S+ -> \S+", out, re.DOTALL)
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    (plain,), (drafted,) = (
        LLM(pair[0], speculative=each).generate("the", params) for each in ("none", str(output))
    )
    assert plain.outputs[0].token_ids == drafted.outputs[0].token_ids


def test_a_checkpoint_of_another_run_or_version_is_refused_and_kept(pair, text, tmp_path, interrupted):
    output, folder = tmp_path / "out", tmp_path / "out.checkpoint"
    options = {"data": shutil.copyfile(text, tmp_path / "copy.txt"), "steps": 4, **QUICK}
    with interrupted(1):
        distill(*pair, output, **options)

    def refused(cause, models=pair, **changes):
        files = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(ExportError, match=cause):
            distill(*models, output, **options | changes)
        assert files == {path: path.read_bytes() for path in folder.iterdir()}

    refused("--steps 4, not 5", steps=5)
    refused("another student", models=[pair[0]] * 2)
    run = json.loads((folder / "run.json").read_text())
    assert (run["format"], run["version"], run["run"]["batch_size"]) == ("upwell-distillation", 1, 4)
    with pytest.raises(KeyboardInterrupt), open_checkpoint(folder, run["run"], 1):
        refused("Another distillation is running")
        raise KeyboardInterrupt
    (folder / "state.safetensors").write_bytes((folder / "state.safetensors").read_bytes()[:-9])
    refused("damaged state.safetensors")
    options["data"].write_text(prose(2000, seed=1))
    refused("different data")
    (folder / "run.json").write_text(json.dumps(run | {"version": 2}))
    refused("has version 2, and this Upwell reads version 1")
    (folder / "run.json").rename(folder / "notes.txt")
    refused("holds other files")


def test_a_run_that_diverges_writes_no_model_and_blocks_no_other(pair, text, tmp_path):
    with pytest.raises(ExportError, match="diverged at step"):
        distill(*pair, tmp_path / "out", data=text, steps=9, length=32, learning_rate=1e30)
    assert not (tmp_path / "out").exists()
    distill(*pair, tmp_path / "out", data=text, steps=1, **QUICK)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": 0}, "--steps must be at least 1, not 0"),
        ({"batch_size": 0}, "--batch-size must be"),
        ({"batch_size": 10**9}, "Lower --batch-size"),
        ({"temperature": 0.0}, "--temperature must be above 0"),
        ({"learning_rate": float("nan")}, "--learning-rate must be"),
        ({"hard_weight": 2.0}, "--hard-weight must be from 0 to 1"),
        ({"length": 1}, "--length must be"),
        ({"seed": -1}, "--seed must be"),
        ({"layers_at_once": 0}, "--layers-at-once must be"),
        ({"layers_at_once": 1, "steps": 1}, "2 turns"),
        ({"checkpoint_seconds": -1}, "--checkpoint-seconds must be"),
        ({"data": Path("absent.txt")}, "absent.txt"),
        ({"data": Path(sys.executable)}, "not UTF-8"),
    ],
)
def test_bad_options_are_refused_before_any_work(pair, tmp_path, capsys, options, cause):
    with pytest.raises(SystemExit, match=f"upwell distill: .*{cause}.*\nNo model was written"):
        command(*pair, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
    assert "Distilling" not in capsys.readouterr().err


def test_another_vocabulary_is_refused_even_of_the_same_size(pair, tmp_path):
    tokenizers = [byte_tokenizer(), byte_tokenizer()]
    for tokenizer, word in zip(tokenizers, ("pear", "plum"), strict=True):
        tokenizer.add_tokens([word])
    pear, plum = (tiny(tmp_path / str(index), tokenizer=each) for index, each in enumerate(tokenizers))
    for teacher in (pair[0], pear):
        with pytest.raises(ExportError, match="vocabularies differ"):
            distill(teacher, plum, tmp_path / "out")
