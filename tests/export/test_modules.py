import re

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from tests.export import sources
from tests.export.sources import PACKED_EXAMPLE, VISION_OPTIONS, seeded
from upwell_export import CheckFailed, ExportError

FORMATS = ["onnx", "torchscript"]
ROWS = torch.linspace(-1, 1, 8).view(2, 4)


class UnpackedLstm(sources.PackedLstm):
    def forward(self, tokens, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(tokens), lengths, True, False)
        return nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0].sum(dim=1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", [sources.PackedLstm, UnpackedLstm])
def test_an_lstm_with_lengths_runs_at_other_batch_sizes(exported, format, kind):
    model = seeded(kind)
    _, run = exported(model, format=format, example_inputs=PACKED_EXAMPLE)
    for lengths in ([9], [2, 9, 5], [1, 9, 3, 3, 8, 2, 7]):
        inputs = {"tokens": torch.randint(50, (len(lengths), 9)), "lengths": torch.tensor(lengths)}
        assert_close(run(**inputs)[0], model(**inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("format", FORMATS)
def test_images_of_any_size_keep_their_names_and_types(exported, format):
    model = seeded(sources.Vision)
    report, run = exported(model, format=format, **VISION_OPTIONS)
    assert [each.output for each in report.outputs] == ["scores", "features", "total"]
    inputs = {"image": torch.randint(256, (5, 3, 31, 17), dtype=torch.uint8), "gain": torch.rand(5)}
    assert_close(run(**inputs), list(model(**inputs).values()))


@pytest.mark.parametrize("format", FORMATS)
def test_a_branch_on_data_is_scripted(exported, format):
    report, run = exported(sources.Branching(), format=format, example_inputs=ROWS)
    assert report.method == "script"
    assert_close(run(x=ROWS)[0], ROWS * 2)
    assert_close(run(x=ROWS + 5000)[0], torch.full_like(ROWS, -1))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("model", "method"), [(sources.Branching, "trace"), (sources.Unscriptable, "auto")])
def test_a_branch_on_data_is_never_traced(exported, repository, format, model, method):
    with pytest.raises(ExportError, match=r"depends on its data.*sources\.py:\d+ `.*x\.max\(\)"):
        exported(model(), format=format, method=method, example_inputs=ROWS)
    assert not repository.exists()


class Asks(nn.Module):
    def __init__(self, question):
        super().__init__()
        self.question = question

    def forward(self, x):
        return x * 0 if self.question(x) else x * 2


@pytest.mark.parametrize(
    "question",
    [
        lambda x: 1000 in x,
        lambda x: np.asarray(x).max() > 1000,
        lambda x: x.tolist()[0][0] > 1000,
        lambda x: float(x.max()) > 1000,
        lambda x: int(x.max()) > 1000,
        lambda x: torch.equal(x, x * 0),
        lambda x: torch.allclose(x, x * 0),
        lambda x: x.max().is_nonzero(),
    ],
)
def test_every_way_of_reading_data_prevents_a_trace(exported, question):
    with pytest.raises(ExportError, match=r"depends on its data.*test_modules\.py:\d+ `lambda x"):
        exported(Asks(question), method="trace", example_inputs=ROWS)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_module_that_keeps_a_computed_weight_is_exported(exported):
    model = nn.utils.weight_norm(nn.Linear(4, 2))
    _, run = exported(model, example_inputs=ROWS)
    assert_close(run(input=ROWS)[0], model(ROWS))


def test_a_module_that_is_already_scripted_is_taken_as_it_is(exported):
    _, run = exported(torch.jit.script(sources.Branching()), example_inputs=ROWS)
    assert_close(run(x=ROWS + 5000)[0], torch.full_like(ROWS, -1))


class Guarded(nn.Module):
    def forward(self, x):
        assert x.isfinite().all()
        if x.shape[1] != 4:
            raise ValueError
        return x + 1


class BranchOnSize(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] > 100 else x


class FrozenCount(nn.Module):
    def forward(self, x):
        return x / len(x)


def test_checks_that_only_raise_do_not_prevent_a_trace(exported):
    report, _ = exported(Guarded(), example_inputs=ROWS)
    assert report.method == "trace"
    assert re.fullmatch(r"TorchScript's exporter ran instead\..*`assert x.isfinite.*", *report.notes)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.layer = kind(8, 8, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        if tokens.shape[1] > 500:
            raise ValueError
        return self.layer(self.embedding(tokens))[0].mean(dim=1)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_torch_export_writes_a_recurrent_layer_as_one_operator_of_any_length(exported, kind):
    model = seeded(lambda: Recurrent(kind))
    report, run = exported(model, example_inputs=torch.tensor([[3, 1, 4, 1, 5]]))
    assert (report.method, report.notes) == ("export", [])
    assert "by torch.export" in str(report)
    graph = onnx.load(report.artifact)
    assert kind.__name__ in [node.op_type for node in graph.graph.node]
    assert (graph.ir_version, graph.opset_import[0].version) == (8, 18)
    assert b"test_modules" not in report.artifact.read_bytes()
    tokens = torch.randint(50, (5, 77))
    assert_close(run(tokens=tokens)[0], model(tokens), atol=1e-4, rtol=0)


def test_onnx_runtime_fuses_an_exported_gelu_on_loading(exported, tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.norm = nn.Sequential(nn.Linear(4, 4), nn.GELU()), nn.LayerNorm(4)

        def forward(self, x):
            return self.norm(x + self.inner(x))

    axes = {"x": {0: "batch", 1: "length"}}
    report, _ = exported(Block(), method="export", example_inputs=torch.randn(2, 3, 4), dynamic_axes=axes)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    onnxruntime.InferenceSession(report.artifact, options, ["CPUExecutionProvider"])
    assert "BiasGelu" in [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node]


class Conditional(nn.Module):
    def forward(self, x):
        return torch.cond(x.max() > 1000, lambda x: x * 0 - 1, lambda x: x * 2, (x,))


def test_torch_export_keeps_both_sides_of_a_cond(exported):
    report, run = exported(Conditional(), example_inputs=ROWS)
    assert report.method == "export"
    assert_close(run(x=ROWS)[0], ROWS * 2)
    assert_close(run(x=ROWS + 5000)[0], torch.full_like(ROWS, -1))


class BranchOnOneRow(nn.Module):
    def forward(self, x):
        return x * (2 if x.shape[0] == 1 else 3)


@pytest.mark.parametrize(
    ("kind", "rows", "cause"),
    [(BranchOnSize, 101, r"size at .*`return x \* 2 if"), (BranchOnOneRow, 1, "differs from its source")],
)
def test_torch_export_never_freezes_a_branch_on_size(exported, kind, rows, cause):
    with pytest.raises(ExportError, match=cause):
        exported(kind(), method="export", example_inputs=ROWS)
    report, run = exported(kind(), example_inputs=ROWS)
    assert report.method == "script"
    assert re.search(cause, str(report))
    assert_close(run(x=torch.ones(rows, 4))[0], torch.full((rows, 4), 2.0))


def test_a_branch_on_size_is_scripted_or_reported(exported):
    _, run = exported(BranchOnSize(), format="torchscript", example_inputs=ROWS)
    assert_close(run(x=torch.ones(101, 4))[0], torch.full((101, 4), 2.0))
    report, _ = exported(BranchOnSize(), format="torchscript", method="trace", example_inputs=ROWS)
    assert "x.shape[0] > 100" in str(report)


@pytest.mark.parametrize("format", FORMATS)
def test_a_trace_that_is_right_only_at_its_own_shape_fails_the_check(exported, repository, format):
    with pytest.raises(CheckFailed, match="max difference"):
        exported(FrozenCount(), format=format, method="trace", example_inputs=ROWS)
    assert not repository.exists()


def test_an_axis_that_cannot_vary_is_not_called_dynamic(exported):
    with pytest.raises(ExportError, match="no other size of the dynamic axis width"):
        exported(nn.Linear(4, 2), example_inputs=ROWS, dynamic_axes={"input": {0: "batch", 1: "width"}})


def test_the_callers_module_is_left_in_training_mode_and_dropout_is_off_in_the_export(exported):
    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.9))
    _, run = exported(model, example_inputs={"features": ROWS.numpy()})
    assert model.training
    assert_close(run(features=ROWS)[0], model[0](ROWS))


@pytest.mark.parametrize("file", ["weights.safetensors", "weights.pt", "checkpoint.pt"])
def test_a_factory_gets_its_weights(exported, tmp_path, file):
    code = "import torch\ndef make():\n    return torch.nn.Linear(4, 2), torch.zeros(1, 4)\n"
    (tmp_path / "my model.py").write_text(code)
    trained = nn.Linear(4, 2)
    safetensors.torch.save_model(trained, tmp_path / "weights.safetensors")
    torch.save(trained.state_dict(), tmp_path / "weights.pt")
    torch.save({"epoch": 3, "state_dict": trained.state_dict()}, tmp_path / "checkpoint.pt")
    _, run = exported(f"{tmp_path}/my model.py:make", weights=tmp_path / file)
    assert_close(run(input=ROWS)[0], trained(ROWS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_inputs": None}, "needs example_inputs"),
        ({"example_inputs": torch.ones(2, 5)}, "fails on its own example"),
        ({"example_inputs": {"input": np.array(["a"])}}, "Use a tensor"),
        ({"dynamic_axes": {"x": {0: "batch"}}}, "unlike x"),
        ({"dynamic_axes": {"input": {2: "batch"}}}, "no such axis"),
        ({"output_names": ["a", "b"]}, "has 1 outputs"),
        ({"labels": ["a", "b", "c"]}, "3 labels"),
        ({"weights": "absent.pt"}, "Cannot load the weights absent.pt"),
        ({"max_length": 8}, 'axis named "length"'),
        ({"name": "../up"}, "--name takes"),
        ({"format": "tflite"}, "one of onnx, torchscript"),
        ({"format": "torchscript", "quantize": "dynamic"}, "need --format onnx"),
        ({"quantize": "static"}, "--calibration FILE"),
        ({"format": "torchscript", "method": "export"}, "is for ONNX"),
        ({"format": "torchserve", "native": True}, "--native is for Triton"),
        ({"signature": "predict"}, "only for a SavedModel, not for your own module"),
        ({"tolerance": float("nan")}, "--tolerance"),
        ({"min_cosine": 0}, "--min-cosine"),
    ],
)
def test_a_wrong_option_is_named(exported, repository, options, message):
    with pytest.raises(ExportError, match=message):
        exported(nn.Linear(4, 2), **{"example_inputs": ROWS} | options)
    assert not repository.exists()
