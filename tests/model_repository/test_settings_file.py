import json
import shutil
from pathlib import Path

import pytest

from upwell_engine.errors import LoadError
from upwell_engine.settings import EngineSettings
from upwell_server.triton.settings_file import read_settings

SHIPPED = Path(__file__).parents[2] / "model_repository"


@pytest.fixture
def llm(tmp_path):
    return shutil.copytree(SHIPPED / "llm", tmp_path / "llm")


def test_the_shipped_settings_are_the_defaults():
    assert read_settings(SHIPPED) == EngineSettings()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nvidias_sample_keys_are_taken(llm, encoding):
    sample = {
        "model": "é",
        "disable_log_requests": True,
        "gpu_memory_utilization": 0.5,
        "enforce_eager": "true",
    }
    (llm / "1/model.json").write_text(json.dumps(sample, ensure_ascii=False), encoding=encoding)
    assert read_settings(llm.parent) == EngineSettings(
        model="é", gpu_memory_utilization=0.5, enforce_eager=True
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("", "Expecting value"),
        ("[]", "JSON object"),
        ('{"enable_lora": true}', "enable_lora"),
        ('{"block_size": 7}', "block_size must be"),
    ],
)
def test_a_wrong_file_is_named(llm, content, message):
    path = llm / "1/model.json"
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(LoadError, match=message) as caught:
        read_settings(llm.parent)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("group", "setting", "device"),
    [
        ("kind: KIND_GPU gpus: [2]", "auto", "cuda:2"),
        ("kind: KIND_GPU gpus: [2]", "cpu", "cpu"),
        ("kind: KIND_CPU # KIND_GPU gpus: [2]\n", "auto", "auto"),
    ],
)
def test_the_instance_group_picks_the_gpu(llm, group, setting, device):
    config = llm / "config.pbtxt"
    config.write_text(config.read_text().replace("kind: KIND_CPU", group))
    (llm / "1/model.json").write_text(json.dumps({"device": setting}))
    assert read_settings(llm.parent).device == device
