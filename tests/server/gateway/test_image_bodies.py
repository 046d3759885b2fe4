"""How images are read out of a body, and how much room they get. A script stands in for the model."""

import asyncio
import base64

import pytest

from tests.server.gateway.support import unread_request
from tests.support.pictures import data_url, file_of, image_part, picture
from tests.support.serving import wait_for
from upwell_engine import images
from upwell_engine.images import FORMATS
from upwell_server.apis.common.history import UNREADABLE
from upwell_server.gateway.http import bodies
from upwell_server.inline_images import MAX_SPELLED_BYTES, size_without_images

MIB = 2**20
LARGE = "data:image/png;base64," + base64.b64encode(file_of(picture()) + bytes(6 * MIB)).decode()


def chat_with(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


def tool_result(path, url):
    if path == "/v1/responses":
        output = [{"type": "input_text", "text": "Here"}, {"type": "input_image", "image_url": url}]
        return {"input": [{"type": "function_call_output", "call_id": "a", "output": output}]}
    source = {"type": "base64", "data": url} if url.startswith("data:") else {"type": "url", "url": url}
    content = [{"type": "text", "text": "Here"}, {"type": "image", "source": source}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    return {"messages": [{"role": "user", "content": [result]}]}


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_a_tools_image_is_shown_if_it_can_be_and_never_ends_the_session(url, http, script, path):
    def content(image):
        assert http.post(url + path, json=tool_result(path, image)).status_code == 200
        return script.asked.pop().prompt.messages[0]["content"]

    assert content(data_url()) == f"Here\n{UNREADABLE}"
    script.info["capabilities"] = ["vision"]
    assert content(data_url()) == [{"type": "text", "text": "Here"}, image_part()]
    assert content("http://127.0.0.1:9/a.png") == f"Here\n{UNREADABLE}"


def test_no_image_is_read_on_the_loop_that_carries_others_streams(url, http, script, monkeypatch):
    loops = []

    def watch(module, name):
        work = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x: loops.append(asyncio._get_running_loop()) or work(*x))

    watch(images, "_file")
    watch(bodies, "parse_json")
    script.info["capabilities"] = ["vision"]
    block = {"type": "image", "source": {"type": "base64", "data": LARGE}}
    for path, body in [
        ("/v1/chat/completions", chat_with(LARGE)),
        ("/v1/messages", {"messages": [{"role": "user", "content": [block]}]}),
        ("/v1/messages", tool_result("/v1/messages", LARGE)),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": LARGE}]}]},
        ),
        ("/v1/responses", tool_result("/v1/responses", LARGE)),
        ("/api/chat", {"model": "a", "messages": [{"role": "user", "images": [LARGE]}]}),
        ("/api/generate", {"model": "a", "prompt": "a", "images": [LARGE]}),
        ("/api/generate", {"model": "a", "prompt": "a", "images": [LARGE], "raw": True}),
        ("/conversation", {"message": "a", "images": [LARGE]}),
    ]:
        assert http.post(url + path, json=body).status_code == 200
        assert script.asked.pop().has_images and set(loops) == {None}, path


def test_a_task_with_a_bad_image_is_refused_before_it_is_queued(url, http):
    response = http.post(f"{url}/tasks", json=chat_with("AAAA" * 1000))
    assert response.status_code == 400 and "is not an image" in response.text


def test_a_url_is_refused_by_its_place_in_the_dialects_own_body(url, http, script):
    address = "https://127.0.0.1:9/a.png"
    block = {"type": "image", "source": {"type": "url", "url": address}}
    part = {"type": "input_image", "image_url": address}
    for path, body, place in [
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [block]}]},
            "messages[0].content[0].source",
        ),
        ("/v1/responses", {"input": [{"role": "user", "content": [part]}]}, "input[0].content[0].image_url"),
        ("/api/generate", {"model": "a", "prompt": "a", "images": [address]}, "images[0]"),
        ("/v1/chat/completions", chat_with(address + "a" * 2000), "messages[0].content[0].image_url"),
    ]:
        response = http.post(url + path, json=body)
        assert (
            response.status_code == 400 and f"{place} is a URL, but the server fetches none" in response.text
        )
    assert script.asked == []


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_known_for_an_image_by_its_start(format):
    spelled = base64.b64encode(file_of(picture(), format) + bytes(1000))
    for each in (spelled, spelled.replace(b"/", b"\\/")):
        assert size_without_images(b'["%b"]' % each) == 3


def test_only_images_may_pass_the_limit_on_a_body(url, http, script):
    path = "/v1/chat/completions"
    assert http.post(url + path, json=chat_with(LARGE)).status_code == 200
    assert http.post(url + path, json=chat_with(LARGE) | {"user": "a" * 4 * MIB}).status_code == 413
    assert http.post(f"{url}/v1/completions", json={"prompt": LARGE}).status_code == 413
    with unread_request(url, path, b"", length=4 * MIB + MAX_SPELLED_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)


def test_open_requests_hold_a_bounded_amount_of_images(url, http, script, monkeypatch):
    monkeypatch.setattr(bodies, "IMAGE_ROOM_BYTES", 10 * MIB)
    path, script.gate = "/v1/chat/completions", False
    with unread_request(url, path, chat_with(LARGE)):
        wait_for(lambda: script.open)
        refused = http.post(url + path, json=chat_with(LARGE))
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    script.gate = True
    wait_for(lambda: http.post(url + path, json=chat_with(LARGE)).status_code == 200)
