import functools
import queue
import threading

import pytest

from upwell_engine.errors import Overloaded
from upwell_server.engine_process.admission import Lane, Room


def test_a_tenant_that_has_filled_its_room_leaves_some_for_another():
    room = Room("conversations", 1024)
    for tenant, places in (("greedy", 1024), ("other", 512)):
        for _ in range(places):
            room.enter(tenant)
        with pytest.raises(Overloaded, match="conversations"):
            room.enter(tenant)
    room.leave("other", 512)
    room.leave("greedy")
    room.enter("greedy")


def test_tenants_take_turns_in_a_lane():
    lane, ran, go = Lane("jobs", 1, 8), queue.SimpleQueue(), threading.Event()
    lane.run(None, go.wait)
    for tenant in "aaabb":
        lane.run(tenant, functools.partial(ran.put, tenant))
    go.set()
    assert "".join(ran.get(timeout=60) for _ in range(5)) == "ababa"
