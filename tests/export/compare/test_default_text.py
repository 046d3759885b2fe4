"""What the commands score on, with and without --text."""

import hashlib
import json
import re
import shutil

import pytest
import torch

from tests.support.checkpoints import SMOLLM, load_reference, write_tiny_checkpoint
from upwell_engine.settings import EngineSettings
from upwell_export.compression.evaluation import PROSE, PROSE_NAME, evaluation_text

SENTENCE = "The tide brings cold water up from the deep, and the fish follow it. "
COMMANDS = [
    ["quantize", "MODEL", "-o", "out"],
    ["prune", "MODEL", "-o", "out"],
    ["distill", "MODEL", "MODEL", "-o", "out", "--steps=1", "--length=16"],
]


@pytest.fixture
def run(upwell_here, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: upwell_here(*(tiny_llama if word == "MODEL" else word for word in words))


def test_the_prose_never_changes_under_its_name():
    digest = hashlib.sha256(PROSE.read_text().encode()).hexdigest()
    assert (PROSE_NAME, digest[:16]) == ("upwell:manual-1", "957f1e8c3472309b")


def test_the_prose_fills_the_default_chunks_of_a_real_tokenizer():
    assert [len(chunk) for chunk in evaluation_text([EngineSettings(model=SMOLLM)], None)] == [512] * 20


def test_a_model_that_is_overfit_to_one_sentence_is_not_flattered(run, tmp_path):
    source = write_tiny_checkpoint(tmp_path / "overfit", max_position_embeddings=128)
    model, tokenizer = load_reference(source)
    ids = torch.tensor(tokenizer.encode(SENTENCE * 4))
    optimizer, draws = torch.optim.Adam(model.parameters(), 3e-3), torch.Generator().manual_seed(0)
    for _ in range(120):
        batch = ids.unfold(0, 128, 1)[torch.randint(len(SENTENCE), (2,), generator=draws)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(source)
    (tmp_path / "own.txt").write_text(SENTENCE * 20)

    def kl(*flags):
        done = run("compare", source, "small", "--no-speed", "--json", "--chunks=8", *flags)
        return json.loads(done.stdout)["results"][1]["quality"]["divergence"]["kl"]

    done = run("quantize", source, "-o", "small", "--samples=4")
    reported = float(re.search(r"KL divergence +(\S+)", done.stdout)[1])
    assert reported == pytest.approx(kl(), abs=1e-4)
    assert reported > 10 * kl("--text=own.txt")


def test_saved_results_name_the_prose(run, tmp_path):
    done = run("compare", "MODEL", "--no-speed", "--json", "--chunks=1")
    assert json.loads(done.stdout)["text"] == "upwell:manual-1"
    assert "tokens of upwell:manual-1" in (tmp_path / "comparison.html").read_text()


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_a_command_scores_on_text_but_never_on_what_it_fitted(run, command, tmp_path):
    (tmp_path / "fitted.txt").write_text(SENTENCE * 10)
    (tmp_path / "other.txt").write_text("Some other words. " * 20)
    shutil.copy("fitted.txt", "copy.txt")
    shutil.copy(PROSE, "ours.txt")
    for flags, cause in [
        (["--calibration=fitted.txt", "--text=copy.txt"], "fitted to fitted.txt and scored on it"),
        (["--calibration=ours.txt"], "fitted to ours.txt and scored on it"),
        (["--text=absent.txt"], "cannot read absent.txt"),
    ]:
        refused = run(*command, *flags)
        assert refused.returncode == 1 and cause in refused.stderr and not (tmp_path / "out").exists()
    assert "127 tokens of other.txt" in run(*command, "--calibration=fitted.txt", "--text=other.txt").stdout
