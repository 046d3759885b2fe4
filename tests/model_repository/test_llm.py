"""The vLLM contract, on `llm` and `llm_unary`."""

import json
import re
import socket
from contextlib import closing
from dataclasses import fields
from http.client import HTTPConnection
from pathlib import Path

import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.model_repository.wire import (
    HTTP,
    events,
    generate,
    infer,
    post,
    start,
    strict_json,
    wait_until_idle,
)
from tests.support.serving import wait_for
from upwell_engine import SamplingParams

MANUAL = Path(__file__).parents[2] / "docs/reference/triton-models.md"
PROMPT = "Once upon a time"
GREEDY = {"temperature": 0, "max_tokens": 24}
EVERY_FLAG = {
    f"return_{name}": True
    for name in (
        "finish_reason",
        "cumulative_logprob",
        "logprobs",
        "num_input_tokens",
        "num_output_tokens",
        "token_ids",
    )
}


def test_a_whole_answer_is_one_response_that_repeats_the_prompt(tiny_server, reference):
    responses = start(tiny_server, "llm", text_input=PROMPT, sampling_parameters=GREEDY).rest()
    assert responses == [{"text_output": [PROMPT + reference.text(reference.greedy(PROMPT, 24))]}]


def test_a_stream_sends_deltas_and_every_flagged_output(tiny_server, reference):
    params = GREEDY | {"logprobs": 2}
    responses = start(
        tiny_server, "llm", text_input=PROMPT, stream=True, sampling_parameters=params, **EVERY_FLAG
    ).rest()
    prompt, ids = reference.ids(PROMPT), reference.greedy(PROMPT, 24)
    assert "".join(r["text_output"][0] for r in responses) == reference.text(ids)
    assert [id for r in responses for id in r["token_ids"]] == ids
    assert [r["finish_reason"] for r in responses] == [["None"]] * (len(responses) - 1) + [["length"]]
    assert all(r["num_output_tokens"] == [len(r["token_ids"])] for r in responses)
    assert all(r["num_input_tokens"] == [len(prompt)] for r in responses)

    positions = [position for r in responses for position in strict_json(r["logprobs"][0])]
    chosen = [next(iter(position.items())) for position in positions]
    expected = reference.logprobs(prompt + ids)[-24:]
    assert [int(id) for id, _ in chosen] == ids
    assert [item["logprob"] for _, item in chosen] == pytest.approx(expected, abs=0.02)
    assert all([item["rank"] for item in position.values()] == [1, 2] for position in positions)
    spelled = bytes(byte for id, item in chosen if int(id) > 2 for byte in item["bytes"])
    assert spelled.decode(errors="replace") == reference.text(ids)
    assert responses[-1]["cumulative_logprob"] == pytest.approx([sum(expected)], abs=0.1)


@pytest.mark.parametrize("protocol", [tritonclient.grpc, tritonclient.http])
def test_unary_calls(tiny_server, reference, protocol):
    outputs = infer(
        tiny_server,
        "llm_unary",
        protocol,
        text_input=PROMPT,
        sampling_parameters=GREEDY,
        exclude_input_in_output=True,
    )
    assert outputs == {"text_output": [reference.text(reference.greedy(PROMPT, 24))]}


def test_generate_takes_parameters_as_strings_or_numbers(tiny_server, reference):
    text = reference.text(reference.greedy(PROMPT, 24))
    whole = generate(
        tiny_server, "llm", text_input=PROMPT, parameters={"temperature": "0", "max_tokens": "24"}
    )
    assert whole["text_output"] == PROMPT + text
    streamed = post(
        tiny_server, "llm", "generate_stream", text_input=[PROMPT], stream=True, top_p=0.5, **GREEDY
    )
    assert "".join(event["text_output"] for event in events(streamed.text)) == text


def test_generate_takes_a_request_id(tiny_server):
    request = {"text_input": PROMPT, "parameters": {"stream": False, "temperature": 0}}
    named = generate(tiny_server, "llm", id="42", **request)
    assert (named["id"], named["text_output"]) == (
        "42",
        generate(tiny_server, "llm", **request)["text_output"],
    )


def test_the_parameters_of_tritons_openai_frontend(tiny_server):
    def ask(**params):
        return infer(tiny_server, "llm_unary", text_input="a", sampling_parameters=params, **EVERY_FLAG)

    assert ask(logprobs=False, **GREEDY) == ask(**GREEDY)
    assert ask(logprobs=True, **GREEDY) == ask(logprobs=1, **GREEDY) != ask(**GREEDY)
    guide = {"json": None, "regex": None, "choice": ["yes"], "grammar": None, "disable_fallback": False}
    assert ask(guided_decoding=json.dumps(guide))["text_output"] == ["ayes"]


def test_the_tensor_replaces_the_request_parameters(tiny_server):
    request = {
        "text_input": PROMPT,
        "parameters": {"max_tokens": 3, "ignore_eos": True},
        "return_token_ids": True,
    }
    assert len(start(tiny_server, "llm", **request).rest()[0]["token_ids"]) == 3
    replaced = start(tiny_server, "llm", sampling_parameters={"ignore_eos": True}, **request)
    assert len(replaced.rest()[0]["token_ids"]) == 16


def test_input_ids_stand_in_for_text(tiny_server, reference):
    by_ids = infer(tiny_server, "llm_unary", input_ids=reference.ids(PROMPT), sampling_parameters=GREEDY)
    assert by_ids == infer(tiny_server, "llm_unary", text_input=PROMPT, sampling_parameters=GREEDY)


def test_only_requested_outputs_are_sent(tiny_server):
    (response,) = start(tiny_server, "llm", text_input=PROMPT, outputs=["finish_reason"], **EVERY_FLAG).rest()
    assert list(response) == ["finish_reason"]


def test_choices_split_by_their_counts(tiny_server):
    params = {"n": 3, "seed": 2**64 - 1, "max_tokens": 60, "ignore_eos": True}
    request = {
        "text_input": PROMPT,
        "sampling_parameters": params,
        "exclude_input_in_output": True,
    } | EVERY_FLAG
    whole = infer(tiny_server, "llm_unary", **request)
    assert whole["num_output_tokens"] == [60] * 3
    assert len(set(whole["text_output"])) == 3
    texts, ids = ["", "", ""], [[], [], []]
    for response in start(tiny_server, "llm", stream=True, **request).rest():
        joined = iter(response["token_ids"])
        for index, count in enumerate(response["num_output_tokens"]):
            texts[index] += response["text_output"][index]
            ids[index] += [next(joined) for _ in range(count)]
    assert texts == whole["text_output"]
    assert [id for choice in ids for id in choice] == whole["token_ids"]


def test_beams_carry_their_scores(tiny_server, reference):
    expected = reference.generate(
        PROMPT, 6, num_beams=3, num_return_sequences=3, output_scores=True, return_dict_in_generate=True
    )
    params = {"num_beams": 3, "n": 3, "max_tokens": 6}
    outputs = infer(tiny_server, "llm_unary", text_input=PROMPT, sampling_parameters=params)
    assert outputs["text_output"] == [reference.text(ids) for ids in expected.sequences]
    assert outputs["beam_score"] == pytest.approx(expected.sequences_scores.tolist(), abs=0.01)


@pytest.mark.parametrize("max_tokens", [0, 80])
def test_prompt_logprobs_come_once(tiny_server, reference, max_tokens):
    params = {"prompt_logprobs": 0, "max_tokens": max_tokens, "ignore_eos": True}
    request = {"text_input": PROMPT, "stream": True, "sampling_parameters": params} | EVERY_FLAG
    first, *later = start(tiny_server, "llm", **request).rest()
    nothing, *positions = strict_json(first["prompt_logprobs"][0])
    scores = [item["logprob"] for position in positions for item in position.values()]
    assert nothing is None
    assert scores == pytest.approx(reference.logprobs(reference.ids(PROMPT)), abs=0.02)
    assert not any("prompt_logprobs" in response for response in later)


def test_flags_without_the_logprobs_parameter_stay_strict_json(tiny_server):
    answer = generate(tiny_server, "llm", text_input=PROMPT, **GREEDY, **EVERY_FLAG)
    assert answer["logprobs"] == "null"
    assert answer["cumulative_logprob"] < 0


def test_the_context_ends_a_long_answer(tiny_server):
    answer = generate(tiny_server, "llm", input_ids=[7] * 2045, ignore_eos=True, max_tokens=10, **EVERY_FLAG)
    assert (answer["finish_reason"], answer["num_output_tokens"]) == ("length", 3)


BAD_REQUESTS = [
    ({"text_input": ""}, "text_input must not be empty"),
    ({"input_ids": []}, "input_ids must not be empty"),
    ({"stream": False}, "exactly one of text_input and input_ids"),
    ({"text_input": "a", "input_ids": [5]}, "exactly one of text_input and input_ids"),
    ({"text_input": b"ab\xff"}, "text_input is not valid UTF-8 at byte 2"),
    ({"text_input": "a" * 3000}, "limit is 2048"),
    ({"text_input": "a" * 100_000}, "limit is 2048"),
    ({"text_input": "a" * (8 * 2**20 + 1)}, "text_input may hold at most 8388608 bytes"),
    ({"input_ids": [5] * (2**21 + 1)}, "input_ids may hold at most 2097152 items"),
    ({"input_ids": [5, 259]}, "from 0 to 258"),
    ({"input_ids": [-1]}, "from 0 to 258"),
    ({"text_input": "a", "stream": True, "exclude_input_in_output": False}, "exclude_input_in_output"),
    *(
        ({"text_input": "a", "sampling_parameters": params}, message)
        for params, message in [
            ({"temperature": -1}, "temperature must be a number from 0 to 1000"),
            ({"max_token": 5}, "did you mean max_tokens"),
            ({"stop": "\ud800"}, "stop is not valid UTF-8"),
            ({"\ud800": 1}, "unknown parameter"),
            ({"seed": 2**64}, "seed must be"),
            ({"logit_bias": {"999": 1}}, "logit_bias"),
            ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
            ('{"top_p": NaN}', "top_p must be"),
            ("{", "sampling_parameters must be valid JSON"),
            ("[" * 100_000, "sampling_parameters must be valid JSON"),
            ("[]", "sampling_parameters must be a JSON object"),
        ]
    ),
]


def test_bad_requests_fail_alone_and_name_the_cause(tiny_server):
    good = {
        "text_input": PROMPT,
        "stream": True,
        "sampling_parameters": {"seed": 1, "min_tokens": 150, "max_tokens": 150},
    }
    solo = start(tiny_server, "llm", **good).text()
    neighbours = []
    for number, (request, message) in enumerate(BAD_REQUESTS):
        if number % 8 == 0:
            neighbours.append(start(tiny_server, "llm", **good))
        error = start(tiny_server, "llm", **request).error()
        assert error.startswith("INVALID_ARG: ") and message in error, error
    assert [stream.text() for stream in neighbours] == [solo] * 3


@pytest.mark.parametrize(
    ("values", "status", "message"),
    [
        ({"sampling_parameters": {"top_k": -5}}, "400", "INVALID_ARG: top_k"),
        ({"stream": True}, "400", "INVALID_ARG: stream must be false"),
        ({"sampling_parameters": {"timeout": 1e-6}}, "503", "DEADLINE_EXCEEDED: "),
    ],
)
def test_http_statuses(tiny_server, values, status, message):
    with pytest.raises(InferenceServerException) as caught:
        infer(tiny_server, "llm_unary", tritonclient.http, text_input=PROMPT, **values)
    assert caught.value.status() == status
    assert caught.value.message().startswith(message)


def test_a_stalled_reader_holds_up_nobody_and_loses_nothing(tiny_server):
    body = {
        "text_input": PROMPT,
        "seed": 3,
        "max_tokens": 300,
        "ignore_eos": True,
        "logprobs": 20,
    } | EVERY_FLAG
    body["exclude_input_in_output"] = True
    with closing(HTTPConnection(tiny_server.http_address, timeout=60)) as stalled:
        stalled.connect()
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32_768)
        stalled.request("POST", "/v2/models/llm/generate_stream", json.dumps(body | {"stream": True}))
        normal = generate(tiny_server, "llm", **body)
        wait_until_idle(tiny_server)
        received = events(stalled.getresponse().read().decode())
    assert "".join(event["text_output"] for event in received) == normal["text_output"]
    chosen = [int(next(iter(position))) for event in received for position in json.loads(event["logprobs"])]
    assert chosen == normal["token_ids"]


def test_metrics_count_every_model(own_server):
    own_server.load("ensemble_unary")
    wait_until_idle(own_server)
    gains = {
        ("llm_requests_total", "success"): 2,
        ("llm_requests_total", "invalid"): 2,
        ("llm_prompt_tokens_total", None): 80,
        ("llm_tokens_generated_total", None): 12,
        ("llm_prefix_cache_hit_tokens_total", None): 32,
        ("llm_request_latency_seconds_count", None): 2,
        ("llm_time_to_first_token_seconds_count", None): 2,
        ("llm_time_per_output_token_seconds_count", None): 2,
    }

    def read():
        return {key: own_server.metric(key[0], **({"outcome": key[1]} if key[1] else {})) for key in gains}

    own_server.settle()
    before = read()
    generate(own_server, "llm", text_input="metrics " * 5, max_tokens=5, ignore_eos=True)
    generate(own_server, "ensemble_unary", text_input="metrics " * 5, max_tokens=7, end_id=-1)
    post(own_server, "llm", text_input="")
    post(own_server, "ensemble_unary", text_input="", max_tokens=1)
    wait_for(lambda: read() == {key: before[key] + gain for key, gain in gains.items()}, 20)
    assert own_server.metric("llm_kv_blocks_total") == 2**15


def test_the_documented_metrics_are_the_published_ones(tiny_server):
    wait_until_idle(tiny_server)
    lines = HTTP.get(tiny_server.metrics_url).text.splitlines()
    published = {line.split()[2] for line in lines if line.startswith("# TYPE llm_")}
    documented = set(re.findall(r"^\| `(llm_\w+)` \| (?:counter|gauge|histogram)", MANUAL.read_text(), re.M))
    assert published == documented - {"llm_kernel_fallback"}


def test_every_sampling_parameter_is_documented():
    page = MANUAL.with_name("sampling-parameters.md").read_text()
    assert [field.name for field in fields(SamplingParams) if f"| `{field.name}` |" not in page] == []


def test_info_comes_from_the_engine(tiny_server, tiny_llama):
    info = json.loads(generate(tiny_server, "llm_info")["info"])
    assert (info["model"], info["max_model_len"], info["eos_token_ids"]) == (tiny_llama, 2048, [2])
    assert json.loads(infer(tiny_server, "llm_info")["info"][0]) == info


@pytest.mark.parametrize("model", ["llm", "generation", "ensemble"])
def test_unary_twins_have_the_same_tensors(tiny_server, model):
    streaming, unary = (
        HTTP.get(f"{tiny_server.http_url}/v2/models/{m}").json() for m in (model, f"{model}_unary")
    )
    assert (streaming["inputs"], streaming["outputs"]) == (unary["inputs"], unary["outputs"])


def test_no_model_process_loads_torch(tiny_server):
    stubs = [process for process in tiny_server.processes() if "backend_stub" in process.cmdline()[0]]
    assert len(stubs) >= 7
    assert [
        stub.cmdline()[1] for stub in stubs if "libtorch" in Path(f"/proc/{stub.pid}/maps").read_text()
    ] == []
