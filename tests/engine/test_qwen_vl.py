"""Qwen-VL's text models, from configs that are spelt as the published ones are."""

import json

import pytest
import torch
import transformers

from tests.engine.test_families import assert_matches
from tests.support.checkpoints import LLAMA_LIKE, byte_tokenizer
from upwell_engine import LLM

TEXT = LLAMA_LIKE | {"vocab_size": 259, "bos_token_id": 1, "eos_token_id": 2, "rope_theta": 500.0}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
FLAT = TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "sliding_window": 9}
INTERLEAVED = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
CONFIGS = {
    "qwen2_vl": FLAT | {"vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 1}},
    "qwen2_5_vl": FLAT | {"vision_config": TOWER, "tie_word_embeddings": True},
    "qwen3_vl": {
        "text_config": TEXT | {"head_dim": 32, "rope_scaling": INTERLEAVED},
        "vision_config": TOWER | {"deepstack_visual_indexes": [0]},
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_it_runs_natively(tmp_path, name):
    written = json.dumps(CONFIGS[name] | {"model_type": name})
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**json.loads(written))
    network = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in network.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    network.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(written)
    assert_matches(LLM(tmp_path, device="cpu", kv_cache_dtype="float32", model_impl="native"), network)
