"""Names, settings and shares, which need no server."""

import json
import shutil

import pytest
import torch

from upwell_engine.errors import LoadError
from upwell_engine.settings import EngineSettings
from upwell_server.chat.settings import ChatSettings
from upwell_server.engine_process import cores
from upwell_server.engine_process.adapters import read_adapters
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.llms import adapters_of, memory_shares
from upwell_server.launcher.names import Given, triton_names
from upwell_server.launcher.repository import LlmSettings, write_repository
from upwell_server.triton.packaged import packaged_repository
from upwell_server.triton.settings_file import SHARES_VARIABLE, find_llm, llms_without_share


def llm(model, **more):
    return LlmSettings(EngineSettings(model=model, **more), ChatSettings())


def test_triton_gets_the_shortest_plain_name_that_is_distinct():
    wanted = {
        "org/Qwen3-0.6B": "Qwen3-0.6B",
        "org/x-GGUF:Q4_K_M": "x-GGUF-Q4_K_M",
        "/my models/tuned $(v2)/": "tuned-v2",
        "a/same": "a-same",
        "b/same": "b-same",
        "team/chat": "team-chat",
    }
    assert triton_names(list(wanted), ["chat"]) == wanted


def test_a_folders_name_may_hold_an_equals_sign(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").mkdir()
    assert Given.parse("lr=0.1") == ("lr=0.1", "lr=0.1")
    assert Given.parse("best=lr=0.1") == ("best", "lr=0.1")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("./a ./a", "./a is given twice"),
        ("chat=./a ./b", "Triton has another model called chat"),
        ("=./a", "must be MODEL or NAME=MODEL"),
        ("./a ./b --served-model-name x", "--served-model-name is for one LLM"),
        ("./a ./b --speculative ./c", "a draft model is for one LLM"),
        ("./a b=./b --lora-modules b=./c", "two models or adapters are called b"),
        ("./a --lora-modules ./c", "--lora-modules must be NAME=PATH"),
        ("./a --multi-lora ./none.json", "there is no file none.json"),
        ("./a --multi-lora ./f --lora-modules b=./c", "cannot go with --multi-lora"),
    ],
)
def test_bad_arguments_get_one_line(upwell_here, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).mkdir()
    done = upwell_here("serve", *arguments.split())
    assert done.returncode and cause in done.stderr and done.stderr.count("\n") == 1


def test_memory_follows_the_weights_on_each_device():
    engines = [EngineSettings(), EngineSettings(device="cuda:0"), EngineSettings(device="cuda:1")]
    assert memory_shares(engines, [16 * 2**30, 0, 0]) == [0.9, 0.1, 1]


@pytest.mark.parametrize(
    ("base", "owner"),
    [
        ("org/b", 1),
        ("other/a", 2),
        ("mirror/B", 1),
        ("/where/it/was/trained/b/", 1),
        ("/cache/models--org--b/snapshots/abc", 1),
        ("renamed", 2),
        ("mirror/a", "2"),
        ("/where/it/was/trained", "none"),
    ],
)
def test_an_adapter_goes_to_its_base_which_is_never_guessed(base, owner):
    first = llm("org/a", lora_modules={"x": "1"})
    assert adapters_of([first], {"x": base}) == [{"x": "1"}]
    llms = [first, llm("org/b"), llm("other/a", served_model_name="renamed")]
    if isinstance(owner, str):
        with pytest.raises(
            LaunchError, match=f"the adapter x names {base} as its base, which fits {owner} of"
        ):
            adapters_of(llms, {"x": base})
    else:
        assert adapters_of(llms, {"x": base}) == [{"x": "1"} if index == owner else {} for index in range(3)]


def test_each_llm_of_a_repository_gets_a_share_unless_it_sets_its_own(tmp_path, monkeypatch):
    repository = write_repository(tmp_path / "run", llm("org/a"))
    copies = {
        "alias": {"model": "org/a"},
        "other": {"model": "org/b"},
        "guest": {"engine_of": "other"},
        "whole": {"model": "org/b", "memory_share": 1},
        "nvidias": {"model": "org/b", "gpu_memory_utilization": 0.9},
        "foreign": {"model": "org/b"},
    }
    for name, values in copies.items():
        (shutil.copytree(repository / "llm", repository / name) / "1/model.json").write_text(
            json.dumps(values)
        )
    (repository / "foreign/1/model.py").write_text("import vllm")
    (link := tmp_path / "link").symlink_to(repository)
    shares = dict(zip(llms_without_share([link]), [0.75, 0.25], strict=True))
    monkeypatch.setenv(SHARES_VARIABLE, json.dumps(shares))
    found = [find_llm(link / name / "1").settings.memory_share for name in ("llm", "chat", *copies)]
    assert found == [0.75, 0.75, 0.75, 0.25, 0.25, 1, 1, 1]


def test_one_llm_gets_the_packaged_models_and_no_other(tmp_path):
    written = write_repository(tmp_path / "run", llm("org/a"))
    assert {each.name for each in written.iterdir()} == {
        each.name for each in packaged_repository().iterdir()
    }
    assert find_llm(written / "chat/1") == (EngineSettings(model="org/a"), None, False)


def test_a_copy_has_the_llm_of_its_own_file(tmp_path):
    repository = write_repository(tmp_path / "run", llm("org/a"))

    def find(source="llm", **values):
        copy = shutil.copytree(repository / source, repository / "copy", dirs_exist_ok=True)
        (copy / "1/model.json").write_text(json.dumps(values))
        return find_llm(copy / "1")

    first = find_llm(repository / "llm/1")
    assert find(model="org/a") == find("chat", session_ttl=5) == first
    assert find(engine_of="llm") == first._replace(is_guest=True)
    assert find(model="org/a", quantization="int8").name == "copy"
    assert find(model="org/b", served_model_name="b").name == "b"
    nvidias = find(model="org/a", enable_lora="true", max_lora_rank=16, max_loras=4)
    assert nvidias.adapters_file == repository / "copy/1/multi_lora.json"
    for values, cause in [({"engine_of": "none"}, "cannot read"), ({"modle": "org/b"}, "did you mean model")]:
        with pytest.raises(LoadError, match=cause):
            find(**values)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_multi_lora_json_is_read_as_editors_save_it(tmp_path, encoding):
    (file := tmp_path / "multi_lora.json").write_text('{\r\n"é": "/a b"\r\n}\r\n', encoding)
    assert read_adapters(file) == {"é": "/a b"}


@pytest.mark.parametrize("text", ["", "[]", '{"a": 1}', '{"a": ""}', '{"": "/a"}', '{"a": "/a", "a": "/b"}'])
def test_a_bad_multi_lora_json_is_named(tmp_path, text):
    (file := tmp_path / "multi_lora.json").write_text(text)
    with pytest.raises(LoadError, match=r"multi_lora\.json: "):
        read_adapters(file)


def test_busy_engines_divide_the_cores_and_an_idle_one_takes_none(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "cpu_quota", lambda: 5)
    monkeypatch.setattr(cores, "LOOK_SECONDS", 0)
    before = torch.get_num_threads()

    def threads(share):
        share.update(True)
        return torch.get_num_threads()

    try:
        torch.set_num_threads(5)
        for name in "ab":
            (tmp_path / name).mkdir()
        a, b = cores.CoreShare(tmp_path / "a"), cores.CoreShare(tmp_path / "b")
        assert [threads(a), threads(b), threads(a)] == [5, 2, 3]
        b.update(False)
        assert threads(a) == 5
    finally:
        torch.set_num_threads(before)
