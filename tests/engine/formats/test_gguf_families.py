"""Each family as llama.cpp's converter writes it, against transformers on the checkpoint that it read."""

import pytest

from tests.support.foreign import FIXTURES, error_against_maker
from upwell_engine.runtime import devices

NAMES = sorted(folder.name for folder in FIXTURES.glob("gguf-*"))
ON_CPU = {"device": "cpu", "kv_cache_dtype": "float32"}


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_logits_of_its_checkpoint(name, monkeypatch):
    path = FIXTURES / name / "model.gguf"
    # The native kernels round activations to 8 bits, and the reference ones do not.
    assert error_against_maker(name, path, **ON_CPU) < 0.05
    monkeypatch.setattr(devices, "unavailable_reason", lambda: "this test asks for the reference")
    assert error_against_maker(name, path, **ON_CPU) < 0.002
