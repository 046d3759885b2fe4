"""What is refused at start-up, and what loading costs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import DISTILGPT2, SMOLLM, write_tiny_checkpoint
from upwell_engine import LLM, SamplingParams
from upwell_engine.errors import InvalidArgument, LoadError
from upwell_engine.runtime import host


@pytest.fixture
def copy(tiny_llama, tmp_path):
    return Path(shutil.copytree(tiny_llama, tmp_path / "model"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "own", "architectures": ["OwnForCausalLM"]}, "model_type is own"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification.*`upwell export`"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
            "rope_type.*dynamic",
        ),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type.*dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 128}, r"gate_proj.weight is \[96, 64\], but the config implies \[128, 64\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ({"num_hidden_layers": 1}, "cannot use: layers.1"),
    ],
)
def test_a_config_that_we_would_get_wrong_is_refused_by_name(copy, changes, named):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(LoadError, match=named):
        LLM(copy, model_impl="native")


@pytest.mark.parametrize(
    ("file", "keep", "named"),
    [
        ("model.safetensors", 5000, "model.safetensors is missing, cut short or damaged"),
        ("model.safetensors", None, "no .safetensors weights"),
        ("config.json", 20, "cannot read .*config.json"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", 20, "tokenizer"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_damaged_file_is_named(copy, file, keep, named):
    content = (copy / file).read_bytes()
    (copy / file).unlink()
    if keep:
        (copy / file).write_bytes(content[:keep])
    with pytest.raises(LoadError, match=named):
        LLM(copy)


def test_a_missing_shard_is_named(tmp_path):
    write_tiny_checkpoint(tmp_path, max_shard_size="60KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(LoadError, match=shard.name):
        LLM(tmp_path)


def test_bad_settings_are_named(tiny_llama):
    with pytest.raises(LoadError, match="no folder /no/such/model"):
        LLM("/no/such/model")
    with pytest.raises(LoadError, match=r"max_model_len is 4096.*context of 2048"):
        LLM(tiny_llama, max_model_len=4096)
    with pytest.raises(InvalidArgument, match="did you mean max_num_seqs"):
        LLM(tiny_llama, max_num_seq=4)
    with pytest.raises(LoadError, match="neither a Jinja template nor a file"):
        LLM(tiny_llama, chat_template="missing.jinja")
    with pytest.raises(LoadError, match="cannot use chat_template"):
        LLM(tiny_llama, chat_template="{% if %}")
    with pytest.raises(LoadError, match="vocabularies differ"):
        LLM(tiny_llama, speculative=DISTILGPT2)


def test_weights_do_not_change_when_their_file_does(copy):
    llm, greedy = LLM(copy), SamplingParams(temperature=0)
    before = llm.generate("abc", greedy)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in load_file(copy / "model.safetensors").items()}
    save_file(zeros, copy / "zeros")
    (copy / "model.safetensors").write_bytes((copy / "zeros").read_bytes())
    assert llm.generate("abc", greedy) == before
    assert LLM(copy)._engine.info.revision != llm._engine.info.revision


MEASURE_LOADING = """
import sys
from pathlib import Path
from upwell_engine.loading import load_engine
from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.settings import EngineSettings

def kilobytes(field):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])

# The first load brings in every library. All are kept, so that none reuses another's memory.
kept = [load_engine(EngineSettings(model=sys.argv[1], device="cpu"))]
for model, quantization in [(sys.argv[2], None), (sys.argv[2], "int8"), (sys.argv[3], None)]:
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    kept.append(load_engine(EngineSettings(model=model, device="cpu", quantization=quantization)))
    weights = fetch_checkpoint(model) / "model.safetensors"
    print((kilobytes("VmHWM") - before) * 1024 / weights.stat().st_size)
"""


def test_loading_adds_at_most_half_again_the_weights(tiny_llama):
    command = [sys.executable, "-c", MEASURE_LOADING, tiny_llama, SMOLLM, DISTILGPT2]
    ratios = [float(line) for line in subprocess.check_output(command, text=True).split()]
    assert len(ratios) == 3
    assert all(0.4 < ratio <= 1.5 for ratio in ratios), ratios


def test_data_types_come_without_torch():
    modules = "upwell_engine, upwell_engine.request, upwell_engine.settings, upwell_engine.text.stream"
    code = f"import sys, {modules}; print('torch' in sys.modules, 'transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]


def test_cgroup_limits_are_respected(tmp_path):
    unlimited = host.cpu_quota(tmp_path), host.memory_limit(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert (host.cpu_quota(tmp_path), host.memory_limit(tmp_path)) == unlimited
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("1000000\n")
    assert (host.cpu_quota(tmp_path), host.memory_limit(tmp_path)) == (1, 1000000)
