import anthropic
import pydantic
import pytest

from tests.clients import script

TOOL = anthropic.beta_tool(script.weather)


class Forecast(pydantic.BaseModel):
    sky: str
    degrees: int


@pytest.fixture
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key=server.key) as client:
        yield client


@pytest.fixture
def ask(server):
    return lambda text: {"model": server.model, "messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_runs_to_its_end(client, ask, stream):
    options = {"max_tokens": 2048, "thinking": {"type": "enabled", "budget_tokens": 1024}, "stream": stream}
    runner = client.beta.messages.tool_runner(**ask(script.ASK), tools=[TOOL], system="Be brief.", **options)
    first, last = (each.get_final_message() if stream else each for each in runner)
    thinking, call = first.content
    assert (thinking.thinking, call.input, first.stop_reason) == (
        script.THOUGHT,
        {"city": "Köln"},
        "tool_use",
    )
    assert ([block.text for block in last.content], last.stop_reason) == ([script.ANSWER], "end_turn")
    # The second prompt holds the first.
    assert (
        last.usage.cache_read_input_tokens
        > first.usage.input_tokens + first.usage.cache_read_input_tokens - 32
    )


def test_the_count_of_tokens_is_that_of_the_answer(client, ask):
    asked = ask("Hi") | {"tools": [TOOL.to_dict()], "system": [{"type": "text", "text": "Be brief."}]}
    answer = client.messages.create(max_tokens=64, **asked)
    anthropic.types.Message.model_validate(answer.model_dump())
    assert answer.content[0].text == script.GREETING
    read = answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    assert client.messages.count_tokens(**asked).input_tokens == read


def test_typed_output(client, ask):
    answer = client.messages.parse(**ask(script.RESULTS["Paris"]), max_tokens=64, output_format=Forecast)
    assert answer.parsed_output == Forecast(**script.TYPED)


def test_a_stop_sequence_is_named(client, ask):
    answer = client.messages.create(**ask("Hi"), max_tokens=64, stop_sequences=["never", " there"])
    assert (answer.content[0].text, answer.stop_reason) == ("Hello", "stop_sequence")
    assert answer.stop_sequence == " there"


def test_models_and_errors(client, ask, server):
    assert [model.id for model in client.models.list()] == [
        server.model,
        "embedder_text",
        "ranker_pair",
        "ranker_text",
    ]
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.create(**ask("Hi"), max_tokens=1)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(**ask("Hi") | {"model": "other"}, max_tokens=1, stream=True)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**ask("word " * 20_000), max_tokens=1)
