import pytest

from tests.model_repository.wire import wait_until_idle
from tests.server.gateway.support import ENDLESS, SMALL, events
from tests.support.serving import wait_for


@pytest.mark.slow
def test_a_dead_engine_ends_streams_with_an_error_and_fails_readiness_until_it_is_back(small_server, http):
    url = small_server.gateway_url
    wait_until_idle(small_server)
    assert (
        http.get(f"{url}/health/ready").json() == http.get(f"{url}/health/live").json() == {"status": "ready"}
    )
    (engine,) = (
        each for each in small_server.processes() if "upwell_server.engine_process" in each.cmdline()
    )
    with http.stream("POST", f"{url}/v1/completions", json=ENDLESS | {"stream": True}) as response:
        engine.kill()
        first, *_, last = events(response.read().decode())
    assert response.status_code == 200 and first["model"] == SMALL
    assert last["error"]["type"] == "server_error"
    assert http.get(f"{url}/health/ready").status_code == 503
    assert http.get(f"{url}/health/live").json() == {"status": "restarting"}
    wait_for(lambda: http.get(f"{url}/health/ready").status_code == 200, 120)
    assert http.post(f"{url}/v1/completions", json={"prompt": "a"}).status_code == 200
