"""Each family as llama.cpp's converter writes it, against transformers on the checkpoint that it read."""

import pytest
import torch

from tests.support.foreign import FIXTURES, error_against_maker
from tests.support.models import loaded
from upwell_engine.checkpoints.source import Source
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


def test_reordered_value_heads_stay_quantised_on_each_rank():
    source = Source.open(str(FIXTURES / "gguf-qwen35/model.gguf"))
    whole, *halves = (
        loaded(source, *rank).layers[0].attention.output.packed.weight for rank in [(), (0, 2), (1, 2)]
    )
    assert torch.equal(torch.cat([half.dense() for half in halves], dim=1), whole.dense())
