"""Downloads from a hub on loopback that, like some mirrors, serves files and cannot list them."""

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
        found = revision in ("main", hub.commit) and file in hub.files
        body = hub.files[file] if found else b""
        self.send_response(hub.failing.get(file, 200 if found else 404))
        self.send_header("Content-Length", str(len(body)))
        if found:
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", hub.commit)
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
        url = f"http://127.0.0.1:{hub.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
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


def test_a_cache_that_lacks_only_the_end_tokens_gets_them_if_the_hub_answers(hub):
    for file in wanted(hub).keys() - {"generation_config.json"}:
        huggingface_hub.hf_hub_download(NAME, file)
    hub.failing = {"generation_config.json": 451}
    assert len(contents(fetch_checkpoint(NAME))) == 4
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
