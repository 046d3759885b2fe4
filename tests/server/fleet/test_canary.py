"""`upwell canary` on two real servers, under traffic of which no request may fail."""

import contextlib
import functools
import os
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from tests.server.fleet.support import chat, complete, frozen, traffic, variant_of, without_chat
from tests.server.gateway.support import gateway, gateway_metric
from tests.support.serving import UPWELL, free_ports, wait_for

ADMIN_KEY = "admin-5c1e"
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
KEYED = {"UPWELL_ADMIN_KEY": ADMIN_KEY}
QUICK = ["--step-seconds=0.1", "--min-requests=10", "--step-timeout=100", "--max-p99-first-token=60"]
CONFIG = """
version = 1

[variants]
old.urls = ["{old.grpc_url}"]
new.urls = ["{new.grpc_url}"]
absent.urls = ["grpc://127.0.0.1:{closed}"]

[[routes]]
model = "m"
split = {{ old = 1 }}
"""


def write_config(folder, old, new):
    (folder / "fleet.toml").write_text(CONFIG.format(old=old, new=new, closed=free_ports(1)[0]))
    return folder / "fleet.toml"


@contextlib.contextmanager
def canary_command(url, *arguments, key=ADMIN_KEY):
    command, env = [*UPWELL, "canary", f"--gateway={url}", *arguments], os.environ | {"UPWELL_ADMIN_KEY": key}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    printed, _ = process.communicate(timeout=120)
    return process.returncode, printed


def canary(url, *arguments, **options):
    with canary_command(url, *arguments, **options) as process:
        return finish(process)


def latest(http, url):
    return http.get(f"{url}/admin/canary", headers=ADMIN).json()["canary"]


def start(http, url, **plan):
    body = {"variant": "new", "steps": [100], "step_seconds": 0.1} | plan
    return http.post(f"{url}/admin/canary", json=body, headers=ADMIN)


def verdict(http, url):
    wait_for(lambda: latest(http, url)["status"] != "running")
    return latest(http, url)


def chats(http, url):
    return traffic(lambda index: variant_of(chat(http, url, stream=index % 2 == 0)))


@pytest.fixture(scope="module")
def url(tmp_path_factory, tiny_server, spare_server):
    config = write_config(tmp_path_factory.mktemp("canary"), old=tiny_server, new=spare_server)
    with gateway("--config", config, env=KEYED) as running:
        yield running.url


def test_the_control_route_needs_the_admin_key(url, http):
    for method in ("GET", "POST", "DELETE"):
        for headers in ({}, {"Authorization": f"Bearer {ADMIN_KEY[:-1]}"}):
            response = http.request(method, f"{url}/admin/canary", json={"variant": "new"}, headers=headers)
            assert response.status_code == 401
    code, printed = canary(url, "new", key="wrong")
    assert code == 1 and printed.startswith("upwell: a valid admin key is required")


@pytest.mark.parametrize(
    ("plan", "status", "cause"),
    [
        ({"variant": "newer"}, 400, "old, new, absent"),
        ({"variant": "absent"}, 409, "no server whose LLM is ready"),
        ({"variant": "old"}, 409, "has all the traffic already"),
        ({"replaces": "absent"}, 400, "that has traffic: old"),
        ({"steps": [50, 50]}, 400, "steps must rise"),
        ({"steps": [101]}, 400, "steps"),
        ({"min_requests": 0}, 400, "min_requests"),
    ],
)
def test_a_canary_that_makes_no_sense_is_refused(url, http, plan, status, cause):
    response = start(http, url, **plan)
    assert response.status_code == status and cause in response.json()["error"]


@pytest.mark.slow
def test_a_failing_variant_is_rolled_back_and_no_request_is_dropped(url, http, spare_server):
    with without_chat(spare_server), chats(http, url) as answered:
        code, printed = canary(url, "new", "--steps=25,100", *QUICK)
    assert code == 3 and "Step 2" not in printed, printed
    assert "Rolled back to old" in printed and "requests failed, an error rate above 0.01" in printed
    (tally,) = latest(http, url)["tallies"]
    assert tally["errors"] == tally["requests"] >= 10 and set(answered) == {"old"}
    assert gateway_metric(http, url, "gateway_canary_state", variant="new", state="rolled_back") == 1
    assert {variant_of(chat(http, url)) for _ in range(10)} == {"old"}


@pytest.mark.slow
def test_a_slow_variant_is_rolled_back_even_if_its_clients_give_up(url, http, spare_server):
    def give_up():
        with pytest.raises(httpx.ReadTimeout):
            http.post(f"{url}/v1/completions", json={"prompt": "a", "stream": True}, timeout=1.5)

    assert start(http, url, min_requests=2, max_p99_first_token=0.2).status_code == 202
    assert start(http, url).status_code == 409
    with ThreadPoolExecutor() as pool:
        with frozen(spare_server):
            patient = pool.submit(chat, http, url, stream=True)
            give_up()
        assert variant_of(patient.result()) == "new"
    ended = verdict(http, url)
    assert ended["status"] == "rolled_back" and ended["tallies"] == [{"requests": 2, "errors": 0, "slow": 2}]
    assert ended["reason"].startswith("p99 latency is too high")


def test_a_variant_that_refuses_what_the_old_one_takes_is_rolled_back(
    tmp_path, http, tiny_server, spare_server
):
    with gateway("--config", write_config(tmp_path, old=spare_server, new=tiny_server), env=KEYED) as running:
        url = running.url
        assert start(http, url, min_requests=2).status_code == 202
        # Both refuse this one, so it is the client's fault.
        assert complete(http, url, [10**6]).status_code == 400
        assert variant_of(complete(http, url)) == "new"
        assert variant_of(complete(http, url, "beyond the new context" * 100)) == "old"
        ended = verdict(http, url)
    assert ended["status"] == "rolled_back" and ended["tallies"] == [{"requests": 2, "errors": 1, "slow": 0}]


def test_a_standby_does_not_make_the_gateway_ready_until_it_has_traffic(tmp_path, http, tiny_server):
    def in_service():
        metric = functools.partial(gateway_metric, http, running.url, "gateway_variant_in_service")
        return [name for name in ("old", "new", "absent") if metric(variant=name)]

    gone = SimpleNamespace(grpc_url=f"grpc://127.0.0.1:{free_ports(1)[0]}")
    with gateway("--config", write_config(tmp_path, old=gone, new=tiny_server), env=KEYED) as running:
        assert (http.get(f"{running.url}/health/ready").status_code, in_service()) == (503, ["old"])
        assert start(http, running.url, min_requests=1).status_code == 202
        assert (http.get(f"{running.url}/health/ready").status_code, in_service()) == (200, ["old", "new"])
        assert variant_of(chat(http, running.url)) == "new"
        assert verdict(http, running.url)["status"] == "promoted" and in_service() == ["new"]


@pytest.mark.slow
def test_a_good_variant_is_promoted_in_steps_across_restarts(tmp_path, http, tiny_server, spare_server):
    flags, (port,) = ["--config", write_config(tmp_path, old=tiny_server, new=spare_server)], free_ports(1)
    with contextlib.ExitStack() as stack:
        with gateway(*flags, env=KEYED, port=port) as running:
            url = running.url
            command = stack.enter_context(canary_command(url, "new", "--steps=20,60,100", *QUICK))
            assert command.stdout.readline() == "Step 1 of 3: new gets 20% of old's traffic\n"
            assert gateway_metric(http, url, "gateway_canary_share", variant="new") == 0.2
            users = []
            while Counter(users)["new"] < 3:
                users.append(variant_of(chat(http, url, user=str(len(users)))))
            before = latest(http, url)
            assert before["tallies"] == [{"requests": 3, "errors": 0, "slow": 0}]

        with gateway(*flags, env=KEYED, port=port):
            assert latest(http, url) == before
            assert [variant_of(chat(http, url, user=str(user))) for user in range(len(users))] == users
            with chats(http, url) as answered:
                code, printed = finish(command)
            assert code == 0 and "Promoted: new has replaced old.\n  m: new 100%\n" in printed, printed
            tallies = latest(http, url)["tallies"]
            assert [(each["requests"] >= 10, each["errors"]) for each in tallies] == [(True, 0)] * 3
            assert set(answered) == {"old", "new"}

    with gateway(*flags, env=KEYED, port=port):
        assert {variant_of(chat(http, url)) for _ in range(10)} == {"new"}
        code, printed = canary(url, "--roll-back")
        assert code == 0 and "Rolled back to old: an operator asked for it.\n  m: old 100%\n" in printed
        assert variant_of(chat(http, url)) == "old"
