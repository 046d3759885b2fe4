"""A checkpoint's own sampling defaults."""

import json
import shutil

import pytest

from upwell_engine import LLM, SamplingParams
from upwell_engine.errors import LoadError
from upwell_engine.request import NEUTRAL_SAMPLING

OWN = {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.5}


@pytest.fixture
def opinionated(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "copy")
    (folder / "generation_config.json").write_text(json.dumps(OWN | {"do_sample": True}))
    return folder


def tokens(llm, **sampling):
    params = SamplingParams(max_tokens=40, seed=1, ignore_eos=True, **sampling)
    return llm.generate("Hello", params, use_tqdm=False)[0].outputs[0].token_ids


def test_they_fill_only_what_a_request_leaves_out(opinionated):
    own, off = LLM(opinionated), LLM(opinionated, generation_config="none")
    assert tokens(own) == tokens(off, **OWN) != tokens(off)
    assert tokens(own, **NEUTRAL_SAMPLING) == tokens(off)
    assert tokens(own, temperature=1) == tokens(off, **OWN | {"temperature": 1}) != tokens(own)
    assert own._engine.info.sampling_defaults == OWN
    assert own._engine.info.revision != off._engine.info.revision


def test_a_neutral_value_crosses_the_wire():
    assert SamplingParams(**NEUTRAL_SAMPLING).to_dict() == NEUTRAL_SAMPLING
    assert SamplingParams(temperature=None).to_dict() == {}


def test_another_file_can_stand_in_and_a_bad_value_is_left_out(opinionated, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "top_p": 7, "min_p": null}')
    with pytest.warns(RuntimeWarning, match="not applied: top_p must be"):
        llm = LLM(opinionated, generation_config=str(tmp_path))
    assert llm._engine.info.sampling_defaults == {"top_k": 1}
    with pytest.raises(LoadError, match="cannot read of"):
        LLM(opinionated, generation_config="of")
