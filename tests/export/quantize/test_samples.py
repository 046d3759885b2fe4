import json

import pytest
from tokenizers import processors

from tests.export.quantize.support import merging_tokenizer, prose, tiny
from upwell_export.compression import progress
from upwell_export.compression.layers import LayeredModel
from upwell_export.compression.samples import calibration_tokens
from upwell_export.errors import ExportError


@pytest.fixture(scope="module")
def model(checkpoint):
    return LayeredModel(checkpoint("llama"))


def test_sampled_text_fills_the_context_varies_and_repeats(model):
    tokens = calibration_tokens(model, None, samples=3)
    assert tokens.shape == (3, 128)
    assert len({tuple(row) for row in tokens.tolist()}) == 3
    assert tokens.equal(calibration_tokens(model, None, samples=3))


def test_sampling_shows_progress_before_any_sample_is_whole(model, capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOGGED_UPDATES", 0)
    calibration_tokens(model, None, samples=2, length=11)
    shown = capsys.readouterr().err
    assert " 4/20 " in shown and " 20/20 " in shown


@pytest.mark.parametrize("repeats", [200, 200_000])
def test_samples_come_from_all_through_a_file(model, tmp_path, repeats):
    (tmp_path / "sorted.txt").write_text("".join(letter * repeats for letter in "WXYZ"))
    rows = calibration_tokens(model, tmp_path / "sorted.txt", samples=4, length=32).tolist()
    assert [model.tokenizer.decode(row) for row in rows] == [letter * 32 for letter in "WXYZ"]


@pytest.mark.parametrize("name", ["plain.txt", "windows.txt", "rows.jsonl"])
def test_a_short_file_gives_fewer_samples_with_its_layout_kept(model, tmp_path, name):
    text = "IF X:\n\tY\n\nZ" + "Z" * 40
    written = {
        "plain.txt": text,
        "windows.txt": "\ufeff" + text.replace("\n", "\r\n"),
        "rows.jsonl": "\n".join(json.dumps({"text": part}) for part in text.split("\n\n")),
    }
    (tmp_path / name).write_bytes(written[name].encode())
    (row,) = calibration_tokens(model, tmp_path / name, length=32).tolist()
    assert model.tokenizer.decode(row) == text[:32]


def test_each_sample_starts_with_bos_if_texts_do(tmp_path, texts):
    tokenizer = merging_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", 1)]
    )
    model = LayeredModel(tiny(tmp_path, tokenizer=tokenizer))
    for path in (texts[0], None):
        tokens = calibration_tokens(model, path, samples=2, length=16)
        assert tokens.shape == (2, 16)
        assert tokens[:, 0].tolist() == [1, 1] and 1 not in tokens[:, 1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.txt", None, "No such file"),
        ("empty.txt", b"\n", "holds no text"),
        ("short.txt", b"XYZ", "it has 3 tokens, and one sample needs 128"),
        ("wide.txt", prose(200).encode("utf-16"), "not UTF-8"),
        ("rows.jsonl", b'{"text": "a"}\n{"prompt": "b"}', "line 2"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(model, tmp_path, name, content, cause):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ExportError, match=f"{name}.*{cause}"):
        calibration_tokens(model, tmp_path / name)
