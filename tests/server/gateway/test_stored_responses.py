"""Clients store responses unasked, so these must never cost a conversation."""

import asyncio

import pytest

from tests.server.gateway.support import SMALL, nowhere
from tests.support.redis_server import redis_server
from upwell_engine.errors import Unavailable
from upwell_server.chat.redis_store import RedisStore
from upwell_server.chat.store import RESPONSE_PREFIX, MemoryStore
from upwell_server.gateway.config import FleetConfig
from upwell_server.gateway.service import Gateway
from upwell_server.gateway.settings import GatewaySettings

RECORD, BOUND = b"x" * 10_000, 100_000


@pytest.fixture(params=["memory", "redis"])
def store(request):
    if request.param == "memory":
        yield MemoryStore(60, BOUND)
    else:
        with redis_server() as redis:
            yield RedisStore(redis.url, 60, response_bytes=BOUND)


def write(store, id, record=RECORD):
    assert store.claim(id, "me")
    store.write(id, "me", record)
    store.release(id, "me")


def test_the_oldest_responses_go_and_conversations_stay(store):
    ids = [f"{RESPONSE_PREFIX}{index}" for index in range(30)]
    for id in ["conversation", *ids]:
        write(store, id)
    kept = [id for id in ids if store.read(id) == RECORD]
    assert 5 <= len(kept) < 10 and kept == ids[-len(kept) :]
    with pytest.raises(Unavailable, match="room"):
        write(store, f"{RESPONSE_PREFIX}large", b"x" * (BOUND - 5000))
    assert store.read("conversation") == RECORD


def test_a_store_that_is_down_fails_no_response():
    async def run():
        gateway = Gateway(FleetConfig.of_urls([nowhere()]), GatewaySettings())
        try:
            return await gateway.store_response(SMALL, "resp_1", [{"role": "user", "content": "Hi"}])
        finally:
            await gateway.close()

    assert asyncio.run(run()) is False
