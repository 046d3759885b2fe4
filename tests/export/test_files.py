"""Sources that are already files: ONNX, TorchScript, and a model's folder in another Triton repository."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from tests.export import sources
from tests.export.ensembles import edit_json
from tests.export.sources import PACKED_EXAMPLE, seeded, snapshot, write_encoder
from upwell_export import ExportError
from upwell_server.artifacts.steps import load_step

ROWS = torch.linspace(-1, 1, 8).view(2, 4)


def write_onnx(path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v.numpy(), k) for k, v in weights.items())
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path


def manifest(report):
    return json.loads(report.artifact.with_name("upwell.json").read_text())


def inputs_of(report):
    return {each["name"]: (each["shape"], each["bound"]) for each in manifest(report)["inputs"]}


@pytest.mark.parametrize("options", [{}, {"optimize": True, "quantize": "dynamic"}])
def test_an_onnx_file_takes_its_external_data_along(exported, tmp_path, options):
    table, head = torch.randn(50, 64), torch.randn(64, 32)
    text = "(int64[N, T] ids) => (float[N, T, 32] y) { rows = Gather(table, ids) y = MatMul(rows, head) }"
    report, run = exported(write_onnx(tmp_path / "My Net.ONNX", text, table=table, head=head), **options)
    (tmp_path / "weights.bin").unlink()
    assert inputs_of(report) == {"ids": (["batch", "length"], 50)}
    assert len(report.shapes) == 7
    ids = torch.randint(50, (5, 9))
    assert_close(run(ids=ids)[0], table[ids] @ head, atol=1.5 if options else 1e-4, rtol=0)
    assert ("1 of 1 layers are int8." in report.notes) == bool(options)


def test_layers_without_names_are_quantised_one_by_one(exported, tmp_path):
    text = "(float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, a) y = MatMul(h, b) }"
    path = write_onnx(tmp_path / "net.onnx", text, a=torch.randn(64, 64), b=torch.randn(64, 64))
    assert "2 of 2 layers are int8." in exported(path, quantize="dynamic")[0].notes


def test_an_onnx_encoder_is_still_padded_into_batches(exported, tmp_path):
    write_encoder(tmp_path / "source")
    first, _ = exported(tmp_path / "source", method="trace", optimize=False)
    report, _ = exported(first.artifact, name="again", max_length=160)
    assert inputs_of(report) == inputs_of(first) | {"attention_mask": (["batch", "length"], None)}
    assert manifest(report)["padded_axes"] == ["length"]


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("(float[?, 4] a, float[?, 4] b) => (float[?, 4] y) { y = Add(a, b) }", [["batch", 4], ["batch", 4]]),
        (
            "(float[?, 4] a, float[?, 4] b) => (float[?, ?] y) { t = Transpose(b) y = MatMul(a, t) }",
            [["a_0", 4], ["b_0", 4]],
        ),
        (
            "(float[?, ?] a, float[?, ?] b) => (float[?, ?] y) { y = Concat<axis=1>(a, b) }",
            [["batch", "length"], ["batch", "b_1"]],
        ),
        (
            "(float[N, 4] a) => (float[4] y) { s = Constant<value_ints=[4]>() y = Reshape(a, s) }",
            [[1, 4]],
        ),
        ("(float[N, 4] a) => (float[N, 4] y) { y = Log(a) }", [["batch", 4]]),
    ],
)
def test_axes_are_shared_or_fixed_only_where_the_model_needs_it(exported, tmp_path, text, shapes):
    report, _ = exported(write_onnx(tmp_path / "net.onnx", text))
    assert [shape for shape, _ in inputs_of(report).values()] == shapes


def test_example_inputs_serve_where_made_up_ones_fail(exported, tmp_path):
    path = write_onnx(tmp_path / "net.onnx", "(float[N, 4] x) => (float[N, 4] y) { y = Acosh(x) }")
    with pytest.raises(ExportError, match=r"fails on made-up inputs\. Give --example-inputs"):
        exported(path)
    for arrays, message in [({"X": ROWS}, "with the names x"), ({"x": ROWS.T}, r"x is float32 \[4, 2\]")]:
        np.savez(tmp_path / "wrong.npz", **arrays)
        with pytest.raises(ExportError, match=message):
            exported(path, example_inputs=tmp_path / "wrong.npz")
    with pytest.raises(ExportError):
        exported(path, example_inputs={"x": ROWS[:0]})
    np.savez(tmp_path / "example.npz", x=ROWS.double() + 5)
    _, run = exported(path, example_inputs=tmp_path / "example.npz")
    assert_close(run(x=ROWS + 9)[0], torch.acosh(ROWS + 9))


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_a_traced_file_brings_its_own_shapes(exported, tmp_path, format):
    model = seeded(lambda: nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 3)))
    torch.jit.trace(model, PACKED_EXAMPLE["tokens"]).save(tmp_path / "net.pt")
    report, run = exported(tmp_path / "net.pt", format=format)
    assert inputs_of(report) == {"input": (["batch", "length"], 50)}
    ids = torch.randint(50, (5, 9))
    assert_close(run(input=ids)[0], model(ids))


def test_a_scripted_file_needs_an_example_and_keeps_its_branch(upwell_here, exported, tmp_path):
    torch.jit.script(sources.Branching()).save(tmp_path / "net.pt")
    arguments = ["export", tmp_path / "net.pt", "--name=net", "--repository", tmp_path / "models"]
    assert "does not give its inputs, x. Give --example-inputs" in upwell_here(*arguments).stderr
    np.savez(tmp_path / "example.npz", ROWS)
    assert upwell_here(*arguments, "--example-inputs", tmp_path / "example.npz").returncode == 0
    _, run = exported(tmp_path / "models/net")
    assert_close(run(x=ROWS + 5000)[0], torch.full_like(ROWS, -1))


class Scaled(nn.Module):
    def forward(self, x, gain):
        return x * gain[:, None], x.sum(dim=1)


def test_a_model_of_tritons_pytorch_backend_keeps_its_names_and_labels(exported, tmp_path):
    folder = tmp_path / "old"
    for version, model in {"9": nn.Identity(), "10": Scaled()}.items():
        (folder / version).mkdir(parents=True)
        torch.jit.script(model).save(folder / version / "model.pt")
    (folder / "names.txt").write_bytes("a \r\nb\r\nc\r\né\r\n \r\n".encode("utf-8-sig"))
    (folder / "config.pbtxt").write_text("""
        platform: "pytorch_libtorch" max_batch_size: 8
        input [{name: "INPUT__1" data_type: TYPE_FP32 dims: [1] reshape {shape: []}},
               {name: "INPUT__0" data_type: TYPE_FP32 dims: [4]}]
        output [{name: "OUTPUT__1" data_type: TYPE_FP32 dims: [1] reshape {shape: []}},
                {name: "OUTPUT__0" data_type: TYPE_FP32 dims: [4] label_filename: "names.txt"}]
    """)
    report, run = exported(folder)
    assert [each.output for each in report.outputs] == ["OUTPUT__0", "OUTPUT__1"]
    assert (report.artifact.parents[1] / "labels.txt").read_text() == "a\nb\nc\né\n"
    gain = torch.tensor([2.0, 3.0])
    assert_close(run(INPUT__0=ROWS, INPUT__1=gain), list(Scaled()(ROWS, gain)))
    (folder / "names.txt").write_text("a\nb")
    assert "OUTPUT__0 loses its 2 labels" in str(exported(folder, name="other")[0])


class Keyed(nn.Module):
    def forward(self, x, gain: float = 2.0, mask: torch.Tensor | None = None):
        return {"scaled": x * gain if mask is None else mask, "shifted": x + 1}


class Defaulted(nn.Module):
    def forward(self, x, gain: float = 2.0):
        return x * gain, x + 1


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
@pytest.mark.parametrize(
    ("model", "listed", "names"),
    [
        (Keyed, ["shifted", "scaled"], ["scaled", "shifted"]),
        (Defaulted, ["next__1"], ["OUTPUT__0", "next__1"]),
        (Defaulted, ["twice"], ["twice", "OUTPUT__1"]),
    ],
)
def test_a_config_may_leave_out_arguments_and_outputs(exported, tmp_path, format, model, listed, names):
    (tmp_path / "old/1").mkdir(parents=True)
    torch.jit.script(model()).save(tmp_path / "old/1/model.pt")
    tensors = [("input", "x"), *(("output", name) for name in listed)]
    (tmp_path / "old/config.pbtxt").write_text(
        "".join(f'{side} {{name: "{name}" data_type: TYPE_FP32 dims: [-1, 4]}}\n' for side, name in tensors)
    )
    report, _ = exported(tmp_path / "old", format=format)
    (answer,) = load_step(report.artifact.parent, None).answer([{"x": ROWS.numpy()}], set(names))
    assert_close([answer[name] for name in names], [ROWS.numpy() * 2, ROWS.numpy() + 1])


def test_torchscripts_error_gives_its_cause_and_not_its_source(exported, tmp_path):
    torch.jit.script(nn.Sequential(nn.Sequential(nn.Linear(4, 2)))).save(tmp_path / "net.pt")
    with pytest.raises(
        ExportError, match=r"example inputs\. RuntimeError: mat1 and mat2 .*Double and Float$"
    ):
        exported(tmp_path / "net.pt", example_inputs=ROWS.double())


class Unconvertible(nn.Module):
    def forward(self, x):
        return torch.special.zeta(x + 3, 2)


def lose_a_weight(folder):
    write_encoder(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["embeddings.word_embeddings.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def need_own_code(folder):
    write_encoder(folder)
    code = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    edit_json(folder / "config.json", model_type="own", auto_map=code)


def lose_weights(path):
    write_onnx(path, "(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=torch.ones(64, 64))
    path.with_name("weights.bin").unlink()


def write_plan(folder):
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.plan").write_bytes(b"ftrt")


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("absent.onnx", lambda path: None, "absent.onnx does not exist"),
        ("absent", lambda path: None, "absent does not exist"),
        ("folder", Path.mkdir, "holds no config.json"),
        ("cut", lose_a_weight, "lacks weights"),
        ("remote", need_own_code, "needs Python code of its own"),
        ("zeta.pt", lambda path: torch.jit.trace(Unconvertible(), ROWS).save(path), "special_zeta"),
        ("empty.onnx", lambda path: path.write_bytes(b""), "Cannot load"),
        ("page.onnx", lambda path: path.write_text("<html>\n</html>"), "Cannot load"),
        ("net.onnx", lose_weights, "weights.bin"),
        (
            "a.onnx",
            lambda path: write_onnx(path, "(string[N] a) => (string[N] b) { b = Identity(a) }"),
            "a is string",
        ),
        (
            "a.onnx",
            lambda path: write_onnx(path, "(float[N] a) => (seq(float[N]) b) { b = SequenceConstruct(a) }"),
            "b is a sequence",
        ),
        ("weights.pt", lambda path: torch.save({"a": ROWS}, path), "is not TorchScript.* --weights"),
        ("text.pt", lambda path: path.write_text("hello"), "is not TorchScript"),
        ("net.tflite", lambda path: path.write_bytes(b"TFL3"), "not a kind of file"),
        ("engine", write_plan, "model.plan is not a kind of file"),
        ("model.savedmodel", lambda path: path.mkdir(), "holds no saved_model.pb"),
        ("net.keras", lambda path: path.write_bytes(b"PK"), r"needs the \[tensorflow\] extra"),
    ],
)
def test_a_bad_source_gets_one_line_and_changes_nothing(
    upwell_here, tmp_path, monkeypatch, name, write, message
):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    write(tmp_path / name)
    before = snapshot(tmp_path)
    result = upwell_here("export", tmp_path / name, "--name=net", "--repository", tmp_path / "models")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"upwell export: .*{message}.* The repository is unchanged.\n", result.stderr)
    assert snapshot(tmp_path) == before
