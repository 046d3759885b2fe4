"""`upwell serve` on checkpoints that are not LLMs, and the cache of their exports."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder

from tests.export.sources import write_encoder
from tests.model_repository.wire import HTTP
from tests.server.several.support import answer, expected, listed
from tests.support.serving import serve, wait_for
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.exports import Export
from upwell_server.launcher.supervisor import Child

NAME = 'org/my "embedder"'


def test_an_llm_an_embedder_and_a_reranker_then_the_cache_alone(tiny_llama, tmp_path):
    embedder, reranker = tmp_path / "embed me", tmp_path / "reranker-v1.5"
    write_encoder(embedder)
    write_encoder(reranker, transformers.AutoModelForSequenceClassification, num_labels=1)
    env = {"HF_ASSETS_CACHE": str(tmp_path / "cache")}

    def vector(server):
        reply = HTTP.post(
            f"{server.gateway_url}/v1/embeddings", json={"model": NAME, "input": "a cat"}
        ).json()
        assert reply["model"] == NAME
        return reply["data"][0]["embedding"]

    with serve(tiny_llama, f"{NAME}={embedder}", reranker, gateway=True, env=env) as server:
        assert listed(server.gateway_url) == [tiny_llama, str(reranker), NAME]
        assert answer(server.gateway_url, tiny_llama) == expected(tiny_llama)
        first = vector(server)
        body = {"model": str(reranker), "query": "a", "documents": ["b"]}
        (result,) = HTTP.post(f"{server.gateway_url}/v1/rerank", json=body).json()["results"]
        (score,) = CrossEncoder(str(reranker)).predict([("a", "b")])
        assert result["relevance_score"] == pytest.approx(score, abs=1e-4)
        assert server.log.count("upwell: exporting") == 2 and "(reranker-v1.5_pair)" in server.log
    with serve(f"{NAME}={embedder}", gateway=True, env=env) as server:
        assert listed(server.gateway_url) == [NAME] and not server.engines()
        assert HTTP.get(f"{server.gateway_url}/health/ready").status_code == 200
        assert np.array_equal(vector(server), first) and "exporting" not in server.log


def test_the_missing_extra_is_named(upwell_here, tmp_path, monkeypatch):
    write_encoder(tmp_path)
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name != "onnx" and find(name, *more))
    done = upwell_here("serve", tmp_path)
    assert done.returncode and "is not an LLM" in done.stderr and "upwell[export]" in done.stderr


# The cache's rules need no real export, which takes seconds. This one copies a file, when it is let.
EXPORTER = """
import pathlib, sys, time
repository, source = pathlib.Path(sys.argv[-3].partition("=")[2]), pathlib.Path(sys.argv[-1])
(repository / "m").mkdir(parents=True)
(repository / "m/config.pbtxt").write_text("")
while (source / ".wait").exists():
    time.sleep(0.01)
if not (weights := (source / "weights").read_text()):
    sys.exit("upwell export: It has no weights.\\nThe repository is unchanged.")
(repository / "m/weights").write_text(weights)
"""


class Runs:
    """Stands in for the supervisor."""

    wait_until = staticmethod(wait_for)

    def __init__(self):
        self.started = []

    def start(self, name, command, environment, on_line):
        process = subprocess.Popen(
            [sys.executable, "-c", EXPORTER, *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

        def read():
            with process:
                for line in process.stdout:
                    on_line(line.rstrip("\n"))

        self.started.append(process)
        (reader := threading.Thread(target=read)).start()
        return Child(name, process, reader)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    (source := tmp_path / "source").mkdir()
    (source / "weights").write_text("old")
    runs = Runs()

    def install():
        repository = Path(tempfile.mkdtemp(dir=tmp_path))
        Export("m", str(source), "m").install(runs, repository)
        return repository / "m/weights"

    def kept():
        return list((tmp_path / "cache").glob("upwell/exports/*/*"))

    return SimpleNamespace(source=source, started=runs.started, install=install, kept=kept)


def test_a_changed_source_is_exported_again_and_an_export_in_use_stays(cache):
    old = cache.install()
    assert cache.install().read_text() == "old" and len(cache.started) == 1
    (cache.source / "weights").write_text("newer")
    assert (cache.install().read_text(), old.read_text()) == ("newer", "old")
    # As if its server had ended.
    for file in Path("/proc/self/fd").iterdir():
        if file.resolve() == old.resolve().parents[1]:
            os.close(int(file.name))
    assert cache.install().read_text() == "newer" and len(cache.started) == 2
    assert len(cache.kept()) == 1 and not old.exists()


def test_runs_that_start_together_export_once(cache, capfd):
    (cache.source / ".wait").touch()
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(cache.install) for _ in range(2)]
        wait_for(lambda: "waiting for another run" in capfd.readouterr().err)
        (cache.source / ".wait").unlink()
        assert [run.result().read_text() for run in runs] == ["old", "old"]
    assert len(cache.started) == 1


def test_an_export_that_is_killed_or_fails_is_never_served(cache):
    (cache.source / ".wait").touch()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(cache.install)
        (partial,) = wait_for(lambda: [each for each in cache.kept() if (each / "repository/m").exists()])
        # What a run leaves if it is killed with its exporter.
        shutil.copytree(partial, partial.with_name("partial-left"))
        wait_for(lambda: cache.started)[0].kill()
        with pytest.raises(LaunchError, match=r"cannot export .*signal 9"):
            run.result()
    (cache.source / ".wait").unlink()
    assert cache.install().read_text() == "old" and len(cache.kept()) == 1
    (cache.source / "weights").write_text("")
    with pytest.raises(LaunchError, match=r"source: It has no weights\.$"):
        cache.install()
