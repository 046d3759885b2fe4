"""The TensorRT-LLM contract, on `ensemble`, `ensemble_unary` and their steps."""

import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.model_repository.wire import events, generate, infer, post, start, wait_until_idle
from tests.support.serving import wait_for

PROMPT = "Once upon a time"
PROMPTS = ["a", "a longer one", "猫🙂"]


def llm_texts(server, prompt, **params):
    request = {"text_input": prompt, "sampling_parameters": params, "exclude_input_in_output": True}
    return infer(server, "llm_unary", **request)["text_output"]


def ensemble_texts(server, prompt, **values):
    return infer(server, "ensemble_unary", text_input=prompt, exclude_input_in_output=True, **values)[
        "text_output"
    ]


@pytest.mark.parametrize("protocol", [tritonclient.grpc, tritonclient.http])
def test_unary_output_is_greedy_flat_and_repeats_the_prompt(tiny_server, reference, protocol):
    outputs = infer(
        tiny_server, "ensemble_unary", protocol, text_input=PROMPT, max_tokens=12, temperature=0.7
    )
    assert outputs == {"text_output": [PROMPT + reference.text(reference.greedy(PROMPT, 12))]}


def test_nvidias_curl_example(tiny_server, reference):
    body = {
        "text_input": PROMPT,
        "max_tokens": 12,
        "bad_words": "",
        "stop_words": "",
        "pad_id": 2,
        "end_id": 2,
    }
    text = reference.text(reference.greedy(PROMPT, 12))
    assert generate(tiny_server, "ensemble", **body)["text_output"] == PROMPT + text
    streamed = post(tiny_server, "ensemble", "generate_stream", stream=True, accumulate_tokens=True, **body)
    assert "".join(event["text_output"] for event in events(streamed.text)) == text


def test_concurrent_streams_are_ordered_and_whole(tiny_server, reference):
    # Biased towards the bytes of these characters, so that many of them straddle two responses.
    bias = {"logit_bias": dict.fromkeys(reference.ids("é猫 "), 9)}
    requests = [
        {"max_tokens": 200, "top_p": 1, "seed": seed, "end_id": -1, "sampling_parameters": bias}
        for seed in range(8)
    ]
    streams = [
        start(tiny_server, "ensemble", text_input=PROMPT, stream=True, **request) for request in requests
    ]
    texts = [stream.text() for stream in streams]
    assert texts == [ensemble_texts(tiny_server, PROMPT, **request)[0] for request in requests]
    assert texts[0] == llm_texts(tiny_server, PROMPT, max_tokens=200, seed=0, ignore_eos=True, **bias)[0]
    assert "é" in "".join(texts)


def test_postprocessing_joins_a_character_across_responses(tiny_server, reference):
    pieces = []
    for id in reference.ids("猫🙂"):
        state = {"stream": "split", "unfinished": True}
        pieces += infer(
            tiny_server, "postprocessing", TOKENS_BATCH=id, SEQUENCE_LENGTH=1, STREAM_STATE=state
        )["OUTPUT"]
    assert pieces == ["", "", "猫", "", "", "", "🙂"]


@pytest.mark.parametrize(("seed", "least"), [("seed", "min_tokens"), ("random_seed", "min_length")])
def test_sampling_tensors_mean_what_llms_parameters_do(tiny_server, seed, least):
    shared = {"max_tokens": 30, "temperature": 0.9, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3}
    shared |= {"presence_penalty": 0.4, "frequency_penalty": 0.3}
    eager_to_end = {"logit_bias": {"2": 100}}
    texts = ensemble_texts(
        tiny_server, PROMPT, **shared, **{seed: 5, least: 20}, sampling_parameters=eager_to_end
    )
    assert texts == llm_texts(tiny_server, PROMPT, **shared, seed=5, min_tokens=20, **eager_to_end)
    assert len(texts[0]) > 10


def test_top_p_among_the_sampling_parameters_turns_sampling_on(tiny_server):
    request = {"max_tokens": 30, "temperature": 2, "seed": 5}
    sampled = ensemble_texts(tiny_server, PROMPT, sampling_parameters={"top_p": 0.9}, **request)
    assert sampled == ensemble_texts(tiny_server, PROMPT, top_p=0.9, **request)
    assert sampled != ensemble_texts(tiny_server, PROMPT, **request)


def test_llamaindexs_greedy_settings(tiny_server, reference):
    texts = ensemble_texts(tiny_server, PROMPT, max_tokens=12, top_k=1, top_p=0, beam_width=1, random_seed=1)
    assert texts == [reference.text(reference.greedy(PROMPT, 12))]


def test_end_id_replaces_the_checkpoints_and_is_left_out(tiny_server, reference):
    ids = reference.greedy(PROMPT, 12)
    assert ensemble_texts(tiny_server, PROMPT, max_tokens=12, end_id=ids[5]) == [
        reference.text(ids[: ids.index(ids[5])])
    ]
    request = {"text_input": PROMPT, "max_tokens": 9, "sampling_parameters": {"logit_bias": {"2": 100}}}
    request |= {"return_num_output_tokens": True, "return_num_input_tokens": True}
    ended = infer(tiny_server, "ensemble_unary", **request)
    assert ended == {"text_output": [PROMPT], "num_input_tokens": [[16]], "num_output_tokens": [[1]]}
    assert infer(tiny_server, "ensemble_unary", end_id=1048576, **request)["num_output_tokens"] == [[9]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_word_counts_only_after_min_tokens(tiny_server, reference, stream):
    always_x = {"logit_bias": {reference.ids("x")[0]: 100}}
    request = {"text_input": "x", "max_tokens": 99, "stop_words": "x", "min_tokens": 70, "stream": stream}
    assert start(tiny_server, "ensemble", sampling_parameters=always_x, **request).text() == "x" * (
        71 - stream
    )


def test_stop_and_bad_words_on_real_text(smollm_server):
    prompt = "Monday, Tuesday, Wednesday,"
    (free,) = ensemble_texts(smollm_server, prompt, max_tokens=12)
    assert free.startswith(" Thursday, Friday")
    request = {"max_tokens": 12, "stop_words": ["Tuesday", "sday, Fri"]}
    assert (
        start(smollm_server, "ensemble", text_input=prompt, stream=True, **request).text() == " Thursday, Fri"
    )
    assert start(smollm_server, "ensemble", text_input=prompt, **request).text() == prompt + " Thursday, Fri"
    assert "Thursday" not in ensemble_texts(smollm_server, prompt, max_tokens=12, bad_words=["Thursday"])[0]


def test_log_probs(tiny_server, reference):
    expected = reference.logprobs(reference.ids(PROMPT) + reference.greedy(PROMPT, 12))[-12:]
    request = {"text_input": PROMPT, "max_tokens": 12, "return_log_probs": True}
    whole = infer(tiny_server, "ensemble_unary", **request)
    assert whole["output_log_probs"][0][0] == pytest.approx(expected, abs=0.02)
    assert whole["cum_log_probs"][0] == pytest.approx([sum(expected)], abs=0.1)
    responses = start(tiny_server, "ensemble", stream=True, **request).rest()
    assert [p for r in responses for p in r["output_log_probs"][0][0]] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("stream", [False, True])
def test_beams_arrive_together_best_first(tiny_server, reference, stream):
    beams = reference.generate(PROMPT, 6, num_beams=3, num_return_sequences=3, length_penalty=2.0)
    request = {"text_input": PROMPT, "max_tokens": 6, "beam_width": 3, "length_penalty": 2.0}
    (response,) = start(
        tiny_server, "ensemble", stream=stream, exclude_input_in_output=True, **request
    ).rest()
    assert response["text_output"] == [reference.text(ids[16:]) for ids in beams]


def test_a_batch_that_fills_every_slot_gives_one_up_to_another_caller(tiny_server):
    wait_until_idle(tiny_server)
    tiny_server.settle()
    before = tiny_server.metric("llm_preemptions_total")
    row = {"input_ids": [5], "max_tokens": [2000], "end_id": [-1], "stream": [True]}
    batch = start(tiny_server, "generation", **{name: [value] * 64 for name, value in row.items()})
    wait_for(lambda: tiny_server.metric("llm_active_requests") == 64)
    llm_texts(tiny_server, "a", max_tokens=1)
    batch.cancel()
    wait_until_idle(tiny_server)
    assert tiny_server.metric("llm_preemptions_total") == before + 1


def test_a_batch_of_several_sequences_each(tiny_server):
    expected = [
        llm_texts(tiny_server, prompt, max_tokens=40 + row, top_k=50, seed=row, n=2)
        for row, prompt in enumerate(PROMPTS)
    ]
    request = {
        "text_input": [[prompt] for prompt in PROMPTS],
        "max_tokens": [[40], [41], [42]],
        "seed": [[0], [1], [2]],
        "top_k": [[50]] * 3,
        "num_return_sequences": [[2]] * 3,
        "exclude_input_in_output": [[True]] * 3,
    }
    flat = infer(tiny_server, "ensemble_unary", **request)["text_output"]
    assert flat == [text for row in expected for text in row]

    rows = start(tiny_server, "ensemble", **request).rest()
    assert [(r["batch_index"], r["text_output"]) for r in rows] == [
        ([[i]], row) for i, row in enumerate(expected)
    ]

    joined = [["", ""] for _ in PROMPTS]
    for response in start(tiny_server, "ensemble", stream=[[True]] * 3, **request).rest():
        joined[response["batch_index"][0][0]][response["sequence_index"][0][0]] += response["text_output"][0]
    assert joined == expected


def test_each_step_works_alone(tiny_server, reference):
    encoded = infer(tiny_server, "preprocessing", QUERY=[["a"], ["abc"]])
    assert encoded["INPUT_ID"] == [[*reference.ids("a"), -1, -1], reference.ids("abc")]
    assert encoded["REQUEST_INPUT_LEN"] == [[1], [3]]
    ids = reference.ids(PROMPT) + reference.greedy(PROMPT, 5)
    generated = infer(tiny_server, "generation_unary", input_ids=reference.ids(PROMPT), max_tokens=5)
    assert generated == {"output_ids": [[ids]], "sequence_length": [[21]]}
    decoded = infer(tiny_server, "postprocessing", TOKENS_BATCH=[[ids, ids]], SEQUENCE_LENGTH=[[21, 4]])
    assert decoded == {"OUTPUT": [reference.text(ids), "Once"]}


TEXT = {"text_input": "a", "max_tokens": 4}


@pytest.mark.parametrize(
    ("model", "values", "message"),
    [
        ("ensemble_unary", TEXT | {"text_input": ""}, "text_input must not be empty"),
        ("ensemble_unary", TEXT | {"text_input": b"\xff"}, "text_input is not valid UTF-8"),
        ("ensemble_unary", TEXT | {"text_input": "a" * 3000}, "limit is 2048"),
        ("ensemble_unary", TEXT | {"text_input": "a" * 200_000}, "max_model_len (2048)"),
        ("ensemble_unary", TEXT | {"stream": True}, "stream must be false"),
        ("ensemble_unary", TEXT | {"max_tokens": 0}, "max_tokens must be at least 1"),
        ("ensemble_unary", TEXT | {"temperature": float("nan")}, "temperature must be"),
        ("ensemble_unary", TEXT | {"top_p": 1.5}, "top_p must be"),
        ("ensemble_unary", TEXT | {"beam_width": 0}, "beam_width must be an integer from 1"),
        ("ensemble_unary", TEXT | {"beam_width": 2, "num_return_sequences": 3}, "at most beam_width (2)"),
        ("ensemble_unary", TEXT | {"seed": 1, "random_seed": 2}, "seed and random_seed"),
        ("ensemble_unary", TEXT | {"stop_words": b"\xff"}, "stop_words is not valid UTF-8"),
        ("ensemble_unary", {"text_input": [["a"], ["a" * 3000]], "max_tokens": [[9], [9]]}, "limit is 2048"),
        (
            "generation_unary",
            {"input_ids": [5], "input_lengths": 2, "max_tokens": 1},
            "input_lengths must be",
        ),
        ("preprocessing", {"QUERY": [["a" * 3000], [""]]}, "limit is 2048"),
        ("postprocessing", {"TOKENS_BATCH": [-1], "SEQUENCE_LENGTH": 1}, "an id in TOKENS_BATCH"),
        ("postprocessing", {"TOKENS_BATCH": [5], "SEQUENCE_LENGTH": 2}, "SEQUENCE_LENGTH must be"),
        ("postprocessing", {"TOKENS_BATCH": [5], "SEQUENCE_LENGTH": [1, 1]}, "one length for each"),
        ("postprocessing", {"TOKENS_BATCH": [5], "SEQUENCE_LENGTH": 1, "STREAM_STATE": "7"}, "STREAM_STATE"),
    ],
)
def test_bad_requests_name_the_cause(tiny_server, model, values, message):
    with pytest.raises(InferenceServerException) as caught:
        infer(tiny_server, model, **values)
    assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"
    assert "INVALID_ARG: " in caught.value.message() and message in caught.value.message()


def test_the_example_of_a_users_own_ensemble(own_server):
    own_server.load("answer")
    prompt = "The key is under the mat.\nQuestion: Where is the key?\nAnswer:"
    params = {"temperature": 0, "max_tokens": 32, "stop": ".", "include_stop_str_in_output": True}
    expected = start(own_server, "llm", text_input=prompt, stream=True, sampling_parameters=params).text()
    body = {"passage": "The key is under the mat.", "question": "Where is the key?"}
    assert generate(own_server, "answer", **body)["answer"] == expected != ""
    streamed = post(own_server, "answer", "generate_stream", stream=True, **body)
    assert "".join(event["answer"] for event in events(streamed.text)) == expected
