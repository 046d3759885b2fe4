import pytest
import torch
import transformers

from tests.support.checkpoints import load_reference
from upwell_engine import LLM, SamplingParams
from upwell_engine.sampling.logits_processor import keep_typical

FILTERS = [{}, {"top_k": 20}, {"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 40, "top_p": 0.95, "min_p": 0.01}]


def allowed(logits, temperature, typical_p, top_k=10**6, top_p=1.0, min_p=0.0):
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
            transformers.TypicalLogitsWarper(typical_p),
        ]
    )
    return warpers(None, logits).isfinite()


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("typical_p", [0.01, 0.5, 0.95])
def test_it_keeps_the_tokens_that_transformers_keeps(filters, typical_p):
    settings = {"temperature": 0.8, "typical_p": typical_p} | filters
    logits = torch.randn(20, 300, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, :30] = -torch.inf
    expected = logits.masked_fill(~allowed(logits, **settings), -torch.inf)
    for row in logits:
        keep_typical(row, SamplingParams(**settings))
    assert torch.equal(logits, expected)


def test_the_engine_draws_from_all_of_them_and_no_other_and_greedy_stays_greedy(tiny_llama):
    llm, prompt = LLM(tiny_llama, device="cpu", kv_cache_dtype="float32"), [40, 41, 42]
    settings = {"temperature": 1.5, "typical_p": 0.3, "top_k": 30, "top_p": 0.8}
    logits = load_reference(tiny_llama)[0](torch.tensor([prompt])).logits[:, -1].detach()

    def drawn(**params):
        (result,) = llm.generate(
            [prompt], SamplingParams(max_tokens=1, n=128, seed=0, **params), use_tqdm=False
        )
        return {each.token_ids[0] for each in result.outputs}

    assert drawn(**settings) == set(allowed(logits, **settings)[0].nonzero()[:, 0].tolist())
    assert drawn(**settings | {"temperature": 0}) == {logits.argmax().item()}
