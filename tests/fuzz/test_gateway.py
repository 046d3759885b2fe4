"""schemathesis at every route of the gateway, from the OpenAPI description that the gateway publishes."""

import json

import pytest
import requests
import schemathesis
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from benchmarks.soak_traffic import MODEL
from tests.fuzz.examples import for_each
from tests.fuzz.values import VOCABULARY, mostly
from tests.server.gateway.support import gateway
from tests.support.pictures import data_url
from upwell_server.apis.common.dialect import dialects
from upwell_server.gateway.http.app import OWN_ROUTES

pytestmark = pytest.mark.slow

ROUTES = [*OWN_ROUTES, *(route for dialect in dialects() for route in dialect.routes)]
OPERATIONS = sorted((route.method, route.path.replace(":path", "")) for route in ROUTES)
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
    checks.negative_data_rejection,
]
FLEET = """
version = 1
variants = {{old.urls = ["{url}"], new.urls = ["{url}"]}}
routes = [{{model = "m", split.old = 1}}]
"""
EXPORTED = {
    "/v1/embeddings": "vectors",
    "/predict": "mood",
    "/api/embed": "vectors",
    "/api/embeddings": "vectors",
}
RERANK = ("/v1/rerank", "/v2/rerank", "/rerank")
EXPORTED |= dict.fromkeys(RERANK, "ranker")
# The routes that run a model, and where each takes its limit on tokens.
LIMITS = {
    "/v1/chat/completions": ["max_completion_tokens"],
    "/v1/completions": ["max_tokens"],
    "/v1/responses": ["max_output_tokens"],
    "/v1/messages": ["max_tokens"],
    "/conversation": ["max_tokens"],
    "/tasks": ["max_tokens"],
    **{path: ["parameters", "max_new_tokens"] for path in ("/", "/generate", "/generate_stream")},
    **{path: ["options", "num_predict"] for path in ("/api/generate", "/api/chat")},
    **{path: [] for path in (*EXPORTED, "/v1/messages/count_tokens", "/tokenize", "/detokenize")},
}


@pytest.fixture(scope="module")
def session():
    with requests.Session() as opened:
        opened.trust_env = False
        yield opened


@pytest.fixture(scope="module")
def schema(server, session):
    return schemathesis.openapi.from_dict(session.get(f"{server.gateway_url}/openapi.json").json())


@pytest.fixture
def send(server, session, unharmed):
    def call(case):
        response = case.call(server.gateway_url, session, timeout=60, allow_redirects=False)
        # schemathesis does not count 413 as a refusal, but a list with too many items can earn one.
        is_too_large = response.status_code == 413 and len(response.request.body) > 4 * 2**20
        case.validate_response(
            response, CHECKS, excluded_checks=[checks.negative_data_rejection] * is_too_large
        )
        if response.status_code == 200:
            # A stream has no other way to fail. Only a grammar with no way forward may end one.
            for line in response.content.split(b"\n"):
                if line.removeprefix(b"data: ").startswith((b'{"error"', b'{"type":"error"')):
                    assert b"structured_outputs could not be followed" in line, line
        return response

    return call


def address(body, path):
    """No description can know the models' names. Many long sequences are fair work, but slow."""
    if "model" in body or path in EXPORTED:
        body["model"] = EXPORTED.get(path, MODEL)
    if (body.get("parameters") or {}).get("adapter_id"):
        body["parameters"]["adapter_id"] = MODEL
    for name in ("n", "num_beams"):
        if body.get(name):
            body[name] = 1 + body[name] % 3


def fit(body, path):
    """Keeps to what a description cannot say: this vocabulary and context, and rules between fields."""

    def known(ids):
        return [known(each) if isinstance(each, list) else each % VOCABULARY for each in ids]

    place = body
    for name in LIMITS[path][:-1]:
        place = body[name] = body.get(name) or {}
    for name in LIMITS[path][-1:]:
        place[name] = 8
    for name in ("best_of", "min_tokens", "dimensions", "previous_response_id", "truncate_prompt_tokens"):
        place.pop(name, None)
    for name in ("guided_json", "guided_regex", "guided_choice", "continue_final_message"):
        body.pop(name, None)
    if path.startswith(("/v1/responses", "/v1/messages")):
        # What their tools and items need depends on each one's type.
        for name in ("tools", "text", "output_config", "output_format", "system"):
            body.pop(name, None)
    if path == "/v1/responses" and not (isinstance(body.get("input"), str) and body["input"]):
        body["input"] = "a"
    for name in ("images", "prompt_name", "rank_fields", "max_tokens_per_doc"):
        body.pop(name, None)
    if path in RERANK:
        texts = [each if isinstance(each, str) else "a" for each in body.pop("documents", None) or ["a"]]
        body["texts" if body.get("texts") else "documents"] = texts
    if path == "/predict" and not isinstance(body["inputs"][0], str):
        body |= {"inputs": data_url(), "model": "animals"}
    if path in ("/conversation", "/tasks"):
        body.pop("max_completion_tokens", None)
    if path == "/detokenize":
        body["tokens"] = known(body["tokens"])
    if body.get("stop_token_ids"):
        body["stop_token_ids"] = known(body["stop_token_ids"])
    if body.get("logit_bias"):
        body["logit_bias"] = {str(int(key) % VOCABULARY): bias for key, bias in body["logit_bias"].items()}
    if isinstance(prompt := body.get("prompt"), list) and not isinstance(prompt[0], str):
        body["prompt"] = known(prompt)
    if body.get("top_logprobs"):
        body["logprobs"] = True
    if body.get("num_beams"):
        body["num_beams"] = max(body["num_beams"], body.get("n") or 1)
    if grammar := body.pop("structured_outputs", None):
        body["structured_outputs"] = {"choice": [key or "a" for key in grammar]}
    if body.get("response_format"):
        named = body["response_format"].get("json_schema")
        body["response_format"] = {"type": "json_schema" if named else "json_object", "json_schema": named}
        body.pop("structured_outputs", None)
    if not body.get("tools"):
        body.pop("tool_choice", None)
    if body.get("messages"):
        body["messages"] = [
            each
            | {
                "role": "user",
                "images": None,
                "content": text if isinstance(text := each.get("content"), str) else "a",
            }
            for each in body["messages"][:2]
        ]
    if path in ("/tasks", "/tokenize"):
        body["prompt"] = None if body.get("messages") else body.get("prompt") or "a"
        body["messages"] = body.get("messages") or None


@pytest.mark.parametrize(("method", "path"), OPERATIONS)
def test_what_the_description_allows_passes_validation(schema, send, method, path):
    def check(example):
        case, is_fitted = example
        if path in LIMITS:
            case.body = json.loads(json.dumps(case.body))
            address(case.body, path)
            if is_fitted:
                fit(case.body, path)
        response = send(case)
        # These words come from the fields' own checks, which the description must match.
        assert response.status_code < 400 or b" is invalid: " not in response.content, response.text
        return response.status_code < 300

    cases = st.tuples(schema[path][method].as_strategy(), mostly(st.just(True), st.just(False)))
    answered = for_each(cases, 30 if path in LIMITS else 4, check)
    print(method, path, f"answered {sum(answered)} of {len(answered)}")
    assert path not in LIMITS or sum(answered) >= len(answered) / 5


@pytest.mark.parametrize(
    ("method", "path"), [each for each in OPERATIONS if each[0] == "POST" or "session_id" in each[1]]
)
def test_what_the_description_forbids_is_refused(schema, send, method, path):
    def check(case):
        # Or an unknown model would be reason enough.
        name = case.body.get("model") if isinstance(case.body, dict) else None
        if isinstance(name, str) and 0 < len(name) <= 1024:
            case.body["model"] = EXPORTED.get(path, MODEL)
        return send(case).status_code

    assert for_each(schema[path][method].as_strategy(GenerationMode.NEGATIVE), 15, check)


def test_the_control_route_behind_its_key(server, session, unharmed, tmp_path):
    (tmp_path / "fleet.toml").write_text(FLEET.format(url=server.grpc_url))
    admin = {"Authorization": "Bearer admin"}
    with gateway("--config", tmp_path / "fleet.toml", env={"UPWELL_ADMIN_KEY": "admin"}) as running:
        described = schemathesis.openapi.from_dict(session.get(f"{running.url}/openapi.json").json())
        address = f"{running.url}/admin/canary"

        def check(case):
            response = session.post(address, json=case.body, headers=admin, timeout=60)
            assert response.status_code in (202, 400), response.text
            if response.ok:
                assert session.post(f"{running.url}/v1/completions", json={"prompt": "a"}, timeout=60).ok
                # Each of these reads back the state that the plan was stored in.
                for method in ("GET", "DELETE"):
                    assert session.request(method, address, headers=admin, timeout=60).ok
            return response.ok

        def named(case):
            if isinstance(case.body, dict):
                case.body = case.body | {"variant": "new", "replaces": None}
            return case

        operation = described["/admin/canary"]["POST"]
        cases = st.one_of(*(operation.as_strategy(mode) for mode in GenerationMode))
        in_json = cases.filter(lambda case: isinstance(case.body, dict | list | str | int | float))
        assert set(for_each(in_json.map(named), 40, check)) == {False, True}
        assert "Traceback" not in running.log()


@pytest.mark.parametrize(
    "messages", [[], [{"role": "user"}], [{"role": "user", "content": [{"type": "image"}]}]]
)
def test_a_task_with_bad_messages_is_refused_before_it_is_queued(server, session, messages):
    response = session.post(f"{server.gateway_url}/tasks", json={"messages": messages})
    assert response.status_code == 400 and response.json()["error"].startswith("messages")


def test_a_task_takes_a_top_p_of_zero_as_the_other_routes_do(server, session):
    assert session.post(f"{server.gateway_url}/tasks", json={"prompt": "a", "top_p": 0}).status_code == 202


def test_structured_outputs_may_hold_unknown_fields_only_if_they_are_unset(server, session):
    def complete(**others):
        body = {"prompt": "a", "structured_outputs": {"choice": ["yes"], "regex": None} | others}
        return session.post(f"{server.gateway_url}/v1/completions", json=body).json()

    assert complete(grammar=None, disable_fallback=False)["choices"][0]["text"] == "yes"
    assert complete(grammar="root")["error"]["message"].endswith("['choice', 'grammar']")


def test_the_description_states_a_seeds_bounds_exactly(schema):
    seed = schema.raw_schema["components"]["schemas"]["TaskBody"]["properties"]["seed"]["anyOf"][0]
    assert (str(seed["minimum"]), str(seed["exclusiveMaximum"])) == (str(-(2**63)), str(2**64))
