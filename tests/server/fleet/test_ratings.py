"""Which ids /feedback takes. Each `Ratings` stands for a gateway, or for one's restart."""

import asyncio
import hashlib

import pytest

from tests.support.redis_server import redis_server
from upwell_engine.errors import Unavailable
from upwell_server.apis.common.errors import HttpError
from upwell_server.gateway import ratings
from upwell_server.gateway.config import FleetConfig
from upwell_server.gateway.http.middleware import as_http_error

VARIANTS = {"v1.2": [], "v2": []}


def start(state_file=None, redis=None):
    return ratings.Ratings(FleetConfig(VARIANTS, state_file=state_file), redis and redis.url)


def rate(gateway, id, caller="alice"):
    try:
        return asyncio.run(gateway.add(id, "up", caller))
    except (HttpError, Unavailable) as error:
        return as_http_error(error).status


@pytest.fixture(params=["file", "redis"])
def shared(request, tmp_path):
    if request.param == "file":
        yield {"state_file": tmp_path / "state.json"}
    else:
        with redis_server() as redis:
            yield {"redis": redis}


def test_an_id_counts_once_on_any_gateway_that_shares_the_state(shared):
    first, second = start(**shared), start(**shared)
    id, later = first.issue("v1.2", "alice"), first.issue("v2", "alice")
    assert [rate(each, id) for each in (second, second, first)] == ["v1.2", 409, 409]
    restarted = start(**shared)
    assert (rate(restarted, id), rate(restarted, later)) == (409, "v2")


def test_no_id_can_be_made_up(shared):
    gateway = start(**shared)
    id = gateway.issue("v1.2", "alice")
    unkeyed = hashlib.blake2b(b"v2 nonce alice", digest_size=6).hexdigest()
    forged = [f"v2.nonce.{unkeyed}", id.replace("v1.2", "v2"), id[:-1], "é", start().issue("v2", "alice")]
    assert {rate(gateway, each) for each in forged} == {rate(gateway, id, "bob")} == {404}
    assert rate(gateway, id) == "v1.2" and len(gateway.issue("v" * 64, "alice")) <= 128


def test_a_forgotten_rating_cannot_be_given_again(shared, monkeypatch):
    monkeypatch.setattr(ratings, "REMEMBERED_RATINGS", 3)
    gateway = start(**shared)
    ids = [gateway.issue("v2", "alice") for _ in range(6)]
    assert [rate(gateway, id) for id in ids + ids] == ["v2"] * 6 + [409] * 6


def test_with_no_state_to_share_a_gateway_takes_its_own_ids_only(tmp_path, caplog):
    unwritable = tmp_path / "absent" / "state.json"
    first, second = start(unwritable), start(unwritable)
    id = first.issue("v2", "alice")
    assert [rate(each, id) for each in (second, first, first)] == [404, "v2", 409]
    assert "only this run's ids" in caplog.text


def test_a_redis_that_is_away_or_has_lost_its_data_counts_nothing_twice(monkeypatch):
    async def catch_up(gateway):
        before, chore = gateway._secret, asyncio.create_task(gateway.keep_in_step())
        async with asyncio.timeout(60):
            while gateway._secret == before:
                await asyncio.sleep(0.01)
        chore.cancel()

    monkeypatch.setattr(ratings, "SYNC_SECONDS", 0.01)
    with redis_server() as redis:
        first = start(redis=redis)
        id = first.issue("v2", "alice")
        with redis.stopped():
            late = start(redis=redis)
            assert rate(first, id) == 503
        asyncio.run(catch_up(late))
        assert rate(first, late.issue("v2", "alice")) == rate(late, id) == "v2"
        redis.client.flushall()
        assert rate(first, id) == 404
