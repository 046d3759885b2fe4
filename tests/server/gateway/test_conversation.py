import pytest

from tests.server.gateway.support import WEATHER_TOOL, chunk, events
from upwell_client import Client
from upwell_server.apis.openai.chat import ChatCompletionBody
from upwell_server.gateway.http.routes.conversation import TurnBody
from upwell_server.gateway.http.routes.tasks import TaskBody

GREEDY = {"temperature": 0, "max_tokens": 6}


def test_a_conversation_gets_an_id_and_remembers_until_it_is_deleted(tiny_server, http):
    url = f"{tiny_server.gateway_url}/conversation"
    first = http.post(url, json=GREEDY | {"message": "My name is Ada.", "system": "Be brief."}).json()
    session_id = first["session_id"]
    assert http.post(url, json={"message": "Hi", "max_tokens": 1}).json()["session_id"] != session_id
    assert http.post(url, json={"message": "a b " * 900, "session_id": session_id}).status_code == 400
    second = events(
        http.post(url, json=GREEDY | {"message": "Who am I?", "session_id": session_id, "stream": True}).text
    )
    assert {each["session_id"] for each in second} == {session_id} and second[-1]["finish_reason"]
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "My name is Ada."},
        {"role": "assistant", "content": first["text"]},
        {"role": "user", "content": "Who am I?"},
    ]
    with Client(tiny_server.grpc_url) as direct:
        reply = {"role": "assistant", "content": direct.chat(history, **GREEDY).text}
    assert "".join(each["text"] for each in second) == reply["content"]
    assert http.get(f"{url}/{session_id}").json()["messages"] == [*history, reply]
    assert http.delete(f"{url}/{session_id}").status_code == 204
    assert http.get(f"{url}/{session_id}").status_code == 404
    # Its caller counts on a history. An id of the caller's own starts afresh.
    for id, status in [(session_id, 404), ("my-own-id", 200)]:
        assert http.post(url, json=GREEDY | {"message": "Hi", "session_id": id}).status_code == status


def test_reasoning_is_a_field_of_its_own(url, http, script):
    script.chunks = [chunk("Hello", "stop", reasoning="Hm.")]
    reply = http.post(f"{url}/conversation", json={"message": "Hi"}).json()
    assert (reply["text"], reply["reasoning"]) == ("Hello", "Hm.")


@pytest.mark.parametrize("path", ["/conversation", "/tasks"])
def test_no_field_of_chat_completions_that_alters_an_answer_is_ignored(path):
    body = {"/conversation": TurnBody, "/tasks": TaskBody}[path]
    harmless = {"stream_options", "user", "parallel_tool_calls", "function_call", "echo", "best_of", "store"}
    harmless |= {"metadata", "safety_identifier", "verbosity", "service_tier", "prediction", "moderation"}
    ignored = {name for name in ChatCompletionBody.model_fields if name not in body.model_fields}
    assert {name for name in ignored - harmless if not name.startswith("prompt_cache_")} == set()


def test_a_turn_follows_a_format_and_refuses_what_it_has_no_room_for(url, http, script):
    def turn(**fields):
        return http.post(f"{url}/conversation", json={"message": "Hi"} | fields)

    for name, value in {"tools": [WEATHER_TOOL], "n": 2, "logprobs": True, "lora_name": "/tmp/a"}.items():
        assert turn(**{name: value}).json()["error"].startswith(f"{name} is not supported")
    assert (
        turn(response_format={"type": "json_object"}, max_completion_tokens=3, min_p=0.5).status_code == 200
    )
    (params,) = (request.params for request in script.asked)
    assert (params.structured_outputs, params.max_tokens, params.min_p) == ({"json_object": True}, 3, 0.5)
