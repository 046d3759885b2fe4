"""A server that falls silent ends the calls that wait for it. One that is only busy does not."""

import asyncio
import socket
from contextlib import asynccontextmanager

import httpx
import psutil
import pytest

from tests.client.cable import cable_to
from tests.model_repository.wire import wait_until_idle
from tests.server.gateway.support import ENDLESS, ENDLESS_CONTEXT, events
from tests.support.serving import serve, wait_for
from upwell_client import Client, Unreachable
from upwell_client.watched import SILENCE_SECONDS, WatchedClient, WatchedTransport
from upwell_server.gateway.config import FleetConfig
from upwell_server.gateway.http.app import create_app
from upwell_server.gateway.keys import Keys
from upwell_server.gateway.settings import GatewaySettings


@pytest.fixture(params=["grpc_url", "http_url"])
def url(request, small_server):
    wait_until_idle(small_server)
    yield getattr(small_server, request.param)
    wait_until_idle(small_server)


@asynccontextmanager
async def gateway_here(url):
    """In this process, where its seconds can be hurried."""
    app = create_app(FleetConfig.of_urls([url]), GatewaySettings(), Keys(None))
    has_begun = asyncio.Event()

    async def observed(scope, receive, send):
        """httpx hands over a response from an app only once it is whole."""

        async def note(message):
            has_begun.set()
            await send(message)

        await app(scope, receive, note)

    async with (
        asyncio.timeout(120),
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(observed), base_url="http://gateway") as http,
    ):
        yield http, has_begun


def test_every_kind_of_request_ends_when_the_only_server_vanishes(url, small_server, monkeypatch):
    async def run(cable):
        async with gateway_here(cable.url) as (http, has_begun):
            begun = asyncio.create_task(http.post("/v1/completions", json=ENDLESS | {"stream": True}))
            await has_begun.wait()
            queued = asyncio.create_task(http.post("/v1/completions", json=ENDLESS))
            await asyncio.to_thread(wait_for, lambda: small_server.metric("llm_waiting_requests"))
            cable.cut()
            others = await asyncio.gather(
                queued,
                http.post("/generate", json={"inputs": "a", "parameters": {"truncate": 1}}),
                http.get("/conversation/a"),
                http.delete("/conversation/a"),
            )
            assert [response.status_code for response in others] == [503] * 4
            first, *_, last = events((await begun).text)
            assert first["choices"] and "does not answer" in last["error"]["message"]
            cable.mend()
            while (await http.get("/health/ready")).status_code != 200:
                await asyncio.sleep(0.05)

    with cable_to(url, monkeypatch) as cable:
        asyncio.run(run(cable))


def test_a_reader_that_was_away_meanwhile_gets_the_error_too(url, monkeypatch):
    async def run(cable):
        async with WatchedClient(cable.url) as client, asyncio.timeout(120):
            stream = client.stream("a", max_tokens=ENDLESS_CONTEXT, ignore_eos=True)
            await anext(stream)
            cable.cut()
            for call in (client.info(), anext(stream)):
                with pytest.raises(Unreachable, match="silent for 30 s"):
                    await call

    with cable_to(url, monkeypatch) as cable:
        asyncio.run(run(cable))


def test_a_request_may_wait_in_the_queue_for_many_times_the_limit(url, small_server, monkeypatch):
    seconds = 0

    async def tick(transport):
        """A second passes as soon as the server has answered what it was asked."""
        nonlocal seconds
        await asyncio.sleep(0.002)
        await asyncio.gather(*transport._probes)
        seconds += 1

    async def run(ahead):
        async with WatchedClient(url) as client, asyncio.timeout(120):
            queued = asyncio.create_task(client.generate("a", max_tokens=1))
            while seconds < 4 * SILENCE_SECONDS and not queued.done():
                await asyncio.sleep(0.01)
            assert not queued.done()
            monkeypatch.setattr(WatchedTransport, "_tick", lambda transport: asyncio.sleep(3600))
            ahead.close()
            assert (await queued).num_output_tokens == 1

    monkeypatch.setattr(WatchedTransport, "_tick", tick)
    with Client(small_server.grpc_url) as other:
        ahead = other.stream("a", max_tokens=ENDLESS_CONTEXT, ignore_eos=True)
        next(ahead)
        asyncio.run(run(ahead))


def test_a_server_that_restricts_metadata_has_still_answered(tiny_llama):
    async def probe(url):
        async with WatchedClient(url) as client:
            transport = client._transport
            await client.is_ready()
            transport._quiet_seconds = SILENCE_SECONDS // 2
            await transport._probe()
            return transport._quiet_seconds

    restrictions = ["--grpc-restricted-protocol", "--http-restricted-api"]
    flags = [f"--triton-arg={flag}=metadata:key=value" for flag in restrictions]
    with serve(tiny_llama, *flags, models=["llm", "llm_info"]) as server:
        assert [asyncio.run(probe(url)) for url in (server.grpc_url, server.http_url)] == [0, 0]


def test_the_kernel_checks_an_http_connection_that_is_quiet(small_server):
    def connections():
        found = psutil.Process().net_connections()
        return {each for each in found if each.raddr and each.raddr.port == small_server.http_port}

    async def run(before):
        async with WatchedClient(small_server.http_url) as client:
            await client.is_ready()
            opened = (connections() - before).pop()
            with socket.fromfd(opened.fd, opened.family, opened.type) as connection:
                assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 10

    asyncio.run(run(connections()))
