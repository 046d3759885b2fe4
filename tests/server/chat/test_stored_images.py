import json

import pytest

from tests.support.redis_server import redis_server
from upwell_engine.chat.messages import image_part
from upwell_engine.errors import Unavailable
from upwell_server.chat.redis_store import RedisStore
from upwell_server.chat.scopes import ScopedStore
from upwell_server.chat.sessions import Lines, Session
from upwell_server.chat.store import RESPONSE_PREFIX, MemoryStore
from upwell_server.chat.stored_images import LOST

ROOM = 100_000
REPLY = {"role": "assistant", "content": "A cat."}


def showing(letter, size=ROOM // 3):
    return {"role": "user", "content": [image_part(letter * size), {"type": "text", "text": "See?"}]}


@pytest.fixture(params=["memory", "redis", "scoped"])
def store(request):
    if request.param == "memory":
        yield MemoryStore(60, ROOM)
        return
    with redis_server() as redis:
        store = RedisStore(redis.url, 60, response_bytes=ROOM)
        yield store if request.param == "redis" else ScopedStore(store, "other")


def use(store, id, messages=None):
    with (session := Session(store, Lines(), id)).held(lambda: None):
        return session.read() if messages is None else session.write(messages)


def test_images_give_way_to_each_other_and_never_displace_a_text(store):
    use(store, "text", [REPLY])
    for id in "abcd":
        use(store, id, [showing(id), REPLY])
    assert use(store, "text") == [REPLY] and use(store, "d") == [showing("d"), REPLY]
    assert use(store, "a") == [{"role": "user", "content": f"{LOST}See?"}, REPLY]
    assert json.loads(store.read("d"))["version"] == 2 and len(store.read("d")) < 500


def test_a_response_does_not_displace_an_image(store):
    use(store, "a", [showing("a")])
    for id in "bcdef":
        use(store, RESPONSE_PREFIX + id, [showing(id)])
    assert use(store, "a") == [showing("a")] and use(store, RESPONSE_PREFIX + "f") == [showing("f")]


def test_an_image_goes_with_its_turn_and_with_its_conversation():
    with redis_server() as redis:
        store = RedisStore(redis.url, 60)
        for messages, records in [([showing("a"), showing("b")], 3), ([showing("b")], 2), ([], 0)]:
            use(store, "id", messages)
            assert len(redis.client.keys("upwell:chat:record:*")) == records


def test_a_turn_whose_image_finds_no_room_fails_and_changes_nothing():
    store = MemoryStore(60, ROOM)
    use(store, "a", earlier := [{"role": "user", "content": "a" * (ROOM // 2)}])
    with pytest.raises(Unavailable, match="no room for an image"):
        use(store, "a", [*earlier, showing("a", ROOM // 2)])
    assert use(store, "a") == earlier
