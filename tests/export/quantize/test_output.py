import os
import signal
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import load_reference
from upwell_export.compression import output
from upwell_export.compression.layers import LayeredModel
from upwell_export.errors import ExportError


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_written_in_shards_is_the_same_to_transformers(checkpoint, family, tmp_path, monkeypatch):
    monkeypatch.setattr(output, "SHARD_BYTES", 100_000)
    model, copy = LayeredModel(checkpoint(family)), tmp_path / "new" / "copy"
    with output.new_output(copy) as staged:
        writer = output.CheckpointWriter(staged)
        writer.add(model.outside_layers())
        for layer in model.layers("Copying"):
            writer.add(layer.stored(model.dtype))
        writer.finish(model.config, model.folder)
        assert not copy.exists()
    assert len(list(copy.glob("*.safetensors"))) > 2
    assert len({file.stat().st_mode for file in copy.iterdir()}) == 1
    (network, tokenizer), (original, original_tokenizer) = load_reference(copy), load_reference(model.folder)
    torch.testing.assert_close(network.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert tokenizer.chat_template == original_tokenizer.chat_template
    assert (copy / "generation_config.json").is_file()


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_a_signal_leaves_nothing(tmp_path, number, raised):
    # A shell starts background jobs with SIGINT ignored.
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, usual)
    try:
        with pytest.raises(raised), output.new_output(tmp_path / "model") as staged:
            staged.write_text("half")
            assert callable(signal.getsignal(number))
            signal.raise_signal(number)
        assert signal.getsignal(number) is usual
    finally:
        signal.signal(number, before)
    assert os.listdir(tmp_path) == []


def test_what_appears_meanwhile_is_not_overwritten(tmp_path):
    path = tmp_path / "model.gguf"
    with pytest.raises(ExportError, match="exists already"), output.new_output(path) as staged:
        staged.write_text("ours")
        path.write_text("theirs")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]


def test_an_unwritable_place_is_refused_on_entry():
    with pytest.raises(ExportError, match="Cannot write"), output.new_output(Path(__file__, "model")):
        pytest.fail("the work began")
