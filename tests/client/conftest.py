"""Each test that takes `client` runs four times: blocking and asyncio, over HTTP and gRPC."""

import asyncio
import inspect
from pathlib import Path

import pytest

from tests.support.serving import serve
from upwell_client import AsyncClient, Client


class Awaited:
    """Lets a blocking test drive an AsyncClient, or one of its streams."""

    def __init__(self, wrapped, runner):
        self._wrapped, self._runner = wrapped, runner

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            result = getattr(self._wrapped, name)(*arguments, **keywords)
            return self._generator(result) if inspect.isasyncgen(result) else self._runner.run(result)

        return call

    def _generator(self, stream):
        async def wait(awaitable):
            return await awaitable

        try:
            while (chunk := self._runner.run(wait(anext(stream, None)))) is not None:
                yield chunk
        finally:
            self._runner.run(wait(stream.aclose()))
            # The loop closes a dropped connection on its next turn.
            self._runner.run(asyncio.sleep(0))


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, protocol):
    """Makes a client of a server or of an address, and closes it after the test."""
    clients = []

    def connect(target, **options):
        address = target if isinstance(target, str) else getattr(target, f"{protocol}_address")
        url = f"{protocol}://{address}"
        blocking = request.param == "blocking"
        clients.append(Client(url, **options) if blocking else Awaited(AsyncClient(url, **options), runner))
        return clients[-1]

    with asyncio.Runner() as runner:
        yield connect
        for client in clients:
            client.close()


@pytest.fixture
def client(connect, tiny_server):
    return connect(tiny_server)


@pytest.fixture(scope="session")
def plain_server():
    """Serves the small models in repository/, and no LLM."""
    with serve("--no-llm", "--model-repository", Path(__file__).with_name("repository")) as server:
        yield server
