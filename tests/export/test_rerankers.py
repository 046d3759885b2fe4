"""Exported cross-encoders against sentence-transformers."""

import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from tests.export.ensembles import BERLIN, TEXTS, chain, edit_json, write_bert
from tests.export.sources import write_encoder
from tests.support.checkpoints import byte_tokenizer, write_tiny_checkpoint
from upwell_export import ExportError, export

CLASSIFIER = transformers.AutoModelForSequenceClassification
# Around the limit of 160 tokens, on either side and on both.
LENGTHS = [(78, 79), (100, 90), (90, 100), (160, 160), (161, 160), (159, 400), (400, 300), (300, 400)]
PAIRS = [
    BERLIN,
    *zip(TEXTS, TEXTS[::-1], strict=True),
    ("", ""),
    *(("why " * first, "because " * second) for first, second in LENGTHS),
]


def assert_same_scores(folder, repository, prompt_name=None, **options):
    report = export(folder, name="model", repository=repository, method="trace", **options)
    queries, documents = zip(*PAIRS, strict=True)
    named = {"prompt_name": [prompt_name] * len(PAIRS)} if prompt_name else {}
    found = chain(report, "tokenize_pair", "score")(query=queries, document=documents, **named)
    expected = CrossEncoder(str(folder)).predict(PAIRS, prompt_name=prompt_name, batch_size=1)
    assert expected.std() > 1e-3
    assert_allclose(found["probabilities"], expected.reshape(len(PAIRS), -1), atol=1e-5)
    return report


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_classifier_with_one_label_takes_pairs_and_truncates_the_longer(tmp_path, repository, side):
    folder = write_bert(tmp_path / "source", CLASSIFIER, num_labels=1)
    edit_json(tmp_path / "source/tokenizer_config.json", truncation_side=side)
    assert {"model_pair", "model_text"} < set(assert_same_scores(folder, repository).models)


@pytest.mark.parametrize(
    "config",
    [
        {"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"num_labels": 1, "sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
        {"num_labels": 3},
    ],
)
def test_the_activation_is_the_checkpoints_own(tmp_path, repository, config):
    assert_same_scores(write_bert(tmp_path / "source", CLASSIFIER, **config), repository, task="rerank")


def test_a_saved_cross_encoder_keeps_its_prompt_length_and_activation(tmp_path, repository):
    base = write_bert(tmp_path / "base", CLASSIFIER, num_labels=1)
    model = CrossEncoder(base, max_length=31, activation_fn=torch.nn.Identity(), prompts={"web": "Search: "})
    model.save(str(tmp_path / "source"), create_model_card=False)
    assert_same_scores(tmp_path / "source", repository, "web")


def test_a_head_of_pooling_and_dense_modules(tmp_path, repository):
    head = modules.Dense(32, 1, activation_function=None, module_output_name="scores")
    layers = [modules.Transformer(write_bert(tmp_path / "base")), modules.Pooling(32, "cls"), head]
    CrossEncoder(modules=layers).save(str(tmp_path / "source"), create_model_card=False)
    assert "model_text" not in assert_same_scores(tmp_path / "source", repository).models


def test_a_causal_lm_scores_by_two_tokens_after_its_template(tmp_path, repository):
    tokenizer = byte_tokenizer()
    tokenizer.model_max_length = 200
    base = modules.Transformer(
        write_tiny_checkpoint(tmp_path / "base", "qwen3", tokenizer=tokenizer),
        transformer_task="text-generation",
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    model = CrossEncoder(modules=[base, LogitScore(70, 80)], prompts={"a": "Judge."}, default_prompt_name="a")
    model.save(str(tmp_path / "source"), create_model_card=False)
    assert_same_scores(tmp_path / "source", repository)


def test_a_template_that_drops_the_pair_gives_no_pair_ensemble(tmp_path, repository):
    write_encoder(tmp_path / "source", CLASSIFIER, num_labels=1)
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    (tmp_path / "source/chat_template.jinja").write_text(template)
    options = {"name": "model", "repository": repository, "format": "torchscript"}
    with pytest.raises(ExportError, match="does not write each of the messages query and document"):
        export(tmp_path / "source", task="rerank", **options)
    assert export(tmp_path / "source", **options).models[-1] == "model_text"


def test_a_later_version_cannot_strand_the_pair_ensemble(tmp_path, repository):
    folder = write_bert(tmp_path / "source", CLASSIFIER, num_labels=1)
    options = {"name": "model", "repository": repository, "format": "torchscript"}
    export(folder, task="classify", **options)
    assert export(folder, **options).version == 2
    # Clients would still read the old limit, and miss a truncation.
    with pytest.raises(ExportError, match="maximum length: 160 would become 100"):
        export(folder, max_length=100, **options)
    with pytest.raises(ExportError, match="has the ensemble model_pair, and this export has none"):
        export(folder, task="classify", **options)
