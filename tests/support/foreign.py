"""Tiny quantised checkpoints that other people's tools wrote."""

import shutil
from pathlib import Path

from safetensors.torch import load_file

from tests.support.checkpoints import byte_tokenizer
from upwell_engine.checkpoints.source import Source
from upwell_engine.runtime.scoring import Scorer
from upwell_engine.settings import EngineSettings

FIXTURES = Path(__file__).parents[1] / "engine/formats/fixtures"


def copy_fixture(name, parent):
    """The path to give the engine."""
    folder = Path(shutil.copytree(FIXTURES / name, parent / name))
    if (folder / "model.gguf").exists():
        return folder / "model.gguf"
    byte_tokenizer().save_pretrained(folder)
    return folder


def error_against_maker(name, path, **settings):
    """How far the engine's logits are from those that the fixture's maker gives, as a share of their size."""
    expected = load_file(FIXTURES / name / "expected")
    scorer = Scorer(EngineSettings(model=str(path), **settings), Source.open(str(path)), 16)
    (logits,) = scorer.logits(expected["ids"].tolist(), 0)
    return ((logits - expected["logits"]).norm() / expected["logits"].float().norm()).item()
