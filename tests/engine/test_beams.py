"""Beam search against transformers."""

import pytest
import torch

from tests.support.checkpoints import SMOLLM, load_reference
from upwell_engine import LLM, SamplingParams


def assert_matches_reference(llm, network, prompt, stop_ids, max_tokens, **search):
    params = SamplingParams(n=search["num_beams"], max_tokens=max_tokens, stop_token_ids=stop_ids, **search)
    beams = llm.generate([prompt], params, use_tqdm=False)[0].outputs
    # transformers would otherwise read the prompt once for each beam.
    with torch.no_grad():
        cache = network.model(torch.tensor([prompt[:-1]])).past_key_values
    cache.batch_repeat_interleave(search["num_beams"])
    expected = network.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        past_key_values=cache,
        max_new_tokens=max_tokens,
        eos_token_id=stop_ids,
        num_return_sequences=search["num_beams"],
        output_scores=True,
        return_dict_in_generate=True,
        **search,
    )
    lengths = (expected.beam_indices >= 0).sum(dim=1).tolist()
    sequences = [
        row[len(prompt) :][:length] for row, length in zip(expected.sequences.tolist(), lengths, strict=True)
    ]
    assert [beam.token_ids for beam in beams] == sequences
    assert [beam.score for beam in beams] == pytest.approx(
        expected.sequences_scores.tolist(), abs=1e-3, rel=1e-4
    )
    return {beam.finish_reason for beam in beams}


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
def test_on_a_tiny_model_with_many_ways_to_end(tiny_llama, early_stopping):
    llm, (network, _) = LLM(tiny_llama, kv_cache_dtype="float32"), load_reference(tiny_llama)
    reasons = set()
    for width, length_penalty, repetition in [(2, 1.0, 1.0), (4, 0.0, 1.0), (3, 2.0, 1.3), (5, -0.5, 1.0)]:
        for stop_ids in ([2], list(range(2, 30))):
            reasons |= assert_matches_reference(
                llm,
                network,
                list(range(50, 50 + 7 * width)),
                stop_ids,
                max_tokens=12,
                num_beams=width,
                length_penalty=length_penalty,
                early_stopping=early_stopping,
                repetition_penalty=repetition,
            )
    assert reasons == {"stop", "length"}


def test_on_real_weights():
    llm, (network, tokenizer) = LLM(SMOLLM, kv_cache_dtype="float32"), load_reference(SMOLLM)
    question = "The ferry leaves at dawn, and comes back at dusk. " * 13 + "When does it leave? Be brief."
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    for length_penalty in (0.0, 1.0, 2.0):
        assert_matches_reference(llm, network, prompt, [2], 16, num_beams=4, length_penalty=length_penalty)


def test_beams_carry_text_and_logprobs(tiny_llama):
    llm = LLM(tiny_llama)
    result = llm.generate("abc", SamplingParams(num_beams=3, n=2, logprobs=2, prompt_logprobs=0))[0]
    assert len(result.prompt_logprobs) == 3
    for beam in result.outputs:
        assert beam.text == llm._engine.tokenizer.decode(beam.token_ids)
        assert [position[0].token_id for position in beam.logprobs] == beam.token_ids
        assert sum(position[0].logprob for position in beam.logprobs) == pytest.approx(
            beam.cumulative_logprob
        )


def test_beams_score_their_tokens_as_a_prompt_of_them_is_scored(tiny_llama):
    llm = LLM(tiny_llama)
    for beam in llm.generate([[50]], SamplingParams(num_beams=5, n=5, logprobs=3))[0].outputs:
        scored = llm.generate([[50, *beam.token_ids]], SamplingParams(max_tokens=0, prompt_logprobs=3))[0]
        assert beam.logprobs == scored.prompt_logprobs[1:]


def test_the_widest_search_never_holds_a_row_of_logits_for_each_candidate(tiny_llama):
    llm, width, vocabulary = LLM(tiny_llama), 128, 259
    params = SamplingParams(num_beams=width, max_tokens=1, logprobs=0, stop_token_ids=list(range(100)))
    with torch.profiler.profile(profile_memory=True) as profile:
        llm.generate([[50]], params)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < width * vocabulary
