"""The response cache in a Redis that also holds conversations and tasks."""

import asyncio

import pytest

from tests.server.gateway.support import gateway_in_process
from tests.support.redis_server import redis_server
from tests.support.serving import wait_for
from upwell_server.chat import redis_store
from upwell_server.gateway import cache

MIB = 2**20


@pytest.fixture
def redis(monkeypatch):
    monkeypatch.setattr(cache, "REDIS_TIMEOUT_SECONDS", 60)
    with redis_server() as server:
        server.client.config_set("appendonly", "no")
        yield server


def limit(redis, spare, policy="allkeys-lru"):
    used = redis.client.info("memory")["used_memory"]
    redis.client.config_set("maxmemory-policy", policy, "maxmemory", used + spare)


def cached_bytes(redis):
    return sum(map(redis.client.memory_usage, redis.client.keys("upwell:cache*")))


async def fill(store, count, size=20_000):
    for index in range(count):
        await store.set(f"{cache.KEY_PREFIX}{index}", b"x" * size)


@pytest.mark.parametrize("policy", ["allkeys-lru", "noeviction"])
def test_the_cache_displaces_nothing_from_a_nearly_full_redis(tiny_server, redis, policy):
    conversations = redis_store.RedisStore(redis.url, 600)

    def write(name):
        assert conversations.claim(name, "me")
        conversations.write(name, "me", b"turns")

    async def run():
        async with gateway_in_process(tiny_server.grpc_url, redis=redis.url, cache_ttl=600) as http:
            write("before")
            task = (await http.post("/tasks", json={"prompt": "a"})).json()["id"]
            limit(redis, 250_000, policy)
            greedy = {"max_tokens": 2, "temperature": 0, "logprobs": 20, "ignore_eos": True}
            asks = [http.post("/v1/completions", json=greedy | {"prompt": str(n)}) for n in range(250)]
            assert {each.status_code for each in await asyncio.gather(*asks)} == {200}
            write("after")
            assert (await http.post("/tasks", json={"prompt": "b"})).status_code == 202
            assert (await http.get(f"/tasks/{task}")).json()["status"] == "queued"

    asyncio.run(run())
    assert conversations.read("before") == b"turns" and redis.client.info("stats")["evicted_keys"] == 0


@pytest.mark.parametrize("size", [10, 2100, 20_000])
def test_gateways_share_one_bound_and_the_oldest_go_first(redis, size):
    async def run():
        first, second = (cache.RedisStore(ttl, MIB // 16, redis.url) for ttl in (600, 900))
        await first.set(f"{cache.KEY_PREFIX}oldest", b"x")
        await fill(second, 200, size)
        assert await first.get(f"{cache.KEY_PREFIX}oldest") is None

    asyncio.run(run())
    assert 10_000 < cached_bytes(redis) <= MIB // 16
    assert all(0 < redis.client.ttl(key) <= 901 for key in redis.client.keys("*"))


def test_an_idle_cache_gives_way_as_other_data_grows(redis, monkeypatch):
    async def run():
        store = cache.RedisStore(600, 64 * MIB, redis.url)
        await fill(store, 100)
        assert MIB / 2 < cached_bytes(redis) < 9 * MIB / 8
        chore = asyncio.create_task(store.give_way())
        for index in range(440):
            redis.client.set(f"conversation {index}", b"x" * 16_000)
            if index == 360:  # They now fill three quarters, and the rest would not fit beside the cache.
                await asyncio.to_thread(wait_for, lambda: not redis.client.keys("upwell:cache*"))
        chore.cancel()

    monkeypatch.setattr(cache, "GIVE_WAY_SECONDS", 0.01)
    limit(redis, 8 * MIB)
    asyncio.run(run())
    assert redis.client.info("stats")["evicted_keys"] == 0


def test_a_crowd_shares_one_exchange(redis):
    async def run():
        store = cache.RedisStore(600, MIB, redis.url)
        await asyncio.gather(*(store.set(str(n), b"%d" % n) for n in range(500)))
        return await asyncio.gather(*(store.get(str(n)) for n in range(501)))

    assert asyncio.run(run()) == [*(b"%d" % n for n in range(500)), None]
    assert redis.client.info("commandstats")["cmdstat_mget"]["calls"] == 1
