import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from upwell_engine.errors import LoadError
from upwell_engine.settings import EngineSettings
from upwell_server.triton.settings_file import check_instances, count_instances, read_settings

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
        ('{"enable_lora": "maybe"}', "enable_lora must be"),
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
        ("kind: KIND_GPU gpus: [3, 2]", "auto", "cuda:2"),
        ("gpus: [2]", "auto", "cuda:2"),
        ("kind: KIND_GPU gpus: [2]", "cpu", "cpu"),
        ("kind: KIND_CPU # KIND_GPU gpus: [2]\n", "auto", "auto"),
    ],
)
def test_the_instance_group_picks_the_gpu(llm, group, setting, device):
    config = llm / "config.pbtxt"
    config.write_text(config.read_text().replace("kind: KIND_CPU", group))
    (llm / "1/model.json").write_text(json.dumps({"device": setting}))
    assert read_settings(llm.parent).device == device


@pytest.mark.parametrize(
    ("groups", "settings", "refusal"),
    [
        ([(1, [])], {}, None),
        ([(1, [2])], {"device": "cuda:2", "tensor_parallel_size": 2}, None),
        ([(1, [0, 1])], {"tensor_parallel_size": 2}, None),
        ([(1, [3]), (1, [2])], {"device": "cuda:2", "tensor_parallel_size": 2}, None),
        ([(1, [0])], {}, None),
        ([(1, [0])], {"device": "cuda"}, None),
        ([(1, [1])], {"device": "cpu"}, None),
        ([(1, [1])], {}, "GPU 1.*auto means GPU 0.*cuda:1"),
        ([(1, [1])], {"device": "cuda"}, "GPU 1.*cuda means GPU 0"),
        ([(1, [0])], {"device": "cuda:1"}, "GPU 0.*means GPU 1"),
        ([(2, [])], {}, "2 instances.*count: 1"),
        ([(2, [0, 1])], {"tensor_parallel_size": 2}, "4 instances"),
        ([(1, [0]), (1, [0])], {}, "2 instances"),
        ([(1, []), (1, [0])], {}, "2 instances"),
        ([(1, [0, 1])], {}, "set tensor_parallel_size to 2.*a server for each"),
        ([(1, [0, 2])], {"tensor_parallel_size": 2}, "consecutive"),
        ([(1, [0, 1])], {"device": "cpu", "tensor_parallel_size": 2}, "device cpu"),
    ],
    ids=str,
)
def test_instance_groups_are_honoured_or_refused(groups, settings, refusal):
    with pytest.raises(LoadError, match=refusal) if refusal else nullcontext():
        check_instances("llm", [{"count": n, "gpus": gpus} for n, gpus in groups], EngineSettings(**settings))


@pytest.mark.parametrize(
    ("groups", "instances"),
    [([(1, [])], 1), ([(1, [1])], 1), ([(1, [0, 1])], 2), ([(2, [0, 1]), (3, [])], 7)],
)
def test_a_group_has_its_count_on_each_of_its_gpus(groups, instances):
    assert count_instances([{"count": n, "gpus": gpus} for n, gpus in groups]) == instances
