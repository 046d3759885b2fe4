import pytest

from upwell_engine.errors import Overloaded
from upwell_server.chat.sessions import MAX_OPEN, Room


def test_one_tenants_conversations_leave_room_for_another():
    room = Room()
    for tenant, places in (("greedy", MAX_OPEN), ("other", MAX_OPEN // 2)):
        for _ in range(places):
            room.enter(tenant)
        with pytest.raises(Overloaded):
            room.enter(tenant)
    room.enter(None)
    for tenant in [None, "greedy", *["other"] * (MAX_OPEN // 2)]:
        room.leave(tenant)
    room.enter("greedy")
