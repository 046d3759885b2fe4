"""Malformed tensors and parameters at every Triton model: each is answered, or refused as invalid."""

import math
from collections import Counter
from pathlib import Path

import grpc
import httpx
import msgspec
import pytest
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.fuzz import routes, tensors, values
from tests.fuzz.examples import for_each
from tests.fuzz.routes import Outcome
from upwell_engine import SamplingParams
from upwell_engine.errors import InvalidArgument

pytestmark = pytest.mark.slow
BUILT_IN = sorted(
    path.parent.name for path in Path(__file__).parents[2].glob("model_repository/*/config.pbtxt")
)
EXPORTED = [
    "mood",
    "mood_text",
    "mood_tokenize",
    "mood_classify",
    "vectors",
    "vectors_text",
    "ranker_pair",
    "animals_image",
    "causal",
    "vision",
]


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.http_url, timeout=routes.SECONDS, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def stub(server):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.grpc_address, options) as channel:
        yield GRPCInferenceServiceStub(channel)


def stalls_in_triton(request, config):
    """An ensemble that is asked only for outputs that need a flag."""
    is_unwanted = request.outputs and "text_output" not in request.outputs
    return config["name"] in ("ensemble", "ensemble_unary") and is_unwanted


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("model", BUILT_IN + EXPORTED)
def test_a_malformed_request_harms_nothing(http, stub, unharmed, model, protocol):
    metadata, config = (http.get(f"/v2/models/{model}{part}").json() for part in ("", "/config"))
    if model in ("ensemble", "ensemble_unary"):
        # Their steps require these, so a request that is to be answered needs them.
        for each in config["input"]:
            each["optional"] = each["name"] not in ("text_input", "max_tokens")
    if protocol == "http":
        connection, ways = http, [routes.http_infer, routes.http_generate]
    else:
        connection, ways = stub, [routes.grpc_unary, routes.grpc_stream]
    if config.get("model_transaction_policy", {}).get("decoupled"):
        del ways[0]

    def send(example):
        way, variant, request = example
        outcome = way(connection, model, request, variant)
        assert outcome is not Outcome.NOTHING or stalls_in_triton(request, config)
        return outcome

    examples = st.tuples(st.sampled_from(ways), st.booleans(), tensors.requests(metadata, config))
    outcomes = Counter(for_each(examples, 25, send))
    print(model, protocol, {outcome.name: count for outcome, count in outcomes.items()})
    # Or the strategies have drifted from the model, and test only Triton.
    assert outcomes[Outcome.ANSWERED], outcomes


def test_sampling_parameters_are_refused_or_reach_the_engine_unchanged():
    def cross(given):
        try:
            params = SamplingParams.from_dict(given)
        except InvalidArgument as error:
            assert len(str(error).encode()) < 1000
            return False
        sent = msgspec.msgpack.encode(params.to_dict())
        assert SamplingParams.from_dict(msgspec.msgpack.decode(sent)) == params
        return True

    assert set(for_each(values.sampling, 300, cross)) == {False, True}


@pytest.mark.parametrize("route", ["ensemble/generate_stream", "ensemble_unary/generate"])
@pytest.mark.parametrize(
    ("given", "cause"), [({"text_input": "a"}, "max_tokens is missing"), ({"max_tokens": 1}, "QUERY")]
)
def test_an_ensemble_names_a_missing_input(http, route, given, cause):
    response = http.post(f"/v2/models/{route}", json=given | {"top_k": 1})
    assert response.status_code == 400 and cause in response.text


NO_ROWS = "a batch must have at least one row"


@pytest.mark.parametrize(
    ("model", "datatype", "names", "rows", "cause"),
    [
        ("generation_unary", "INT32", ["input_ids", "max_tokens"], 0, NO_ROWS),
        ("mood", "INT64", ["input_ids"], 0, NO_ROWS),
        ("generation_unary", "INT32", ["top_k", "max_tokens"], 1, "input_ids is missing"),
        ("generation_unary", "INT32", ["input_ids", "top_k"], 1, "max_tokens is missing"),
        ("mood", "INT64", ["attention_mask"], 1, "input_ids is missing"),
    ],
)
def test_what_triton_lets_through_is_refused_by_the_model(stub, model, datatype, names, rows, cause):
    request = tensors.Request([tensors.Tensor(name, datatype, [rows, 1], [1], 1) for name in names])
    with pytest.raises(grpc.RpcError) as refusal:
        stub.ModelInfer(routes.grpc_message(model, request, typed=False), timeout=routes.SECONDS)
    assert refusal.value.details() == f"INVALID_ARG: {cause}"


@pytest.mark.parametrize("logits", [[math.nan, 0], [math.inf, 0], [-math.inf], [-math.inf, 0]])
def test_logits_that_rank_no_label_first_are_refused(http, stub, logits):
    labels = http.get("/v2/models/mood_classify").json()["inputs"][0]["shape"][1]
    request = tensors.Request([tensors.Tensor("logits", "FP32", [1, labels], logits, labels)])
    expected = Outcome.ANSWERED if logits == [-math.inf, 0] else Outcome.REFUSED_BY_MODEL
    assert routes.grpc_unary(stub, "mood_classify", request, typed=False) is expected
