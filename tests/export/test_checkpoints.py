import json

import onnx
import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

from tests.export.sources import SST2, write_encoder
from tests.support.checkpoints import DISTILGPT2, load_reference, write_tiny_checkpoint
from upwell_export import ExportError, export
from upwell_export.checkpoints import load_checkpoint


def encoder_inputs(rows, length):
    ids = torch.randint(3, 200, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("mistral", {}), ("qwen3", {"optimize": True}), ("gpt2", {"format": "torchscript"})],
)
def test_a_causal_lm_decodes_the_reference_tokens_through_its_cache(exported, tmp_path, family, options):
    folder = write_tiny_checkpoint(tmp_path / "source", family)
    report, run = exported(folder, **options)
    assert report.tokens == (20, 20)
    assert report.method == ("trace" if "format" in options else "export")
    reference, _ = load_reference(folder)
    ids = torch.randint(3, 200, (1, 21))  # Decoding then passes the edge of Mistral's window.
    expected = reference.generate(ids, max_new_tokens=8, min_new_tokens=8, do_sample=False, eos_token_id=None)
    names = [f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    past = [layer.keys[:, :, :0].detach() for layer in reference(ids).past_key_values.layers for _ in "kv"]
    for _ in range(8):
        known = past[0].shape[2]
        logits, *past = run(
            input_ids=ids[:, known:],
            attention_mask=torch.ones_like(ids),
            position_ids=torch.arange(known, ids.shape[1])[None],
            **dict(zip(names, past, strict=True)),
        )
        ids = torch.cat([ids, logits[:, -1:].argmax(dim=-1)], dim=1)
    assert ids.tolist() == expected.tolist()


@pytest.mark.parametrize("method", ["export", "trace"])
def test_an_encoder_is_fused_by_default_and_no_answer_changes(exported, tmp_path, method):
    reference = write_encoder(tmp_path / "source")
    report, run = exported(tmp_path / "source", method=method)
    operators = [node.op_type for node in onnx.load(report.artifact).graph.node]
    assert [operators.count(each) for each in ("Attention", "BiasGelu")] == [
        2,
        2,
    ]
    assert not onnx.load(report.artifact).graph.value_info
    inputs = encoder_inputs(4, 50)
    inputs["attention_mask"][1, :9] = inputs["attention_mask"][2, 30:] = 0
    assert_close(run(**inputs)[0], reference(**inputs)[0], atol=1e-4, rtol=0)


POOLED = {
    "cls_token": lambda states: states[:, 0],
    "max_tokens": lambda states: states.amax(dim=1),
    "mean_sqrt_len_tokens": lambda states: states.sum(dim=1) / 7**0.5,
    "weightedmean_tokens": lambda states: (states * torch.arange(1, 8)[:, None]).sum(dim=1) / 28,
    "lasttoken": lambda states: states[:, -1],
}


@pytest.mark.parametrize("mode", POOLED)
def test_a_sentence_transformers_checkpoint_keeps_its_pooling_and_dense_layer(exported, tmp_path, mode):
    folder = tmp_path / "source"
    reference = write_encoder(folder, num_hidden_layers=1)
    dense = torch.nn.Linear(32, 6)
    tanh = "torch.nn.modules.activation.Tanh"
    paths = {"Transformer": "", "Pooling": "pool", "Dense": "dense"}
    files = {
        "modules.json": [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in paths.items()],
        "pool/config.json": {f"pooling_mode_{mode}": True, "pooling_mode_mean_tokens": False},
        "dense/config.json": {
            "in_features": 32,
            "out_features": 6,
            "bias": True,
            "activation_function": tanh,
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    safetensors.torch.save_model(torch.nn.ModuleDict({"linear": dense}), folder / "dense/model.safetensors")
    _, run = exported(folder, method="trace")
    inputs = encoder_inputs(2, 10)
    expected = POOLED[mode](reference(inputs["input_ids"][:, :7])[0])
    inputs["attention_mask"][:, 7:] = 0
    assert_close(run(**inputs)[1], dense(expected).tanh(), atol=1e-4, rtol=0)


def test_robertas_limit_allows_for_its_position_offset(exported, tmp_path):
    write_encoder(tmp_path / "source", family="roberta", pad_token_id=1, max_position_embeddings=42)
    report, run = exported(tmp_path / "source", method="trace")
    assert json.loads(report.artifact.with_name("upwell.json").read_text())["max_sizes"] == {"length": 40}
    assert run(**encoder_inputs(1, 40))[0].shape == (1, 40, 32)


def test_a_checkpoint_without_a_tokenizer_gets_no_ensemble(exported, tmp_path):
    write_encoder(tmp_path / "source")
    for file in (tmp_path / "source").glob("tokenizer*"):
        file.unlink()
    report, _ = exported(tmp_path / "source", method="trace")
    assert report.models == ["model"]
    assert "no text ensemble" in str(report)


def test_a_head_is_never_made_up_or_dropped(exported, tmp_path):
    write_encoder(tmp_path / "bare")
    with pytest.raises(ExportError, match=r"lacks weights .* classifier\.bias"):
        exported(tmp_path / "bare", task="classify")
    write_encoder(tmp_path / "tagger", transformers.AutoModelForTokenClassification)
    with pytest.raises(ExportError, match="is a BertForTokenClassification"):
        exported(tmp_path / "tagger")


def test_a_folder_that_is_no_checkpoint_is_named(exported, tmp_path):
    with pytest.raises(ExportError, match=f"Cannot load {tmp_path}"):
        exported(tmp_path)


def test_a_quantised_language_model_is_pointed_to_serve(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "quantization_config": {}}')
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for model in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(ExportError, match=f"^[^\n]*`upwell serve {model}`.$"):
            export(model, name="wrong", repository=tmp_path / "repository")


@pytest.mark.parametrize(
    ("model", "task", "labels"), [(SST2, "classify", ["NEGATIVE", "POSITIVE"]), (DISTILGPT2, "generate", [])]
)
def test_a_published_checkpoint_is_read_whole_and_its_task_is_found(model, task, labels):
    source = load_checkpoint(model, None, None)
    assert (source.task, source.labels) == (task, labels)
    assert source.tokenizer
