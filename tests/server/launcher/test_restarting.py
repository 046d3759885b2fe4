"""Triton and the gateway come back by themselves, and leave nothing of the old processes."""

import contextlib
import json
import re
import sys
import time
from http.client import HTTPConnection

import psutil
import pytest

from tests.model_repository.wire import HTTP, post
from tests.server.faults.support import health
from tests.server.launcher.support import START_A_HELPER, Footprint, triton_of
from tests.support.serving import is_alive, serve, wait_for
from upwell_server.launcher.installation import find_installation
from upwell_server.launcher.stubs import SEARCH_SECONDS, SECONDS_UNTIL_DEAD

pytestmark = pytest.mark.slow

TEXT = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]}


def works(server):
    return post(server, "prefix", text_input="").json()["text_output"] == sys.prefix


def infer(server, **body):
    with contextlib.closing(HTTPConnection(server.http_address, timeout=60)) as caller:
        caller.request("POST", "/v2/models/prefix/infer", json.dumps({"inputs": [TEXT]} | body))
        with contextlib.suppress(ConnectionError):
            caller.getresponse()


def kill_it(server):
    triton_of(server).kill()


def ask_for_the_classification_of_text(server):
    infer(server, outputs=[{"name": "text_output", "parameters": {"classification": 1}}])


def send_a_huge_shape(server):
    infer(server, inputs=[TEXT | {"datatype": "INT32", "shape": [2**62], "data": [1]}])


def pause_a_model_while_it_takes_a_request(server):
    (stub,) = triton_of(server).children()
    stub.suspend()
    infer(server)
    stub.resume()
    with contextlib.suppress(ConnectionError):
        infer(server)


@pytest.mark.parametrize(
    "crash",
    [kill_it, ask_for_the_classification_of_text, send_a_huge_shape, pause_a_model_while_it_takes_a_request],
)
def test_triton_comes_back_from_a_crash(write_model, crash):
    with serve("--no-llm", "--model-repository", write_model(initialize=START_A_HELPER)) as server:
        old = Footprint(server, of_triton=True)
        assert any(process.name() == "sleep" for process in old.processes)
        with server.restarting() as causes:
            crash(server)
        assert len(causes) == 1
        assert old.left() == [] and works(server)
        new = Footprint(server)
        assert server.stop() == 0 and new.left() == []


def test_the_gateway_stays_and_tells_the_truth_and_a_signal_ends_a_restart(write_model, tmp_path):
    gate = tmp_path / "closed"
    hold = "print('upwell: held', file=sys.stderr); time.sleep(0.2)"
    wait = f"while __import__('os').path.exists('{gate}'): {hold}"
    with serve("--no-llm", "--model-repository", write_model(initialize=wait), gateway=True) as server:
        gateway, url = server.process_with("--url="), server.gateway_url
        gate.touch()
        with server.restarting():
            kill_it(server)
            wait_for(lambda: "upwell: held" in server.log)
            assert health(url) == (503, 200)
            refused = HTTP.post(f"{url}/v1/completions", json={"prompt": "a"})
            assert refused.status_code == 503 and refused.json()["error"]["message"]
            gate.unlink()
        wait_for(lambda: health(url) == (200, 200))
        assert server.process_with("--url=") == gateway

        triton = triton_of(server)
        with server.restarting("the gateway") as causes:
            gateway.kill()
        assert causes == ["the gateway stopped (signal 9, Killed)"]
        assert health(url) == (200, 200) and triton_of(server) == triton

        gate.touch()
        held = server.log.count("upwell: held")
        kill_it(server)
        wait_for(lambda: server.log.count("upwell: held") > held)
        footprint = Footprint(server)
        assert server.stop() == 0 and footprint.left() == []


def test_a_triton_that_cannot_come_back_is_tried_with_a_back_off_and_is_then_a_failure(write_model):
    repository = write_model()
    with serve("--no-llm", "--model-repository", repository) as server:
        footprint = Footprint(server)
        (repository / "prefix/1/model.py").write_text("raise ValueError('no weights')")
        kill_it(server)
        assert server.process.wait(180) == 1
        assert re.findall(r"restarting Triton in (\S+) s", server.log) == ["0.5", "1", "2", "4", "8"]
        last = "upwell: Triton failed to restart 5 times: cannot load prefix: ValueError: no weights"
        assert server.log.splitlines()[-1] == last
        assert footprint.left() == []


def test_the_death_of_a_models_process_ends_its_open_requests(write_model):
    stuck = "self.execute = lambda _: (print('upwell: stuck', file=sys.stderr), time.sleep(600))"
    with (
        serve("--no-llm", "--model-repository", write_model(initialize=stuck)) as server,
        contextlib.closing(HTTPConnection(server.http_address, timeout=60)) as caller,
    ):
        footprint = Footprint(server, of_triton=True)
        caller.request("POST", "/v2/models/prefix/generate_stream", '{"text_input": "a"}')
        wait_for(lambda: "upwell: stuck" in server.log)
        with server.restarting() as causes:
            triton_of(server).children()[0].kill()
            with contextlib.suppress(ConnectionError):
                assert b"error" in caller.getresponse().read()
        assert causes == ["the process of the model prefix died"]
        assert footprint.left() == []


def test_a_models_process_that_dies_before_it_is_seen_is_noticed_too(write_model):
    with serve("--no-llm", "--model-repository", write_model(), models=[]) as server:
        launcher, triton = psutil.Process(server.pid), triton_of(server)
        with server.restarting() as causes:
            launcher.suspend()
            try:
                server.load("prefix")
                (stub,) = triton.children()
                stub.kill()
                wait_for(lambda: not is_alive(stub))
            finally:
                launcher.resume()
        assert causes == ["the process of a Python model died"]


def test_where_triton_reaps_a_vanished_model_is_dead_but_an_unloaded_or_failed_one_is_not(
    write_model, tmp_path
):
    """With SIGCHLD ignored, the bundled Triton leaves no zombies, like current ones."""
    root = tmp_path / "triton"
    bundled = find_installation(None, root).command[0]
    executable = root / "bin/reaping"
    executable.parent.mkdir(exist_ok=True)
    executable.write_text(
        f'#!/bin/sh\nexec env --ignore-signal=CHLD LD_LIBRARY_PATH={root}/lib {bundled} "$@"\n'
    )
    executable.chmod(0o755)
    # Slow enough for the launcher to see their processes.
    failure = f"__import__('time').sleep({SEARCH_SECONDS + 1}); raise ValueError"
    write_model("fails", initialize=failure)
    (write_model("unreadable") / "unreadable/1/model.py").write_text(failure)
    flags = ["--no-llm", "--model-repository", write_model(), "--tritonserver", executable]
    with serve(*flags, models=["prefix"]) as server:
        triton = triton_of(server)
        server.unload("prefix")
        server.load("prefix")
        for model in ("fails", "unreadable"):
            assert "ValueError" in HTTP.post(f"{server.http_url}/v2/repository/models/{model}/load").text
        time.sleep(2 * SECONDS_UNTIL_DEAD)
        assert triton_of(server) == triton and "restarting" not in server.log

        (stub,) = triton.children()
        with server.restarting() as causes:
            stub.kill()
            wait_for(lambda: not psutil.pid_exists(stub.pid))
            assert is_alive(triton)
        assert causes == ["the process of the model prefix died"] and works(server)
