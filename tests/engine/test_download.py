"""Downloads from a hub on loopback. Like some mirrors, it lists no files unless it is told to."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.errors import LoadError

NAME = "acme/model"
SMALL = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.asked.append(self.path)
        revision, _, file = self.path.removeprefix(f"/{NAME}/resolve/").partition("/")
        commit, files = (
            {"main": (hub.commit, hub.files), hub.commit: (hub.commit, hub.files)} | hub.older
        ).get(revision, ("", {}))
        found, body = file in files, files.get(file, b"")
        if hub.lists and self.path.startswith(f"/api/models/{NAME}/tree/main"):
            tree = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in hub.files]
            found, body = True, json.dumps(tree).encode()
        self.send_response(hub.failing.get(file, 200 if found else 404))
        self.send_header("Content-Length", str(len(body)))
        if found:
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as hub:
        hub.files = {file: file.encode() for file in [*SMALL, "model.safetensors", "pytorch_model.bin"]}
        hub.commit, hub.asked, hub.failing = "a" * 40, [], {}
        hub.older, hub.lists = {}, False
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        url = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def wanted(hub):
    return {file: body for file, body in hub.files.items() if file != "pytorch_model.bin"}


@pytest.mark.parametrize("cached", [[], SMALL, ["config.json", "model.safetensors"], ["tokenizer.json"]])
@pytest.mark.parametrize("commit", ["a" * 40, "b" * 40])
def test_an_empty_or_partly_filled_cache_is_completed(hub, cached, commit):
    for file in cached:
        huggingface_hub.hf_hub_download(NAME, file)
    hub.commit = commit
    assert contents(fetch_checkpoint(NAME)) == wanted(hub)


@pytest.mark.parametrize("lacking", ["generation_config.json", "chat_template.jinja", "quantize_config.json"])
def test_a_cache_that_lacks_only_a_small_file_gets_it_if_the_hub_answers(hub, lacking):
    hub.files[lacking] = b"small"
    for file in wanted(hub).keys() - {lacking}:
        huggingface_hub.hf_hub_download(NAME, file)
    hub.failing = {lacking: 451}
    assert contents(fetch_checkpoint(NAME)).keys() == wanted(hub).keys() - {lacking}
    hub.failing = {}
    assert contents(fetch_checkpoint(NAME)) == wanted(hub)


def test_shards(hub):
    del hub.files["model.safetensors"]
    shards = {"first": "model-1.safetensors", "second": "model-2.safetensors"}
    hub.files |= {file: tensor.encode() for tensor, file in shards.items()}
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    hub.failing = {"model-2.safetensors": 404}
    with pytest.raises(LoadError, match=r"could not be downloaded.*404"):
        fetch_checkpoint(NAME)
    hub.failing = {}
    assert contents(fetch_checkpoint(NAME)) == wanted(hub)


def test_a_cached_model_is_used_without_asking(hub):
    folder = fetch_checkpoint(NAME)
    hub.commit, hub.asked = "b" * 40, []
    assert fetch_checkpoint(NAME) == folder
    assert hub.asked == []


@pytest.mark.parametrize(("file", "status"), [("model.safetensors", 403), ("generation_config.json", 451)])
def test_a_failed_download_gives_its_own_error_and_is_finished_later(hub, file, status):
    for cached in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, cached)
    hub.failing = {file: status}
    with pytest.raises(LoadError, match=f"could not be downloaded.*{status}"):
        fetch_checkpoint(NAME)
    hub.failing = {}
    assert contents(fetch_checkpoint(NAME)) == wanted(hub)


@pytest.mark.parametrize(
    ("file", "cause"), [("model.safetensors", "no .safetensors weights"), ("config.json", "no config.json")]
)
def test_what_the_hub_lacks_is_named(hub, file, cause):
    del hub.files[file]
    with pytest.raises(LoadError, match=cause):
        fetch_checkpoint(NAME)


def test_a_repositorys_own_code_comes_with_it(hub):
    hub.files["config.json"] = json.dumps({"auto_map": {"AutoModel": "modeling.Model"}}).encode()
    hub.files |= {"modeling.py": b"from .layers import Layer", "layers.py": b""}
    assert contents(fetch_checkpoint(f"hf.co/{NAME}")) == wanted(hub)


def test_a_revision_is_fetched_and_cached_beside_the_newest(hub, tmp_path, monkeypatch):
    hub.older = dict.fromkeys(["v1", "c" * 40], ("c" * 40, wanted(hub) | {"model.safetensors": b"old"}))
    newest, old = fetch_checkpoint(NAME), fetch_checkpoint(NAME, "v1")
    assert contents(old)["model.safetensors"] == b"old"
    with pytest.raises(LoadError, match="acme/model at v2"):
        fetch_checkpoint(NAME, "v2")
    with pytest.raises(LoadError, match="--revision is for a model on the hub"):
        fetch_checkpoint(str(tmp_path), "v1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert [fetch_checkpoint(NAME, each) for each in (None, "v1", "c" * 40)] == [newest, old, old]


SPLIT = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
GGUF = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.q4_k.gguf", "m-BF16.gguf", "m-f16.gguf"),
    *("mmproj-F16.gguf", "mmproj-m-Q8_0.gguf", "m-7b-Q2_K.gguf", "m-13b-Q2_K.gguf", "m-Q6_K.gguf"),
    *("m-Q6_K-00001-of-00002.gguf", "m-Q6_K-00002-of-00002.gguf", *SPLIT),
]


@pytest.fixture
def gguf_hub(hub):
    hub.files, hub.lists = {file: b"GGUF" + file.encode() for file in GGUF}, True
    return hub


@pytest.mark.parametrize(
    ("model", "files"),
    [
        (f"{NAME}:Q4_K_M", ["m-Q4_K_M.gguf"]),
        (f"hf.co/{NAME}:q4_k_m", ["m-Q4_K_M.gguf"]),
        (f"https://huggingface.co/{NAME}:Q4_K", ["m.q4_k.gguf"]),
        (f"{NAME}:UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (f"{NAME}:Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (f"{NAME}:F16", ["m-f16.gguf"]),
        (f"{NAME}:Q6_K", ["m-Q6_K.gguf"]),
        (f"{NAME}:Q8_0", SPLIT),
        (f"{NAME}:m-Q8_0.gguf", SPLIT),
        (f"{NAME}:m-7b-Q2_K.gguf", ["m-7b-Q2_K.gguf"]),
    ],
)
def test_a_tag_fetches_its_gguf_files_alone_and_then_works_offline(gguf_hub, monkeypatch, model, files):
    path = fetch_checkpoint(model)
    assert path.read_bytes() == b"GGUF" + files[0].encode()
    assert sorted(contents(path.parent).values()) == [gguf_hub.files[file] for file in files]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fetch_checkpoint(model) == path
    assert fetch_checkpoint(f"{path.parent}:{model.rpartition(':')[2]}") == path


def test_a_cached_file_of_a_like_tag_or_half_a_split_one_will_not_do(gguf_hub):
    for file in ("m-UD-Q4_K_M.gguf", SPLIT[0]):
        huggingface_hub.hf_hub_download(NAME, file)
    assert fetch_checkpoint(f"{NAME}:Q4_K_M").name == "m-Q4_K_M.gguf"
    assert len(contents(fetch_checkpoint(f"{NAME}:Q8_0").parent)) == 2
    gguf_hub.asked = []
    fetch_checkpoint(f"{NAME}:Q8_0")
    assert gguf_hub.asked == []


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        (":Q5_K_M", "has no Q5_K_M file; it has Q8_0/m-Q8_0-00001-of-00002.gguf, m-13b-Q2_K.gguf, "),
        (":Q2_K", "several Q2_K files; .*: m-13b-Q2_K.gguf, m-7b-Q2_K.gguf$"),
        ("", "holds GGUF files; add a quantisation, .* m-Q4_K_M.gguf"),
    ],
)
def test_an_absent_or_ambiguous_tag_lists_what_there_is(gguf_hub, tag, message):
    with pytest.raises(LoadError, match=message) as refused:
        fetch_checkpoint(NAME + tag)
    assert "mmproj" not in str(refused.value)


def test_a_mirror_that_cannot_list_needs_the_files_name(gguf_hub):
    gguf_hub.lists = False
    with pytest.raises(LoadError, match=r"acme/model:FILE\.gguf"):
        fetch_checkpoint(f"{NAME}:Q8_0")
    assert len(contents(fetch_checkpoint(f"{NAME}:{SPLIT[0]}").parent)) == 2
