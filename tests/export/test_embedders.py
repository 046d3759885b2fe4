"""Exported embedders against sentence-transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from tests.export.ensembles import TEXTS, chain, edit_json, write_bert
from tests.export.sources import seeded, snapshot, write_encoder
from tests.support.checkpoints import byte_tokenizer, write_tiny_checkpoint
from upwell_engine.errors import InvalidArgument
from upwell_export import ExportError, export

PROMPTS = {"query": "Find the passage: ", "topic": "Topic of"}
RELEASED = Path(__file__).parents[1] / "released/samples/exported"


def save(folder, base, *layers, **options):
    SentenceTransformer(modules=[modules.Transformer(base), *layers], **options).save(
        str(folder), create_model_card=False
    )
    return folder


def assert_same_vectors(folder, repository, names=(), **options):
    report = export(folder, name="model", repository=repository, **{"method": "trace"} | options)
    run, reference = chain(report, "tokenize"), SentenceTransformer(str(folder))
    assert_allclose(run(text=TEXTS)["embedding"], reference.encode(TEXTS, batch_size=1), atol=1e-4)
    for name in names:
        found = run(text=TEXTS, prompt_name=[name] * len(TEXTS))["embedding"]
        assert_allclose(found, reference.encode(TEXTS, prompt_name=name, batch_size=1), atol=1e-4)
    return run


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_and_every_pooling_mode(bert, tmp_path, repository, include_prompt):
    pooling = modules.Pooling(32, modules.Pooling.POOLING_MODES, include_prompt=include_prompt)
    folder = save(tmp_path / "source", bert, pooling, prompts=PROMPTS, default_prompt_name="topic")
    run = assert_same_vectors(
        folder, repository, ["query", "document"], method="trace" if include_prompt else "auto"
    )
    mixed = run(text=["a", "a"], prompt_name=["query", ""])
    assert mixed["num_tokens"].tolist() == [[7], [5]]
    with pytest.raises(InvalidArgument, match="prompt_name is one of query, document, topic, not 'passage'"):
        run(text=["a"], prompt_name=["passage"])


def test_the_modules_after_pooling(bert, tmp_path, repository):
    torch.manual_seed(0)
    norm = modules.LayerNorm(12)
    torch.nn.init.normal_(norm.norm.weight)
    layers = [
        modules.Dense(32, 12, use_residual=True),
        modules.Dropout(0.5),
        norm,
        modules.Dense(12, 12, bias=False, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    folder = save(tmp_path / "source", bert, modules.Pooling(32), *layers, truncate_dim=8)
    assert_same_vectors(folder, repository)


def test_a_checkpoint_without_modules_gets_the_plain_mean(bert, repository):
    assert_same_vectors(bert, repository)


def test_the_oldest_layout_with_its_own_length_and_case(tmp_path, repository):
    folder = tmp_path / "source"
    write_bert(folder / "0_BERT")
    edit_json(folder / "0_BERT/tokenizer_config.json", do_lower_case=False)
    paths = {"Transformer": "0_BERT", "Pooling": "1_Pooling"}
    files = {
        "modules.json": [
            {"name": path, "type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in paths.items()
        ],
        "0_BERT/sentence_roberta_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_cls_token": True},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    assert_same_vectors(folder, repository)


def test_t5_embeds_with_its_encoder(tmp_path, repository):
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4)
    seeded(lambda: transformers.T5EncoderModel(config)).save_pretrained(tmp_path / "t5")
    transformers.AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(tmp_path / "t5")
    pooling = modules.Pooling(32, include_prompt=False)
    folder = save(tmp_path / "source", str(tmp_path / "t5"), pooling, prompts=PROMPTS)
    assert_same_vectors(folder, repository, ["query"])


@pytest.mark.parametrize("template", ["none", "plain", "trimming"])
def test_a_decoder_keeps_its_last_token_even_when_truncated(tmp_path, repository, template):
    tokenizer = byte_tokenizer()
    tokenizer.padding_side, tokenizer.model_max_length = "left", 100
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {tokenizer.eos_token}", special_tokens=[(tokenizer.eos_token, tokenizer.eos_token_id)]
    )
    trimming = tokenizer.chat_template.replace("m['content']", "m['content'] | trim")
    tokenizer.chat_template = {"none": None, "plain": tokenizer.chat_template, "trimming": trimming}[template]
    base = write_tiny_checkpoint(tmp_path / "base", "qwen3", tokenizer=tokenizer)
    layers = modules.Pooling(64, "lasttoken"), modules.Normalize()
    folder = save(tmp_path / "source", base, *layers, prompts=PROMPTS)
    assert_same_vectors(folder, repository, ["query"], method="auto" if template == "none" else "trace")


def test_a_plain_causal_lm_embeds_as_sentence_transformers_would(tmp_path, repository):
    folder = write_tiny_checkpoint(tmp_path / "source", max_position_embeddings=200)
    assert_same_vectors(folder, repository, task="embed")


def test_the_same_vectors_may_be_exported_again_in_any_precision(bert, repository):
    for version, options in enumerate([{"quantize": "dynamic"}, {"format": "torchscript"}, {}], 1):
        assert export(bert, name="model", repository=repository, method="trace", **options).version == version


def test_other_vectors_need_another_name(bert, tmp_path, repository):
    def variant(name, base=bert, mode="mean", *layers, default="query"):
        pooling = modules.Pooling(32, mode)
        return save(tmp_path / name, base, pooling, *layers, prompts=PROMPTS, default_prompt_name=default)

    options = {"name": "model", "repository": repository, "format": "torchscript"}
    export(first := variant("first"), **options)
    before = snapshot(repository)
    for folder, extra, cause in [
        (variant("unit", bert, "mean", modules.Normalize()), {}, "would have length 1"),
        (variant("cls", bert, "cls"), {}, "length|cosine"),
        (variant("tuned", write_bert(tmp_path / "base", initializer_range=0.21)), {}, "length|cosine"),
        (variant("prompt", default="topic"), {}, "its prompts"),
        (first, {"max_length": 100}, "truncated to 160 tokens"),
    ]:
        with pytest.raises(ExportError, match=f"change the vectors of model.*({cause}).*another --name"):
            export(folder, **options, **extra)
    assert snapshot(repository) == before


def test_a_released_embedder_is_not_replaced_by_one_without_unit_length(tmp_path, repository):
    shutil.copytree(RELEASED, repository)
    width = json.loads((repository / "embedder/1/upwell.json").read_text())["outputs"][1]["shape"][1]
    write_encoder(tmp_path / "source", hidden_size=width)
    before = snapshot(repository)
    with pytest.raises(ExportError, match="change the vectors of embedder"):
        export(tmp_path / "source", name="embedder", repository=repository)
    assert snapshot(repository) == before


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", ("pooling.Pooling", "CNN"), "has CNN where an export needs a Pooling"),
        ("modules.json", ("transformer.Transformer", "Router"), "starts with the module Router"),
        ("modules.json", ("dense.Dense", "LSTM"), "uses the module LSTM"),
        ("modules.json", ("]", ""), "modules.json is not valid JSON"),
        ("2_Dense/config.json", ("torch.nn.modules", "mine"), "activation mine.activation.Tanh"),
        ("sentence_bert_config.json", ("last_hidden_state", "pooler_output"), "sets modality_config"),
        ("config_sentence_transformers.json", (': "topic"', ': "lost"'), "no prompt called lost"),
    ],
)
def test_what_cannot_be_followed_is_refused_in_one_line(bert, tmp_path, repository, file, change, message):
    layers = modules.Pooling(32), modules.Dense(32, 4)
    folder = save(tmp_path / "source", bert, *layers, prompts=PROMPTS, default_prompt_name="topic")
    (folder / file).write_text((folder / file).read_text().replace(*change))
    with pytest.raises(ExportError, match=f"^[^\n]*{message}[^\n]*$"):
        export(folder, name="model", repository=repository)
    assert not repository.exists()
