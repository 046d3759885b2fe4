import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.redis_server import redis_server
from tests.support.serving import wait_for
from upwell_engine.errors import ConversationFull, EngineError, InvalidArgument, LoadError, Unavailable
from upwell_server.chat import sessions
from upwell_server.chat.redis_store import RedisStore, claim_key, record_key
from upwell_server.chat.sessions import MAX_LINE_LENGTH, Lines, Session, open_store
from upwell_server.chat.settings import ChatSettings, read_chat_settings
from upwell_server.chat.store import MemoryStore, from_record, to_record

HELLO = [{"role": "user", "content": "猫"}]


@pytest.fixture(scope="module")
def redis():
    with redis_server(password="open/sesame@1") as server:
        yield server


def test_records_carry_a_version_and_a_newer_one_is_refused():
    assert json.loads(to_record(HELLO)) == {"version": 1, "messages": HELLO}
    assert from_record(to_record(HELLO)) == HELLO and from_record(None) == []
    with pytest.raises(EngineError, match="format version 3"):
        from_record(b'{"version": 3}')


@pytest.mark.parametrize("record", [b"", b"\xff", b"[]", b'{"version": 1, "messages": [1]}'])
def test_a_damaged_record_is_not_taken_for_an_empty_one(record):
    with pytest.raises(EngineError, match="damaged"):
        from_record(record)


def test_memory_forgets_a_conversation_a_ttl_after_its_latest_turn():
    now = 0
    store = MemoryStore(10, 10_000, lambda: now)
    store.write("a", "", b"1")
    store.write("b", "", b"2")
    now = 9
    store.write("a", "", b"3")
    now = 10
    assert (store.read("a"), store.read("b")) == (b"3", None)


def test_memory_is_bounded_and_forgets_the_longest_idle():
    store = MemoryStore(60, 4000)
    for name in "abcad":
        store.write(name, "", bytes(1000))
    with pytest.raises(InvalidArgument, match="session_memory_mb"):
        store.write("a", "", bytes(4000))
    assert [name for name in "abcd" if store.read(name)] == ["a", "c", "d"]


def test_a_line_is_served_in_order_and_is_bounded():
    lines = Lines()
    places = [lines.join("a") for _ in range(MAX_LINE_LENGTH)]
    with pytest.raises(ConversationFull, match="32 requests"):
        lines.join("a")
    assert lines.join("b").is_set()
    lines.leave("a", places[1])
    assert [place.is_set() for place in places[:4]] == [True, False, False, False]
    lines.leave("a", places[0])
    assert [place.is_set() for place in places[2:4]] == [True, False]


def test_replicas_take_turns(redis):
    replicas = [(RedisStore(redis.url, 60), Lines()) for _ in range(3)]

    def append(number):
        session = Session(*replicas[number % 3], "shared")
        with session.held(lambda: None):
            history = session.read()
            time.sleep(0.005)  # Room for another to slip in.
            session.write([*history, {"role": "user", "content": str(number)}])

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(append, range(24)))
    stored = from_record(redis.client.get(record_key("shared")))
    assert sorted(int(message["content"]) for message in stored) == list(range(24))
    assert 0 < redis.client.ttl(record_key("shared")) <= 60
    assert not redis.client.exists(claim_key("shared"))


def test_a_silent_holder_loses_its_claim_and_cannot_undo_its_successor(redis):
    silent, successor = RedisStore(redis.url, 60, claim_seconds=0.2), RedisStore(redis.url, 60)
    assert silent.claim("lapse", "first")
    wait_for(lambda: successor.claim("lapse", "second"))
    successor.write("lapse", "second", b"kept")
    for record in (b"stale", None):
        with pytest.raises(Unavailable, match="lapsed"):
            silent.write("lapse", "first", record)
    silent.release("lapse", "first")
    assert successor.read("lapse") == b"kept" and not successor.claim("lapse", "third")


def test_a_long_turn_keeps_renewing_its_claim(redis, monkeypatch):
    monkeypatch.setattr(sessions, "RENEW_SECONDS", 0.01)
    session, ended = (
        Session(RedisStore(redis.url, 60, claim_seconds=1000), Lines(), "long"),
        threading.Event(),
    )
    with session.held(lambda: None), ThreadPoolExecutor() as pool:
        redis.client.expire(claim_key("long"), 100)
        pool.submit(session.hold_until, ended)
        try:
            wait_for(lambda: redis.client.ttl(claim_key("long")) > 100)
        finally:
            ended.set()


def test_a_write_that_timed_out_does_not_land_later(redis):
    store = RedisStore(redis.url + "?socket_timeout=1", 60)
    assert store.claim("frozen", "me")
    with redis.frozen(), pytest.raises(Unavailable, match="Timeout"):
        store.write("frozen", "me", b"late")
    assert store.read("frozen") is None


def test_the_first_call_after_a_restart_works(redis):
    store = RedisStore(redis.url, 60)
    assert store.claim("restart", "me")
    store.write("restart", "me", b"kept")
    redis.restart()
    assert store.read("restart") == b"kept"


def test_the_variable_stands_in_for_the_setting_and_a_wrong_password_is_not_shown(redis, monkeypatch, capsys):
    monkeypatch.setenv("UPWELL_REDIS", redis.url.replace("sesame", "barley"))
    with pytest.raises(Unavailable, match=r"not usable \(Authentication") as caught:
        open_store(ChatSettings()).read("a")
    warning = capsys.readouterr().err
    assert f"127.0.0.1:{redis.port}" in warning and "barley" not in warning + str(caught.value)
    assert "127.0.0.1" not in str(caught.value) and str(redis.port) not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "http://:barley@127.0.0.1",
        "redis://:barley/x@127.0.0.1",
        "redis://127.0.0.1:1/barley@127.0.0.1",
        "redis://127.0.0.1:1#barley@127.0.0.1",
        ["barley"],
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, tmp_path):
    (tmp_path / "chat/1").mkdir(parents=True)
    (tmp_path / "chat/1/model.json").write_text(json.dumps({"redis": url}))
    with pytest.raises(LoadError, match="redis must be a URL") as caught:
        read_chat_settings(tmp_path)
    assert "barley" not in str(caught.value)


def test_an_unknown_url_option_is_refused_at_the_start(redis):
    with pytest.raises(LoadError, match="option"):
        RedisStore(redis.url + "?colour=red", 60)
