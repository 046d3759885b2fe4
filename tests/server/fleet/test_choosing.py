"""The config file, and the choices that need no server."""

import asyncio
import contextlib
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.support.pictures import image_part
from upwell_client import InternalError
from upwell_engine import SamplingParams
from upwell_engine.chat.messages import Chat
from upwell_engine.errors import InvalidArgument
from upwell_server.apis.common.request import ApiRequest
from upwell_server.gateway.config import FleetConfig, Route
from upwell_server.gateway.fleet import backend, splits
from upwell_server.gateway.fleet.balancer import Balancer
from upwell_server.model_client import ModelClient

MANUAL = Path(__file__).parents[3] / "docs/guides/fleet.md"
USERS = [f"user-{index}" for index in range(4000)]
GOOD = """version = 1
[variants]
a.urls = ["grpc://127.0.0.1:1"]
b.urls = ["http://127.0.0.1:2"]
[[routes]]
model = "m"
split = { a = 1, b = 0.5 }
"""


def read(folder, text, encoding="utf-8"):
    (folder / "fleet.toml").write_bytes(text.encode(encoding))
    return FleetConfig.read(folder / "fleet.toml")


def request(prompt="a", messages=None, tools=(), **fields):
    return ApiRequest(Chat(messages, list(tools)) if messages else prompt, SamplingParams(), **fields)


@pytest.fixture
def replicas():
    return [backend.Backend(ModelClient(f"grpc://127.0.0.1:{port}")) for port in (1, 2, 3)]


def test_the_manuals_config_is_read_as_windows_saves_it(tmp_path):
    example, _ = re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    config = read(tmp_path, example.replace("\n", "\r\n"), "utf-8-sig")
    assert config == read(tmp_path, example)
    assert [len(urls) for urls in config.variants.values()] == [2, 1, 1, 1]
    assert [route.max_prompt_characters for route in config.routes] == [2000, None, None]
    assert config.state_file == tmp_path / "fleet.toml.state.json"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "", "must begin with `version = 1`"),
        ("version = 1", "version = 2\nlater = true", "has version 2.*upgrade Upwell"),
        ("[variants]", "[variants", "line 2"),
        ("a.urls", "a.url", "variants.a.url: there is no such key"),
        ("a.urls", '"a b".urls', "variants.a b"),
        ("grpc://", "", "must look like http://host:8000"),
        ("b = 0.5", "c = 1", "names 'c'"),
        ("b = 0.5", "b = -1", r"routes\[0\].split.b"),
        ("b = 0.5", "b = nan", r"routes\[0\].split.b"),
        ("a = 1, b = 0.5", "a = 0", "a weight above 0"),
        ('"m"', '"m"\nmax_prompt_characters = 9', "every prompt has one route"),
        (GOOD[GOOD.index("b.urls") :], 'a.model = "x"', "names a model, so it needs"),
        ("0.5 }", '1 }\n[[routes]]\nmodel = "m"\nsplit.a = 1', "every prompt has one route"),
        (GOOD[GOOD.index("[[") :], "", "needs \\[\\[routes"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, old, new, cause):
    with pytest.raises(InvalidArgument, match=f"fleet.toml: .*{cause}"):
        read(tmp_path, GOOD.replace(old, new))


def test_users_are_split_by_weight_and_a_raised_weight_moves_users_only_to_itself():
    def assign(**split):
        route = Route(model="m", split=split)
        return [splits.ranked(route, user)[0] for user in USERS]

    before, after = assign(a=70, b=20, c=10, d=0), assign(a=70, b=20, c=40, d=0)
    shares = {name: count / len(USERS) for name, count in Counter(before).items()}
    assert shares == pytest.approx({"a": 0.7, "b": 0.2, "c": 0.1}, abs=0.025)
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"c"}


def test_a_prompts_length_counts_every_message_and_tool():
    call = {"function": {"name": "f", "arguments": "{}"}}
    messages = [{"role": "user", "content": "猫" * 10}, {"role": "assistant", "tool_calls": [call]}]
    assert splits.prompt_characters(request(messages=messages, tools=[{"name": "four"}])) == 17


def test_an_image_counts_for_no_length_and_is_never_logged():
    asked = request(messages=[{"role": "user", "content": [image_part(), {"type": "text", "text": "Who?"}]}])
    assert splits.prompt_characters(asked) == 4
    assert splits.without_images(asked.prompt) == [{"role": "user", "content": "[image]Who?"}]


def test_affinity_follows_the_longest_beginning_until_its_replica_is_much_busier(replicas):
    balancer = Balancer(shared_conversations=False)

    def choose(*texts):
        return balancer.order(
            replicas, request(messages=[{"role": "user", "content": text} for text in texts])
        )[0]

    system = "s" * 500
    first = choose(system, "a" * 500)
    first.open_requests = 2
    assert choose(system, "b") is first
    first.open_requests = 3
    second = choose(system, "c" * 500)
    assert second is not first
    first.open_requests = 0
    assert choose(system, "c" * 500, "more") is second and choose(system, "a" * 500, "more") is first


def test_a_conversation_follows_the_load_only_if_the_servers_share_it(replicas):
    turn = request(session_id="s")
    for is_shared in (True, False):
        balancer = Balancer(is_shared)
        home = balancer.order(replicas, turn)[0]
        assert balancer.order(replicas, turn)[0] is home
        home.open_requests = 9
        assert (balancer.order(replicas, turn)[0] is not home) == is_shared
        assert balancer.may_move(turn, InternalError()) == is_shared
        home.open_requests = 0


def test_a_replica_that_keeps_failing_is_the_last_choice_for_a_while(replicas, monkeypatch):
    async def check():
        balancer, asked = Balancer(shared_conversations=False), request(prompt="a" * 500)
        failing = balancer.order(replicas, asked)[0]
        monkeypatch.setattr(failing.state, "refresh", lambda: None)
        monkeypatch.setattr(backend, "LAST_CHOICE_SECONDS", 600)
        for _ in range(backend.FAILURES_IN_A_ROW):
            assert balancer.order(replicas, asked)[0] is failing
            with contextlib.suppress(InternalError), failing.busy():
                raise InternalError
        assert balancer.order(replicas, asked)[-1] is failing
        monkeypatch.setattr(backend, "LAST_CHOICE_SECONDS", 0)
        assert balancer.order(replicas, asked)[0] is failing

    asyncio.run(check())
