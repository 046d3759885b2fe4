import asyncio

import agents
import pydantic
import pytest

from tests.clients import script

TOOLS = [agents.function_tool(script.weather)]


class Forecast(pydantic.BaseModel):
    sky: str
    degrees: int


@pytest.fixture(scope="module")
def loop():
    """The library keeps one HTTP client, which belongs to the loop that first used it."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(params=["responses", "chat_completions"])
def run(request, server, loop, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    agents.set_default_openai_api(request.param)

    async def streamed(agent, text, **options):
        result = agents.Runner.run_streamed(agent, text, **options)
        async for _ in result.stream_events():
            pass
        return result

    def run(text, stream=False, options=None, **settings):
        agent = agents.Agent("triage", instructions="Be brief.", model=server.model, **settings)
        return loop.run((streamed if stream else agents.Runner.run)(agent, text, **options or {}))

    return run


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_runs_to_its_end(run, stream):
    result = run(script.ASK, stream, tools=TOOLS)
    kinds = ["reasoning_item", "tool_call_item", "tool_call_output_item", "message_output_item"]
    assert ([item.type for item in result.new_items], result.final_output) == (kinds, script.ANSWER)


def test_a_handoff(run, server):
    result = run(script.ASK_HANDOFF, handoffs=[agents.Agent("billing", model=server.model)])
    assert (result.last_agent.name, result.final_output) == ("billing", script.REFUNDED)


@pytest.mark.parametrize("stream", [False, True])
def test_typed_output_after_a_tool(run, stream):
    assert run(script.ASK_TYPED, stream, tools=TOOLS, output_type=Forecast).final_output == Forecast(
        **script.TYPED
    )


@pytest.mark.parametrize("run", ["responses"], indirect=True)
def test_the_server_keeps_the_history_and_hosted_tools_do_no_harm(run):
    tools = [agents.WebSearchTool(), *TOOLS]
    result = run(script.ASK, options={"auto_previous_response_id": True}, tools=tools)
    first, second = (each.usage.input_tokens for each in result.raw_responses)
    assert result.final_output == script.ANSWER and second > first
    assert result.raw_responses[1].usage.input_tokens_details.cached_tokens > first - 32
