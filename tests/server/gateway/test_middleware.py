"""Limits, malformed requests and the schema."""

import json
from http.client import HTTPResponse

import jsonschema
import psutil
import pytest

from tests.server.gateway.support import gateway_metric, unread_request
from upwell_client.errors import error_from
from upwell_server.gateway.http.middleware import as_http_error

ROUTES = {
    "/v1/completions": (400, b'"max_tokens": 1, "prompt"'),
    "/generate": (422, b'"inputs"'),
    "/api/generate": (400, b'"model": "small", "prompt"'),
    "/conversation": (400, b'"message"'),
}


@pytest.fixture(scope="module")
def url(small_server):
    return small_server.gateway_url


@pytest.fixture(scope="module")
def schema(url, http):
    return http.get(f"{url}/openapi.json").json()


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    "value",
    [
        b'"\\ud800"',
        b'"\xff"',
        b"NaN",
        b"1e999",
        b"9" * 5000,
        b"9" * 30,
        b"[" * 70 + b"]" * 70,
        b"[" * 10**5,
        b"",
        b"null",
        b'"a", "stream\\u0000": 1',
    ],
    ids=lambda value: repr(value[:12]),
)
def test_a_malformed_body_gets_the_dialects_error_as_the_schema_has_it(url, http, schema, path, value):
    status, start = ROUTES[path]
    if value == b"null" and path == "/api/generate":
        value = b"false"
    response = http.post(url + path, content=b"{%b: %b}" % (start, value))
    assert response.status_code == status, response.text
    declared = schema["paths"][path]["post"]["responses"]["4XX"]["content"]["application/json"]["schema"]
    jsonschema.validate(response.json(), declared | {"components": schema["components"]})


@pytest.mark.parametrize("body", [b"", b"[]", b"null", b'"a"'])
def test_a_body_must_be_an_object(url, http, body):
    assert http.post(f"{url}/api/chat", content=body).json() == {"error": "the body must be a JSON object"}


def test_the_nesting_limit_is_64(url, http):
    def post(depth):
        nested = b'{"a":' * (depth - 1) + b"1" + b"}" * (depth - 1)
        body = (
            b'\xef\xbb\xbf{"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "metadata": %b}'
        )
        return http.post(f"{url}/v1/chat/completions", content=body % nested)

    assert post(64).status_code == 200
    assert "nests more than 64 deep" in post(65).json()["error"]["message"]


def test_a_large_body_is_refused_before_it_is_sent_or_once_it_passes_the_limit(url, http):
    with unread_request(url, "/generate", b"", length=2**40) as connection:
        response = HTTPResponse(connection)
        response.begin()
        assert response.status == 413 and "4 MiB" in json.load(response)["error"]
    assert http.post(f"{url}/generate", content=iter([b" " * 2**20] * 4 + [b"{}"])).status_code == 413
    assert (
        http.post(f"{url}/generate", content=b" " * (2**22 - 2) + b"{}").json()["error"]
        == "inputs is required"
    )


def test_a_web_page_cannot_post_json_as_plain_text(url, http):
    body, page = {"prompt": "a", "max_tokens": 1}, {"Origin": "http://page.test"}
    assert http.post(f"{url}/v1/completions", content=json.dumps(body), headers=page).status_code == 415
    assert http.post(f"{url}/v1/completions", json=body, headers=page).status_code == 200


def test_unknown_routes_and_methods_keep_the_dialect_and_make_no_series(url, http):
    assert http.get(f"{url}/v1/nowhere").json()["error"]["type"] == "invalid_request_error"
    wrong = http.get(f"{url}/api/chat")
    assert (wrong.status_code, wrong.headers["Allow"]) == (405, "POST")
    assert gateway_metric(http, url, "gateway_requests", route="other", status="404")
    assert "nowhere" not in http.get(f"{url}/metrics").text


def test_prompts_are_not_logged(small_server, url, http):
    for body in ({"max_tokens": 1}, {"logit_bias": {"99999": 1}}, {"n": "x"}):
        http.post(f"{url}/v1/completions", json={"prompt": "my private words"} | body)
    assert "private" not in small_server.log and "Traceback" not in small_server.log


def test_the_gateway_has_not_loaded_torch(small_server):
    (process,) = (each for each in psutil.Process(small_server.pid).children() if "gateway" in each.cmdline())
    libraries = [each.path for each in process.memory_maps()]
    assert any("grpc" in path for path in libraries) and not any("libtorch" in path for path in libraries)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("Exceeds maximum queue size", 429),
        ("UNAVAILABLE: whatever its words [OVERLOADED]", 429),
        ("UNAVAILABLE: whatever its words [CONVERSATION_FULL]", 429),
        ("UNAVAILABLE: a proxy says that its queue is full", 503),
        ("Server exiting", 503),
    ],
)
def test_every_kind_of_full_is_a_429(message, status):
    assert as_http_error(error_from(message)).status == status


@pytest.mark.parametrize("code", ["UNAVAILABLE", "INTERNAL", "NOT_FOUND", "CANCELLED"])
@pytest.mark.parametrize("place", ["10.0.0.7:6379", "redis.internal:6379", "[::1]:8001", "ipc:///tmp/engine"])
def test_no_failure_tells_a_caller_an_address(code, place):
    assert as_http_error(error_from(f"{code}: {place} is away")).message.endswith("[address] is away")
