"""A model whose process is alive, but can answer nothing."""

import time
from pathlib import Path

import psutil
import pytest

from tests.model_repository.wire import HTTP, post
from tests.server.faults.support import ENDLESS, WATCHDOG_SECONDS, answer, begun, error_of, health, stream
from tests.support.serving import is_alive, serve, wait_for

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
    source.write_text(POISONED.format(events=events))
    HTTP.post(f"{server.http_url}/v2/repository/models/llm_unary/load").raise_for_status()


@pytest.mark.parametrize("fault", [stop_its_process, end_its_responder, block_its_responder])
def test_a_stuck_model_fails_readiness_and_then_stops_the_server(endless_llama, fault):
    models, flag = ["llm", "llm_info", "llm_unary"], f"--watchdog-timeout={WATCHDOG_SECONDS}"
    with serve(endless_llama, flag, models=models) as server:
        other_models_stream = begun(stream(server, "grpc", ENDLESS))
        processes = server.processes()
        fault(server)
        unready = wait_for(lambda: post(server, "llm_info", "infer", inputs=[]).json().get("error"))
        assert "the process of the model llm_unary is stuck" in unready
        assert "the server shut down" in error_of(other_models_stream)
        assert server.process.wait(60) == 1
        last = server.log.splitlines()[-1]
        assert last.startswith(
            f"upwell: the process of the model llm_unary has been stuck for {WATCHDOG_SECONDS} s"
        )
        assert not any(map(is_alive, processes))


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
