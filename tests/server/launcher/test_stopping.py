import contextlib
import os
import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import httpx
import psutil
import pytest

from tests.server.launcher.support import START_A_HELPER, Footprint
from tests.support.serving import READY_LINE, is_alive, serve, wait_for
from upwell_server.launcher.supervisor import GRACE_SECONDS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


@pytest.fixture
def server(write_model):
    with serve("--no-llm", "--model-repository", write_model(initialize=START_A_HELPER)) as server:
        yield server


def test_ctrl_c_with_an_open_stream_and_an_idle_connection_leaves_nothing(tiny_llama):
    request = {"text_input": "a", "stream": True, "max_tokens": 2000, "ignore_eos": True}
    with serve(tiny_llama) as server, httpx.Client(base_url=server.http_url, timeout=60) as idle:
        idle.get("/v2/health/live")
        footprint = Footprint(server)
        url = f"{server.http_url}/v2/models/llm/generate_stream"
        with httpx.stream("POST", url, json=request, timeout=60) as response:
            lines = response.iter_lines()
            assert "text_output" in next(lines)
            os.killpg(server.pid, signal.SIGINT)
            # Triton alone would wait 30 s for these connections, then fail.
            assert server.process.wait(25) == 0
        assert footprint.left() == []
        assert "upwell: stopping" in server.log and "Traceback" not in server.log


def test_sigterm_leaves_nothing(server):
    footprint = Footprint(server)
    assert any(process.name() == "sleep" for process in footprint.processes)
    assert server.stop(signal.SIGTERM) == 0
    assert footprint.left() == []
    assert server.log.splitlines()[-1].startswith("  Metrics")


def test_sigterm_waits_for_a_request_to_the_users_own_model(write_model):
    wait = f"print('upwell: busy', file=sys.stderr), time.sleep({GRACE_SECONDS + 1})"
    slow = f"answer = self.execute; self.execute = lambda requests: ({wait}) and answer(requests)"
    with (
        serve("--no-llm", "--model-repository", write_model(initialize=slow)) as server,
        contextlib.closing(HTTPConnection(server.http_address, timeout=60)) as caller,
    ):
        caller.request("POST", "/v2/models/prefix/generate", '{"text_input": "a"}', {"Connection": "close"})
        wait_for(lambda: "upwell: busy" in server.log)
        server.process.terminate()
        assert b"text_output" in caller.getresponse().read()
        assert server.process.wait(60) == 0


def test_a_killed_launcher_leaves_nothing(server):
    footprint = Footprint(server)
    os.killpg(server.pid, signal.SIGKILL)
    wait_for(lambda: not footprint.left())


def test_the_server_of_a_killed_test_run_stops(write_model):
    code = (
        "import sys; from tests.support.serving import serve\n"
        "with serve('--no-llm', '--model-repository', sys.argv[1]): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, write_model()], cwd=ROOT, **pipes) as run:
        assert run.stdout.readline()
        processes = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    wait_for(lambda: not any(map(is_alive, processes)))


@pytest.fixture(autouse=True)
def hangups_are_heard():
    """Under nohup, the servers would inherit an ignored SIGHUP, and rightly keep to it."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_a_model_loads_leaves_nothing(write_model, number):
    repository = write_model(initialize="print('upwell: stuck', file=sys.stderr); time.sleep(600)")
    with serve("--no-llm", "--model-repository", repository, wait=False) as server:
        wait_for(lambda: "upwell: stuck" in server.log)
        footprint = Footprint(server)
        assert server.stop(number) == 0
        assert footprint.left() == []
        assert server.log == "upwell: stuck\n"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_does_not_wait_for_a_download(tmp_path, stop):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(60)
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        with serve("some/model", env=hub, wait=False) as server, silent_hub.accept()[0]:
            processes = server.processes()
            os.killpg(server.pid, stop)
            assert server.process.wait(60) == 0
            assert not any(map(is_alive, processes))
            assert READY_LINE not in server.log and "Traceback" not in server.log
