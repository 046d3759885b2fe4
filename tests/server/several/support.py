import functools
import json

import torch

from tests.model_repository.wire import HTTP
from tests.support.checkpoints import load_reference

PROMPT = "Once upon a time"
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}


def continuation(network, tokenizer):
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        for _ in range(GREEDY["max_tokens"]):
            ids = torch.cat([ids, network(ids).logits[:, -1:].argmax(-1)], 1)
    return tokenizer.decode(ids[0, -GREEDY["max_tokens"] :], skip_special_tokens=True)


@functools.cache
def expected(folder):
    """What transformers says."""
    return continuation(*load_reference(folder))


def ask(url, model, **more):
    return HTTP.post(f"{url}/v1/completions", json={"model": model, "prompt": PROMPT} | GREEDY | more)


def answer(url, model, **more):
    response = ask(url, model, **more)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def on_triton(server, model, **more):
    body = {"text_input": PROMPT, "exclude_input_in_output": True}
    body["sampling_parameters"] = json.dumps(GREEDY | more)
    reply = HTTP.post(f"{server.http_url}/v2/models/{model}/generate", json=body).json()
    return reply.get("text_output", reply)


def listed(url):
    return [each["id"] for each in HTTP.get(f"{url}/v1/models").json()["data"]]


def say(url, model, message, session_id="talk"):
    body = {"model": model, "message": message, "session_id": session_id, "max_tokens": 2}
    HTTP.post(f"{url}/conversation", json=body).raise_for_status()


def heard(url, model, session_id="talk"):
    messages = HTTP.get(f"{url}/conversation/{session_id}", params={"model": model}).json()["messages"]
    return [each["content"] for each in messages if each["role"] == "user"]
