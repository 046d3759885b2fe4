import functools
import operator

import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_huggingface import HuggingFaceEndpoint
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI

from tests.clients import script

TOOL = tool(script.weather)


class Forecast(pydantic.BaseModel):
    sky: str
    degrees: int


@pytest.fixture
def headers(server):
    return {"headers": {"Authorization": f"Bearer {server.key}"}}


@pytest.fixture(params=["openai", "responses", "ollama"])
def model(request, server, headers):
    if request.param == "ollama":
        return ChatOllama(base_url=server.url, model=server.model, client_kwargs=headers)
    api = {"use_responses_api": True} if request.param == "responses" else {}
    return ChatOpenAI(base_url=f"{server.url}/v1", api_key=server.key, model=server.model, **api)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_runs_to_its_end(model, stream):
    model, messages = model.bind_tools([TOOL]), [HumanMessage(script.ASK)]

    def ask():
        return functools.reduce(operator.add, model.stream(messages)) if stream else model.invoke(messages)

    (call,) = (reply := ask()).tool_calls
    assert (call["args"], reply.text) == ({"city": "Köln"}, "")
    messages += [reply, TOOL.invoke(call)]
    assert ask().text == script.ANSWER


def test_typed_output(model):
    assert model.with_structured_output(Forecast).invoke(script.RESULTS["Paris"]) == Forecast(**script.TYPED)


def test_tgi(server, headers):
    model = HuggingFaceEndpoint(endpoint_url=server.url, server_kwargs=headers)
    # A reply starts from a token that the template writes.
    prompt = f"<|cue{list(script.REPLIES).index('')}|>"
    assert model.invoke(prompt) == script.GREETING
    assert "".join(model.stream(prompt)).startswith(script.GREETING)
