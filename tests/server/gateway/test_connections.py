"""More connections than the usual limit on open files, and connections that bring no request."""

import asyncio
import contextlib
import resource
import select
import socket
from collections import Counter
from http.client import HTTPResponse

import aiohttp
import pytest

from tests.model_repository.wire import wait_until_idle
from tests.server.gateway.support import (
    ALICE,
    BOB,
    ENDLESS,
    ENDLESS_CONTEXT,
    bearer,
    gateway,
    gateway_metric,
    unread_request,
)
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.serving import UPWELL, serve, wait_for
from upwell_server.gateway.http.connections import raise_file_limit
from upwell_server.gateway.quota import OutOfSockets, Quota

SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
PROBE = b"GET /health/live HTTP/1.1\r\nHost: test\r\n\r\n"


@pytest.fixture(autouse=True)
def room_for_clients():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    raise_file_limit()
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def under(ulimit):
    return ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh", *UPWELL]


def connect(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60)


def status(connection):
    response = HTTPResponse(connection)
    response.begin()
    response.read()
    return response.status


def burst(url, count):
    """The statuses. Every stream that begins must end well, and health must answer beside them."""

    async def ask(session):
        async with session.post("/v1/completions", json=SHORT | {"stream": True}) as response:
            text = await response.text()
        assert response.status != 200 or text.endswith("data: [DONE]\n\n"), text
        return response.status

    async def run():
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            asked = [asyncio.create_task(ask(session)) for _ in range(count)]
            await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
            assert (await session.get("/health/live")).status == 200
            return Counter(await asyncio.gather(*asked))

    return asyncio.run(run())


@pytest.mark.slow
def test_a_fresh_server_serves_a_burst_up_to_its_capacity_and_refuses_any_more(tmp_path, http):
    model = write_tiny_checkpoint(tmp_path, max_position_embeddings=ENDLESS_CONTEXT)
    with (
        serve(model, models=["llm", "llm_info"], gateway=True, command=under("-Sn 1024")) as server,
        contextlib.ExitStack() as streams,
    ):
        url = server.gateway_url
        assert burst(url, 1080) == {200: 1080}
        for _ in range(1100):
            streams.enter_context(unread_request(url, "/v1/completions", ENDLESS | {"stream": True}))
        wait_for(lambda: gateway_metric(http, url, "gateway_requests", status="429") == 1100 - 1088)
        assert gateway_metric(http, url, "gateway_open_requests") == 1088 + 1
        assert http.get(f"{url}/health/ready").status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ulimit", "protocol"), [("-Sn 1024", "grpc_url"), ("-n 1024", "grpc_url"), ("-n 1024", "http_url")]
)
def test_a_gateway_alone_serves_a_burst_or_refuses_what_it_cannot_hold(tiny_server, ulimit, protocol):
    with gateway("--url", getattr(tiny_server, protocol), command=under(ulimit)) as running:
        statuses = burst(running.url, 1080)
        assert statuses[200] + statuses[429] == 1080
        assert statuses[200] >= {"-Sn 1024": 1080, "-n 1024": 390}[ulimit]
        assert ("ulimit -Hn" in running.log()) == bool(statuses[429])
    wait_until_idle(tiny_server)


@pytest.fixture(scope="module")
def cramped(tiny_server):
    """It has room for 64 connections."""
    keys = {"UPWELL_API_KEY": f"{ALICE},{BOB}"}
    with gateway("--url", tiny_server.grpc_url, env=keys, command=under("-n 192")) as running:
        yield running.url


def test_one_keys_open_requests_leave_room_for_another_key_and_for_probes(cramped, http):
    head = (
        f"POST /generate HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {ALICE}\r\nContent-Length: 9\r\n\r\n"
    )
    with contextlib.ExitStack() as stack:
        backlog = [stack.enter_context(connect(cramped)) for _ in range(64)]
        for connection in backlog:
            connection.sendall(head.encode())
        assert status(backlog[-1]) == 429
        mine, other = (
            http.post(f"{cramped}/v1/completions", json=SHORT, headers=bearer(key)) for key in (ALICE, BOB)
        )
        assert (mine.status_code, mine.headers["Retry-After"], other.status_code) == (429, "1", 200)
        assert http.get(f"{cramped}/health/live").status_code == 200


def test_silent_sockets_cannot_use_up_the_room(cramped):
    with contextlib.ExitStack() as stack:
        *_, last = (stack.enter_context(connect(cramped)) for _ in range(100))
        last.settimeout(30)  # They would time out after 60 s.
        last.sendall(PROBE)
        assert status(last) == 200


def test_every_keys_first_request_fits():
    quota, held = Quota(100), Counter()
    with contextlib.ExitStack() as stack:
        for key in "abcdefgh":
            with pytest.raises(OutOfSockets):
                while True:
                    stack.enter_context(quota.hold(key))
                    held[key] += 1
    assert len(held) == 8 and 90 < held["a"] < 100 and held.total() < 100 + 8
    with quota.hold("h"), quota.hold("h"):
        pass


def test_sockets_that_never_finish_a_header_are_closed_but_not_a_long_answer_or_a_pause(small_server):
    with (
        gateway("--url", small_server.grpc_url, "--client-timeout", 1) as running,
        contextlib.ExitStack() as stack,
    ):
        waiting = stack.enter_context(unread_request(running.url, "/v1/completions", ENDLESS))
        resting, second, pipelined, dripping, *fresh = (
            stack.enter_context(connect(running.url)) for _ in range(24)
        )
        for connection in (resting, second):
            connection.sendall(PROBE)
        pipelined.sendall(PROBE + PROBE[:20])
        for connection in fresh[:10]:
            connection.sendall(PROBE[:20])
        assert status(resting) == status(second) == status(pipelined) == 200
        second.sendall(PROBE[:20])
        with pytest.raises(ConnectionError):
            wait_for(lambda: dripping.sendall(b"G"), 30)
        assert [connection.recv(1) for connection in (second, pipelined, *fresh)] == [b""] * 22
        assert select.select([waiting, resting], [], [], 0)[0] == []
    wait_until_idle(small_server)
