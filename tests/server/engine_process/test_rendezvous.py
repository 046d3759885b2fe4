"""Starting the engine process, and failing to. tests/model_repository covers it inside Triton."""

import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.support.serving import wait_for
from upwell_engine.errors import LoadError
from upwell_engine.settings import EngineSettings
from upwell_server.engine_process.rendezvous import attach, server_folder


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    # Longer than a socket's path may be.
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.delenv("UPWELL_PYTHON", raising=False)
    return folder


def test_a_failed_start_is_repeated_to_other_models_without_a_new_attempt(tmp_path, monkeypatch):
    settings = EngineSettings(model=str(tmp_path))
    with pytest.raises(LoadError, match=r"config\.json") as first:
        attach(settings)
    monkeypatch.setenv("UPWELL_PYTHON", str(tmp_path / "would-fail-differently"))
    with pytest.raises(LoadError) as second:
        attach(settings)
    assert str(second.value) == str(first.value)


@pytest.mark.parametrize(
    ("script", "message"),
    [(None, "No such file"), ("exit 3", "exited with status 3"), ("kill -9 $$", "out of memory")],
)
def test_an_interpreter_that_cannot_run_the_engine(tmp_path, monkeypatch, script, message):
    interpreter = tmp_path / "python"
    if script:
        interpreter.write_text(f"#!/bin/sh\n{script}\n")
        interpreter.chmod(0o700)
    monkeypatch.setenv("UPWELL_PYTHON", str(interpreter))
    with pytest.raises(LoadError, match=message):
        attach(EngineSettings())


def test_the_engine_stops_loading_when_its_starter_is_killed(tiny_llama, temporary_folder):
    code = (
        "from upwell_server.engine_process.rendezvous import *; import sys\n"
        "attach(EngineSettings(model=sys.argv[1])); sys.stdin.read()"
    )
    environment = os.environ | {"TMPDIR": str(temporary_folder)}
    with subprocess.Popen(
        [sys.executable, "-c", code, tiny_llama], env=environment, stdin=subprocess.PIPE
    ) as starter:
        (engine,) = wait_for(psutil.Process(starter.pid).children)
        starter.kill()
    wait_for(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)


def test_the_folder_is_private_and_a_shared_one_is_refused():
    root = server_folder().parent
    assert root.stat().st_mode & 0o777 == 0o700
    root.chmod(0o755)
    with pytest.raises(LoadError, match="only this user"):
        attach(EngineSettings())


def test_folders_of_dead_servers_are_swept():
    with subprocess.Popen(["true"]) as dead:
        pass
    stale = server_folder().parent / str(dead.pid)
    stale.mkdir()
    assert server_folder().exists()
    assert not stale.exists()
