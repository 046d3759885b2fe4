import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

from tests.export import sources
from tests.export.sources import VISION_OPTIONS, seeded, write_encoder
from upwell_export import CheckFailed, ExportError, onnx_graph
from upwell_export.calibration import read_texts

ROWS = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
TEXTS = ["A first line, with a comma.", "猫🙂 and café", '"Quoted"\u2028on one line']


def perceptron():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))


def weight_types(report):
    return {
        tensor.data_type for tensor in onnx.load(report.artifact).graph.initializer if len(tensor.dims) > 1
    }


@pytest.mark.parametrize(
    ("options", "stored", "share"),
    [
        ({"dtype": "float16"}, onnx.TensorProto.FLOAT16, 0.55),
        ({"quantize": "dynamic"}, onnx.TensorProto.INT8, 0.33),
        ({"quantize": "static", "calibration": "rows.npz"}, onnx.TensorProto.INT8, 0.33),
    ],
)
def test_smaller_types_shrink_the_file_and_report_their_error(
    exported, tmp_path, monkeypatch, options, stored, share
):
    monkeypatch.chdir(tmp_path)
    np.savez("rows.npz", Input=ROWS.double().numpy())
    model = seeded(perceptron)
    plain, _ = exported(model, example_inputs=ROWS)
    report, run = exported(model, example_inputs=ROWS, **options)
    assert weight_types(report) == {stored}
    assert report.size < plain.size * share
    assert cosine_similarity(run(input=ROWS)[0], model(ROWS)).min() > 0.99
    assert plain.outputs[0].mse < report.outputs[0].mse < report.outputs[0].max_difference ** 2


def test_the_users_cosine_is_enforced(exported, repository):
    with pytest.raises(CheckFailed, match=r"cosine 0\.9\d+\. --min-cosine is 0\.9999999"):
        exported(seeded(perceptron), example_inputs=ROWS, quantize="dynamic", min_cosine=0.9999999)
    assert not repository.exists()


def test_calibration_on_the_wrong_range_fails_the_check(exported, tmp_path):
    np.savez(tmp_path / "faint.npz", input=ROWS.numpy() / 100)
    with pytest.raises(CheckFailed, match=r"--min-cosine is 0\.99\."):
        exported(
            seeded(perceptron), example_inputs=ROWS, quantize="static", calibration=tmp_path / "faint.npz"
        )


def test_a_layer_with_outliers_stays_in_float(exported):
    model = seeded(lambda: nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))
    with torch.no_grad():
        model[0].bias[0], model[1].weight[:, 0] = 1000, 0
    report, _ = exported(model, example_inputs=ROWS, quantize="dynamic")
    assert report.notes == ["1 of 2 layers are int8."]


def test_convolutions_quantise_statically(exported, tmp_path):
    np.savez(tmp_path / "images.npz", **VISION_OPTIONS["example_inputs"])
    options = {"quantize": "static", "calibration": tmp_path / "images.npz", **VISION_OPTIONS}
    report, _ = exported(seeded(sources.Vision), **options)
    assert weight_types(report) == {onnx.TensorProto.INT8}


@pytest.mark.parametrize("options", [{"dtype": "float16", "optimize": True}, {"quantize": "static"}])
def test_a_decoder_keeps_its_answer_beside_any_neighbour(exported, tmp_path, tiny_llama, options):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS * 3 + ["The quick brown fox, 12 times."]))
    calibration = tmp_path / "texts.txt" if "quantize" in options else None
    _, run = exported(tiny_llama, calibration=calibration, **options)

    def first_row(*rows):
        ids = torch.tensor(rows)
        names = [f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")]
        past = dict.fromkeys(names, torch.zeros(len(rows), 2, 0, 16))
        positions = torch.arange(3).repeat(len(rows), 1)
        return run(input_ids=ids, attention_mask=torch.ones_like(ids), position_ids=positions, **past)[0][0]

    for neighbour in ([9, 9, 9], [200, 31, 150]):
        assert_close(first_row([70, 80, 90], neighbour), first_row([70, 80, 90]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"optimize": True, "quantize": "dynamic"}, {"dtype": "float16"}])
def test_large_weights_go_in_one_file_beside_the_graph(exported, tmp_path, monkeypatch, options):
    monkeypatch.setattr(onnx_graph, "MAX_INLINE_BYTES", 10_000)
    write_encoder(tmp_path / "source", num_hidden_layers=1)
    report, _ = exported(tmp_path / "source", **options)
    files = {file.name: file.stat().st_size for file in report.artifact.parent.glob("model.onnx*")}
    assert set(files) == {"model.onnx", "model.onnx.data"}
    assert report.size == sum(files.values())
    onnx.checker.check_model(report.artifact)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n  \n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_calibration_texts_are_read_as_editors_save_them(tmp_path, newline, encoding):
    (tmp_path / "a.TXT").write_bytes(newline.join(TEXTS).encode(encoding))
    (tmp_path / "a.jsonl").write_bytes(
        f'{{"text": "é", "id": 1}}{newline}{{"text": "b\\nc"}}'.encode(encoding)
    )
    assert read_texts(tmp_path / "a.TXT") == TEXTS
    assert read_texts(tmp_path / "a.jsonl") == ["é", "b\nc"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "café".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"prompt": "b"}', "line 3 is not an object"),
        ("a.jsonl", b'{"text": "a"', "line 1 is not JSON"),
        ("a.csv", b"a,b", r"must end in \.txt"),
        ("a.npz", b"text", r"not an \.npz archive"),
    ],
)
def test_a_bad_calibration_file_is_explained(exported, tmp_path, tiny_llama, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ExportError, match=message):
        exported(tiny_llama, quantize="static", calibration=tmp_path / name)
