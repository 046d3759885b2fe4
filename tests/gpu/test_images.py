"""Images on the GPU's kernels."""

import pytest

from tests.engine.test_vision_models import expected
from tests.gpu.test_kernels import check_attention
from tests.support.pictures import image_part
from tests.support.vision import write_vision_checkpoint
from upwell_engine import LLM, SamplingParams
from upwell_engine.chat.messages import Chat
from upwell_engine.kernels.gpu import self_check


def conversation(image):
    return [{"role": "user", "content": [image(1, 24, 16)]}]


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("multiprocessors", [1, 6])
def test_attention_up_to_horizons_whole_and_split(gpu, dtype, window, multiprocessors):
    gpu.multiprocessors = multiprocessors
    spans = [(0, 3), (70, 71), (248, 268)]
    check_attention(gpu, dtype, spans, window=window, has_horizons=True)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_engine_matches_transformers(gpu, tmp_path, monkeypatch, family):
    monkeypatch.setattr(self_check, "CASES", {})
    folder = write_vision_checkpoint(tmp_path, family, num_attention_heads=1, num_key_value_heads=1)
    _, tokens, logprobs = expected(folder, conversation)
    llm = LLM(folder, dtype="float16", max_model_len=80, max_num_seqs=1, max_num_batched_tokens=32)
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True)
    (output,) = llm.generate([Chat(conversation(image_part))], params, use_tqdm=False)[0].outputs
    assert output.token_ids == tokens[:2]
    assert [each[0].logprob for each in output.logprobs] == pytest.approx(logprobs[:2], abs=0.02)
