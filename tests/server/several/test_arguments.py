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
from upwell_server.launcher.llms import share_out
from upwell_server.launcher.names import Given, triton_names
from upwell_server.launcher.repository import LlmSettings, write_repository
from upwell_server.triton.packaged import packaged_repository
from upwell_server.triton.settings_file import find_llm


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


def test_memory_follows_the_weights_and_an_adapter_its_base():
    llms = [llm("org/a", lora_modules={"x": "1", "y": "2"}), llm("org/b")]
    shared = share_out(llms, [16 * 2**30, 0], {"x": "org/b", "y": "/where/it/was/trained"})
    assert [each.engine.memory_share for each in shared] == [0.9, 0.1]
    assert [each.engine.lora_modules for each in shared] == [{"y": "2"}, {"x": "1"}]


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
