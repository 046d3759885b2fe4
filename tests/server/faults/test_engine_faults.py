"""An engine that is killed, stopped or stuck, and the death of Triton or of a model's process."""

import contextlib
import shutil
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.model_repository.wire import post
from tests.server.faults.support import (
    DOORS,
    ENDLESS,
    WATCHDOG_SECONDS,
    answer,
    begun,
    error_of,
    good_streams,
    health,
    stream,
)
from tests.server.launcher.support import Footprint
from tests.support.serving import is_alive, serve, wait_for
from upwell_engine.errors import EngineError
from upwell_engine.settings import EngineSettings
from upwell_server.engine_process import link as links
from upwell_server.engine_process.link import EngineLink
from upwell_server.engine_process.protocol import Describe
from upwell_server.engine_process.watchdog import restart_limit

pytestmark = pytest.mark.slow

KILLED = f"upwell: killed the engine, which finished no step in {WATCHDOG_SECONDS} s"
READINESS_MODEL = """
from upwell_server.triton.models import ImmediateModel
from upwell_server.triton.tensors import strings

class TritonPythonModel(ImmediateModel):
    def answer(self, inputs, request):
        return {"info": strings([repr(self.is_ready())])}
"""


def test_slow_steps_do_not_trip_the_watchdog(server):
    engine = server.engine()
    with good_streams(server):
        # Together they take longer than the timeout.
        for _ in range(2):
            began = time.monotonic()
            engine.send_signal(signal.SIGUSR1)
            time.sleep(0.2)
            answer(server)
            assert time.monotonic() - began > WATCHDOG_SECONDS / 2
    assert server.engine() == engine


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGUSR2], ids=["stopped", "stuck-in-a-step"])
def test_a_wedged_engine_fails_its_requests_and_is_replaced(server, fault):
    expected, engine, kills = answer(server), server.engine(), server.log.count(KILLED)
    streams = [begun(stream(server, door, ENDLESS)) for door in DOORS]
    began = time.monotonic()
    engine.send_signal(fault)
    if fault == signal.SIGSTOP:
        assert health(server.gateway_url) == (503, 200)
    else:
        unready = wait_for(lambda: post(server, "llm_info", "infer", inputs=[]).json().get("error"))
        assert "the engine has been in one step" in unready
    for each in streams:
        assert "the engine stopped, and is restarting" in error_of(each)
    assert WATCHDOG_SECONDS < time.monotonic() - began < 1.15 * WATCHDOG_SECONDS + 5
    assert health(server.gateway_url) == (503, 200)
    assert server.log.count(KILLED) > kills

    # This one waits out the restart.
    assert answer(server) == expected
    wait_for(lambda: health(server.gateway_url) == (200, 200))
    assert server.engine() != engine and not engine.is_running()


def test_loading_and_idling_are_no_wedge_and_a_failed_restart_is_an_error(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("UPWELL_PYTHON", raising=False)
    before = set(psutil.Process().children())
    began = time.monotonic()
    link = EngineLink(EngineSettings(model=tiny_llama, watchdog_timeout=1), lambda _: None, lambda _: None)
    try:
        assert time.monotonic() - began > 1.15
        (engine,) = set(psutil.Process().children()) - before
        time.sleep(1.5)
        assert link.ask(Describe(), timeout=60)
        assert engine.is_running()

        def failure():
            try:
                link.ask(Describe(), timeout=0)
            except EngineError as error:
                return error.code == "INTERNAL" and str(error)

        monkeypatch.setenv("UPWELL_PYTHON", "false")
        engine.kill()
        assert "could not restart" in wait_for(failure)
    finally:
        link.close()


def test_a_restart_that_hangs_is_killed_and_is_an_error(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("UPWELL_PYTHON", raising=False)
    loads = []
    monkeypatch.setattr(links, "restart_limit", lambda timeout, seconds: loads.append(seconds) or 1)
    hanging = tmp_path / "python"
    hanging.write_text(f"#!/bin/sh\necho $$ > {tmp_path}/pid\nexec sleep 600\n")
    hanging.chmod(0o700)
    before, events = set(psutil.Process().children()), []
    link = EngineLink(EngineSettings(model=tiny_llama), events.extend, lambda _: None)
    try:
        (engine,) = set(psutil.Process().children()) - before
        monkeypatch.setenv("UPWELL_PYTHON", str(hanging))
        engine.kill()
        wait_for(lambda: any("still loading after 1 s" in str(each) for each in events))
        with pytest.raises(EngineError, match="could not restart"):
            link.ask(Describe(), timeout=0)
        wait_for(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))
    finally:
        link.close()
    assert loads[0] > 0 and (restart_limit(60, 30), restart_limit(0, 30)) == (660, None)


def test_an_engine_that_cannot_restart_stops_the_server_with_no_request_or_probe(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    with serve(model, f"--watchdog-timeout={WATCHDOG_SECONDS}", models=["llm"]) as server:
        processes = server.processes()
        (model / "config.json").unlink()
        server.engine().kill()
        assert server.process.wait(120) == 1
        last = server.log.splitlines()[-1]
        assert last.startswith("upwell: the engine stopped, and could not restart") and "config.json" in last
        assert not any(map(is_alive, processes))


def test_a_dead_model_and_then_a_dead_triton_end_streams_with_an_error_and_come_back(endless_llama):
    with serve(endless_llama, models=["llm", "llm_info", "llm_unary"], gateway=True) as server:
        expected = answer(server)
        for victim, cause, error in [
            ("/llm_unary/1/model.py", "the process of the model llm_unary died", "the server shut down"),
            ("--model-repository=", "Triton stopped (signal 9, Killed)", "answer"),
        ]:
            streams = [begun(stream(server, door, ENDLESS)) for door in DOORS]
            engine, footprint = server.engine(), Footprint(server, of_triton=True)
            with server.restarting() as causes:
                server.process_with(victim).kill()
                for each in streams:
                    assert error in error_of(each)
            assert causes == [cause]
            assert engine in footprint.processes and footprint.left() == []
            wait_for(lambda: health(server.gateway_url) == (200, 200))
            assert {answer(server, door=door) for door in DOORS} == {expected}


def test_is_ready_follows_the_engine_and_a_drain(endless_llama):
    """The bundled Triton never calls it, so a model is added that answers with its value."""
    flags = [f"--watchdog-timeout={WATCHDOG_SECONDS}", "--drain-timeout=600"]
    with serve(endless_llama, *flags, models=["llm"]) as server:
        repository = Path(server.process_with("/llm/1/model.py").cmdline()[1]).parents[2]
        (repository / "llm_info/1/model.py").write_text(READINESS_MODEL)
        server.load("llm_info")

        def is_ready():
            return post(server, "llm_info", "infer", inputs=[]).json()["outputs"][0]["data"][0]

        assert is_ready() == "True"
        engine = server.engine()
        engine.suspend()
        wait_for(lambda: is_ready() == "False")
        assert is_alive(engine)
        wait_for(lambda: not is_alive(engine))
        assert is_ready() == "False"
        wait_for(lambda: is_ready() == "True", 180)
        with contextlib.closing(begun(stream(server, "grpc", ENDLESS))):
            server.process.terminate()
            wait_for(lambda: is_ready() == "False")
