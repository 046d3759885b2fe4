import shutil
from pathlib import Path

import pytest
import torch
import transformers
from google.protobuf import text_format
from torch import nn
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.export import sources
from tests.export.sources import PACKED_EXAMPLE, snapshot, write_encoder
from upwell_export import ExportError

ROWS = torch.ones(2, 4)


def config_of(repository, name="model"):
    return text_format.Parse((repository / name / "config.pbtxt").read_text(), ModelConfig())


def test_exporting_again_adds_a_version_and_keeps_an_edited_config(exported, repository):
    assert exported(nn.Linear(4, 2), example_inputs=ROWS)[0].version == 1
    config = repository / "model/config.pbtxt"
    config.write_text("# Tuned.\n" + config.read_text().replace("max_batch_size: 64", "max_batch_size: 8"))
    shutil.copytree(repository / "model/1", repository / "model/9")
    before = snapshot(repository)
    report, _ = exported(nn.Linear(4, 2), example_inputs=ROWS, format="torchscript")
    assert report.artifact == repository / "model/10/model.pt"
    assert "keeps its own max_batch_size" in str(report)
    assert before.items() < snapshot(repository).items()


@pytest.mark.parametrize(
    ("classes", "options", "part"),
    [(3, {}, "outputs"), (2, {"labels": ["yes", "no"]}, "labels"), (2, {"native": True}, "backend")],
)
def test_a_version_that_would_break_the_others_is_refused(exported, repository, classes, options, part):
    exported(nn.Linear(4, 2), example_inputs=ROWS, labels=["no", "yes"])
    before = snapshot(repository)
    with pytest.raises(ExportError, match=f"change in {part}"):
        exported(nn.Linear(4, classes), example_inputs=ROWS, **options)
    assert snapshot(repository) == before


def test_a_version_that_would_fail_the_shared_warm_up_is_refused(exported):
    ids = torch.arange(12).view(1, 12)
    exported(nn.Embedding(20, 2), example_inputs=ids)
    assert exported(nn.Embedding(20, 2), example_inputs=ids[:, :4], max_length=12)[0].version == 2
    with pytest.raises(ExportError, match="at length 12, and this export takes 11 at most"):
        exported(nn.Embedding(20, 2), example_inputs=ids[:, :4], max_length=11)


def test_a_native_backend_never_joins_rows_for_dynamic_int8(exported, repository):
    exported(sources.seeded(lambda: nn.Linear(4, 2)), example_inputs=ROWS, quantize="dynamic", native=True)
    assert not config_of(repository).HasField("dynamic_batching")
    assert config_of(repository).max_batch_size == 1
    options = {"name": "float", "example_inputs": ROWS, "native": True, "method": "trace"}
    exported(nn.Linear(4, 2), **options)
    with pytest.raises(ExportError, match="runs rows together"):
        exported(nn.Linear(4, 2), quantize="dynamic", **options)


def test_a_write_that_fails_midway_is_undone(exported, repository, tmp_path, monkeypatch):
    write_encoder(tmp_path / "source")
    exported(tmp_path / "source", method="trace")
    before = snapshot(repository)
    rename = Path.rename

    def fail_at_the_last(path, target):
        if target == repository / "model_text/2":
            raise OSError("No space left on device")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fail_at_the_last)
    with pytest.raises(ExportError, match="No space left"):
        exported(tmp_path / "source", method="trace")
    assert snapshot(repository) == before


def test_a_native_onnx_config_describes_the_graph(exported, repository, tmp_path):
    write_encoder(tmp_path / "source", transformers.AutoModelForSequenceClassification)
    report, _ = exported(tmp_path / "source", native=True, provider="tensorrt", method="trace")
    config = config_of(repository)
    assert [file.name for file in report.artifact.parent.iterdir()] == ["model.onnx"]
    assert (config.backend, config.HasField("dynamic_batching")) == ("onnxruntime", True)
    assert config.optimization.execution_accelerators.gpu_execution_accelerator[0].name == "tensorrt"
    # That backend neither fills in a missing input nor pads.
    names = ["input_ids", "attention_mask", "token_type_ids"]
    declared = [(each.name, list(each.dims), each.optional, each.allow_ragged_batch) for each in config.input]
    assert declared == [(name, [-1], False, False) for name in names]
    assert set(config.model_warmup[0].inputs) == set(names)
    assert set(config_of(repository, "model_text").ensemble_scheduling.step[1].input_map) == set(names)
    assert '"pad_mask": 0' in (repository / "model_tokenize/1/upwell.json").read_text()


def test_a_native_torchscript_config_lists_inputs_in_the_order_of_forward(exported, repository):
    backwards = dict(reversed(PACKED_EXAMPLE.items()))
    report, _ = exported(sources.PackedLstm(), format="torchscript", native=True, example_inputs=backwards)
    config = config_of(repository)
    assert (config.backend, report.artifact.name) == ("pytorch", "model.pt")
    declared = [(each.name, list(each.dims), each.HasField("reshape")) for each in config.input]
    assert declared == [("tokens", [-1], False), ("lengths", [1], True)]
