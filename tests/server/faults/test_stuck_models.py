"""A model whose process is alive, but can answer nothing."""

import contextlib
import time
from pathlib import Path

import httpx
import psutil
import pytest

from tests.model_repository.wire import HTTP, post
from tests.server.faults.support import ENDLESS, WATCHDOG_SECONDS, answer, begun, error_of, health, stream
from tests.server.launcher.support import Footprint
from tests.support.serving import serve, wait_for

pytestmark = pytest.mark.slow

POISONED = """
import threading
from upwell_server.triton.vllm_contract import VllmModel

class TritonPythonModel(VllmModel):
    def start(self):
        super().start()
        self.on_events({events})
"""


def stop_its_process(server):
    server.process_with("/llm_unary/1/model.py").suspend()


def end_its_responder(server):
    hand_its_responder(server, "0")


def block_its_responder(server):
    hand_its_responder(server, "iter(threading.Event().wait, None)")


def hand_its_responder(server, events):
    source = Path(server.process_with("/llm_unary/1/model.py").cmdline()[1])
    HTTP.post(f"{server.http_url}/v2/repository/models/llm_unary/unload").raise_for_status()
    sound = source.read_text()
    source.write_text(POISONED.format(events=events))
    HTTP.post(f"{server.http_url}/v2/repository/models/llm_unary/load").raise_for_status()
    source.write_text(sound)


@pytest.fixture(scope="module")
def breakable(endless_llama):
    models, flag = ["llm", "llm_info", "llm_unary"], f"--watchdog-timeout={WATCHDOG_SECONDS}"
    with serve(endless_llama, flag, models=models) as server:
        yield server


@pytest.mark.parametrize("fault", [stop_its_process, end_its_responder, block_its_responder])
def test_a_stuck_model_fails_readiness_and_then_triton_restarts(breakable, fault):
    server, expected = breakable, answer(breakable)
    other_models_stream = begun(stream(server, "grpc", ENDLESS))
    footprint = Footprint(server, of_triton=True)
    with server.restarting() as causes:
        fault(server)
        unready = wait_for(lambda: post(server, "llm_info", "infer", inputs=[]).json().get("error"))
        assert "the process of the model llm_unary is stuck" in unready
        assert "the server shut down" in error_of(other_models_stream)
    stuck = f"the process of the model llm_unary has been stuck for {WATCHDOG_SECONDS} s (--watchdog-timeout)"
    assert causes == [stuck] and footprint.left() == []
    assert answer(server) == expected
    assert post(server, "llm_unary", text_input="a").status_code == 200


@pytest.mark.parametrize("model", ["llm_unary", "llm_info"])
def test_a_model_that_is_paused_while_it_takes_a_request_answers_again(breakable, model):
    def ask(text):
        with contextlib.suppress(httpx.TransportError):
            if model == "llm_info":
                return post(breakable, model, "infer", inputs=[]).json().get("outputs")
            return post(breakable, model, text_input=text, temperature=0).json().get("text_output")

    expected = ask("second")
    stub = breakable.process_with(f"/{model}/1/model.py")
    stub.suspend()
    assert ask("first") is None
    stub.resume()
    assert wait_for(lambda: ask("second"), 180) == expected


def test_a_pause_of_every_process_is_no_fault(server):
    expected, engine = answer(server), server.engine()

    gateway = server.process_with("--url=")
    processes = {psutil.Process(server.pid), *server.processes()}
    try:
        # Triton itself crashes if it is paused while a model takes a request, even a health check.
        gateway.suspend()
        answer(server)
        post(server, "llm_info", "infer", inputs=[]).raise_for_status()
        time.sleep(0.5)
        for process in processes:
            process.suspend()
        time.sleep(1.25 * WATCHDOG_SECONDS)
    finally:
        for process in processes:
            process.resume()
    wait_for(lambda: health(server.gateway_url) == (200, 200))
    # Long enough for either watch to act, if it had counted the pause.
    time.sleep(WATCHDOG_SECONDS / 2)
    assert answer(server) == expected
    assert server.engine() == engine
