"""A part of the census: the leading families, and a sample of each kind that goes through transformers."""

import pytest

from benchmarks.census import PAGE, SECTION, Outcome, survey, tabulate
from upwell_engine.models.wrapped.invariance import SEAMLESS

NATIVE = """gemma2 gemma3 gemma3_text gemma4 gemma4_text phi3 smollm3 granite olmo2 qwen3_moe mixtral gpt_oss
qwen3_next qwen3_5 qwen3_5_text qwen3_5_moe"""
ON_PAGES = {
    "gpt_neox": "partial rotary, and a parallel block",
    "opt": "learned positions",
    "falcon": "a subclass of Linear",
    "cohere2": "windows",
    "vaultgemma": "soft-capping, and scaled embeddings",
    "granite_swa": "sinks",
    "glm4_moe": "experts, with a sigmoid router",
}
ON_OWN_CACHE = {
    "deepseek_v3": "latent attention",
    "lfm2": "convolutions",
    "mamba": "a state that is wrong after several tokens at once",
    "bloom": "ALiBi",
    "llama4_text": "chunked attention",
    "roberta": "positions that start after the padding",
    "rwkv": "weights that are rescaled in place",
}
PATHS = {
    "native": NATIVE.split(),
    "transformers": ON_PAGES,
    "transformers-cache": ON_OWN_CACHE,
}


@pytest.mark.parametrize(("model_type", "path"), [(name, path) for path in PATHS for name in PATHS[path]])
def test_it_matches_transformers(tmp_path, model_type, path):
    outcome = survey(model_type, tmp_path)
    assert (outcome.verdict, outcome.path) == ("match", path), outcome.detail
    assert outcome.same_tokens == (path != "transformers-cache")
    row = tabulate({model_type: outcome}).split(f"| 1 | `{model_type}`")[0].splitlines()[-1]
    (published,) = (line for line in SECTION.search(PAGE.read_text())[0].splitlines() if line.startswith(row))
    assert f"`{model_type}`" in published


def test_wrong_numbers_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr("upwell_engine.models.wrapped.invariance.MODULES", {})
    monkeypatch.setitem(SEAMLESS, "gelu", lambda x, **_: x.relu())
    outcome = survey("gpt_neox", tmp_path)
    assert (outcome.verdict, outcome.detail[:19]) == ("wrong", "a logprob is off by")


def test_both_shares_are_reported():
    verdicts = {"a": Outcome("match", path="native"), "b": Outcome("refused"), "c": Outcome("no toy")}
    assert "1 match (33%). That is 50% of the 2 that shrink" in tabulate(verdicts)
