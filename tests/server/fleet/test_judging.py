"""How a step is judged, and how the state is kept."""

import asyncio
import json

import pytest

from tests.support.redis_server import redis_server
from upwell_client.errors import error_from
from upwell_engine.errors import InvalidArgument, Unavailable
from upwell_server.apis.common.errors import HttpError
from upwell_server.gateway.canary.rollout import Rollout
from upwell_server.gateway.canary.state import Canary, Plan, State, Tally
from upwell_server.gateway.config import FleetConfig, Route
from upwell_server.gateway.fleet.meter import outcome_of
from upwell_server.gateway.keys import Keys

AT_ONCE = Plan(steps=(100,), step_seconds=1e-9, min_requests=2)
# As version 1 was written. Every later Upwell must read it.
STORED = {
    "version": 1,
    "promotions": {'["m", {"a": 3.0, "b": 1.0}]': {"a": "c", "b": "b"}},
    "canary": {
        "id": "0123456789abcdef",
        "variant": "c",
        "replaces": "a",
        "plan": {
            "steps": [100.0],
            "step_seconds": 60,
            "step_timeout": 1800,
            "min_requests": 100,
            "max_error_rate": 0.01,
            "max_p99": 60,
            "max_p99_first_token": 10,
        },
        "step_began": 1.5,
        "promotions_before": {'["m", {"a": 3.0, "b": 1.0}]': {"a": "a", "b": "b"}},
        "promotions_after": {'["m", {"a": 3.0, "b": 1.0}]': {"a": "c", "b": "b"}},
        "tallies": [{"requests": 100, "errors": 0, "slow": 0}],
        "status": "promoted",
        "reason": None,
    },
}


def rollout(folder, redis=None, **split):
    route = Route(model="m", split=split or {"a": 3, "b": 1})
    return Rollout(FleetConfig({name: [] for name in "abc"}, [route], state_file=folder / "state"), redis)


def answered(rollout, variant):
    rollout.observe_wait(variant, 1, 0.1, is_whole=True)


@pytest.mark.parametrize(
    ("seen", "now", "status", "step"),
    [
        (Tally(100), 60, "running", 2),
        (Tally(100), 59, "running", 1),
        (Tally(99), 1800, "running", 1),
        (Tally(99), 1801, "rolled_back", 1),
        (Tally(99, errors=99), 60, "running", 1),
        (Tally(100, errors=1), 60, "running", 2),
        (Tally(100, errors=2), 1, "rolled_back", 1),
        (Tally(200, slow=2), 60, "running", 2),
        (Tally(200, slow=3), 1, "rolled_back", 1),
    ],
)
def test_a_step_needs_its_time_its_sample_and_both_limits(seen, now, status, step):
    state = State(canary=Canary("id", "b", "a", Plan(), 0, {}, {}))
    state.judge(seen, now)
    assert (state.canary.status, len(state.canary.tallies)) == (status, step)


def test_only_the_canarys_own_whole_or_late_answers_count(tmp_path):
    one = rollout(tmp_path)
    asyncio.run(one.start("c", "a", Plan()))
    answered(one, "a")
    one.observe_failure("a")
    for waits in ((60, 10), (61, 1), (11, 11)):
        one.observe_wait("c", *waits, is_whole=True)
        one.observe_wait("c", *waits, is_whole=False)
    asyncio.run(one.sync())
    assert one.running.tallies == [Tally(requests=5, slow=4)]


def test_gateways_that_share_a_store_add_up_their_counts_and_agree(tmp_path):
    async def check(redis):
        one, other = rollout(tmp_path, redis), rollout(tmp_path, redis)
        with pytest.raises(HttpError, match="must name another variant that has traffic: a, b"):
            await one.start("c", None, AT_ONCE)
        await one.start("c", "a", AT_ONCE)
        await other.sync()
        for each in (one, other):
            answered(each, "c")
        await asyncio.gather(one.sync(), other.sync())
        await asyncio.gather(one.sync(), other.sync())
        assert one.in_service() == other.in_service() == rollout(tmp_path, redis).in_service() == ["c", "b"]

    with redis_server() as redis:
        asyncio.run(check(redis.url))
    assert not list(tmp_path.iterdir())
    asyncio.run(check(None))


def test_a_canary_pauses_while_redis_is_away_and_outlives_its_data(tmp_path):
    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.02)

    async def check(redis):
        one = rollout(tmp_path, redis.url)
        await one.start("c", "a", Plan())
        redis.client.flushall()
        await one.sync()
        assert rollout(tmp_path, redis.url).is_canary("c")
        syncing = asyncio.create_task(one.keep_in_step())
        with redis.stopped():
            await until(lambda: not one.is_canary("c"))
            with pytest.raises(Unavailable, match="Redis is not usable"):
                rollout(tmp_path, redis.url)
        await until(lambda: one.is_canary("c"))
        syncing.cancel()

    with redis_server() as redis:
        asyncio.run(check(redis))


def test_a_stored_promotion_holds_until_its_split_is_edited(tmp_path):
    (tmp_path / "state").write_text(json.dumps(STORED))
    assert rollout(tmp_path).in_service() == ["c", "b"]
    assert rollout(tmp_path, a=1, b=1).in_service() == ["a", "b"]


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ("", "is damaged"),
        (json.dumps(STORED)[:-9], "is damaged"),
        (json.dumps(STORED | {"canary": STORED["canary"] | {"tallies": []}}), "a step that its plan lacks"),
        ('{"version": 2, "canary": []}', "has version 2"),
    ],
)
def test_a_state_that_cannot_be_read_is_refused_and_kept(tmp_path, stored, cause):
    (tmp_path / "state").write_text(stored)
    with pytest.raises(Unavailable, match=cause):
        rollout(tmp_path)
    assert (tmp_path / "state").read_text() == stored


def test_a_canary_that_cannot_be_recorded_does_not_start(tmp_path):
    one = rollout(tmp_path / "absent")
    with pytest.raises(Unavailable, match="see --state-file"):
        asyncio.run(one.start("c", "a", Plan()))
    assert one.running is None


def test_api_keys_and_admin_keys_do_not_pass_for_each_other(monkeypatch):
    monkeypatch.setenv("UPWELL_API_KEY", "user")
    with pytest.raises(HttpError, match="the gateway has none"):
        Keys(None).admin(b"Bearer ")
    monkeypatch.setenv("UPWELL_ADMIN_KEY", "admin")
    keys = Keys(None)
    assert keys.admin(b"Bearer admin") and keys.caller(b"Bearer user")
    for check, header in ((keys.admin, b"Bearer user"), (keys.caller, b"Bearer admin")):
        with pytest.raises(HttpError, match="is required"):
            check(header)
    monkeypatch.setenv("UPWELL_ADMIN_KEY", "user")
    with pytest.raises(InvalidArgument, match="also an API key"):
        Keys(None)


def test_a_full_conversation_is_its_clients_fault_whatever_the_words():
    assert outcome_of(error_from("UNAVAILABLE: whatever [CONVERSATION_FULL]")) == "invalid"
    assert outcome_of(error_from("UNAVAILABLE: this conversation [OVERLOADED]")) == "full"
