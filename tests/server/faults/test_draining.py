"""SIGTERM, to `upwell serve` and to `upwell gateway`."""

import signal

import httpx
import pytest

from tests.model_repository.wire import post, start
from tests.server.faults.support import DOORS, ENDLESS, begun, error_of, gateway_stream, health, stream
from tests.server.gateway.support import gateway
from tests.support.serving import is_alive, serve, wait_for

pytestmark = pytest.mark.slow

LONG = 6000
"""Tokens that take seconds, so that a stream is still running when the test has opened the others."""
REFUSED = "the server is shutting down"
CUT_SHORT = "the server shut down before the answer was complete"


def test_a_drain_refuses_new_work_and_lets_running_streams_finish(endless_llama):
    with serve(endless_llama, "--drain-timeout=600", gateway=True) as server:
        engine, processes, url = server.engine(), server.processes(), server.gateway_url
        last = begun(stream(server, "grpc", ENDLESS))
        ensemble = start(server, "ensemble", text_input="a", max_tokens=LONG, end_id=-1, stream=True)
        opening = ensemble.next()["text_output"][0]
        streams = [begun(stream(server, door, LONG)) for door in DOORS]
        # Held still, so that none can finish during the checks.
        engine.suspend()
        assert server.metric("llm_requests_total", outcome="success") == 0
        server.process.terminate()
        wait_for(lambda: "upwell: open requests have 600 s to finish" in server.log)

        assert health(url) == (503, 200)
        assert post(server, "llm_info", "infer", inputs=[]).status_code == 503
        assert all(REFUSED in error_of(stream(server, door, 1)) for door in DOORS)
        assert REFUSED in post(server, "llm_unary", text_input="a").text
        assert REFUSED in post(server, "ensemble", text_input="a", max_tokens=1).text
        server.process.terminate()
        engine.resume()
        assert REFUSED in post(server, "chat", messages='[{"role": "user", "content": "a"}]').text

        (text,) = {"".join(each) for each in streams}
        assert opening + ensemble.text() == text and len(text) > LONG / 4
        assert health(url) == (503, 200)
        last.close()
        assert server.process.wait(60) == 0
        assert not any(map(is_alive, processes))
        assert "Traceback" not in server.log


def test_streams_that_outlast_the_drain_get_an_error(endless_llama):
    with serve(endless_llama, "--drain-timeout=1", models=["llm", "llm_info"], gateway=True) as server:
        streams = [begun(stream(server, door, ENDLESS)) for door in DOORS]
        server.process.terminate()
        assert all(CUT_SHORT in error_of(each) for each in streams)
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log


def test_a_gateway_alone_drains(server):
    with (
        gateway("--url", server.grpc_url, "--drain-timeout=600") as alone,
        httpx.Client(trust_env=False) as pooled,
    ):
        last = begun(gateway_stream(alone.url, max_tokens=ENDLESS))
        running = begun(gateway_stream(alone.url, max_tokens=LONG))
        alone.process.terminate()
        wait_for(lambda: health(alone.url) == (503, 200))
        refused = pooled.post(f"{alone.url}/api/generate", json={"prompt": "a"}, timeout=60)
        assert (refused.status_code, refused.json()) == (503, {"error": f"{REFUSED}; try again"})
        assert (refused.headers["Retry-After"], refused.headers["Connection"]) == ("1", "close")
        assert len("".join(running)) > LONG / 4
        assert alone.process.poll() is None
        last.close()
        assert alone.process.wait(60) == 0


@pytest.mark.parametrize(("number", "timeout"), [(signal.SIGTERM, 1), (signal.SIGINT, 600)])
def test_a_gateway_ends_streams_with_an_error_at_its_deadline_or_on_ctrl_c(server, number, timeout):
    with gateway("--url", server.grpc_url, "--drain-timeout", timeout) as alone:
        running = begun(gateway_stream(alone.url, max_tokens=ENDLESS))
        alone.process.send_signal(number)
        assert CUT_SHORT in error_of(running)
        assert alone.process.wait(20) == 0
        assert "Traceback" not in alone.log()
