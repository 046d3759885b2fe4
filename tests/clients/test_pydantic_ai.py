import asyncio

import pydantic
import pytest
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.messages import ThinkingPart

from tests.clients import script


class Forecast(pydantic.BaseModel):
    sky: str
    degrees: int


@pytest.fixture(params=["openai", "openai-chat"])
def model(request, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    return f"{request.param}:{server.model}"


def test_a_tool_loop_runs_to_its_end(model):
    result = Agent(model, instructions="Be brief.", tools=[script.weather]).run_sync(script.ASK)
    parts = [part for message in result.all_messages() for part in message.parts]
    assert result.output == script.ANSWER and sum(isinstance(part, ThinkingPart) for part in parts) == 1


def test_a_streamed_tool_loop(model):
    async def run():
        async with Agent(model, tools=[script.weather]).run_stream(script.ASK) as result:
            return await result.get_output()

    assert asyncio.run(run()) == script.ANSWER


@pytest.mark.parametrize(
    ("text", "output"), [(script.ASK_FINAL, Forecast), (script.ASK_TYPED, NativeOutput(Forecast))]
)
def test_typed_output_after_a_tool(model, text, output):
    result = Agent(model, tools=[script.weather], output_type=output).run_sync(text)
    assert result.output == Forecast(**script.TYPED)
