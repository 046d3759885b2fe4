"""A request of Anthropic's, as a chat."""

import re
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from upwell_engine.chat.messages import Chat
from upwell_server.apis.common import fields
from upwell_server.apis.common.errors import invalid
from upwell_server.apis.common.fields import Body, JsonObject, Only
from upwell_server.apis.common.history import History, Picture, checked, has_pictures, unreadable
from upwell_server.apis.common.service import Info
from upwell_server.apis.common.unknown import log_ignored
from upwell_server.inline_images import aside

# Claude Code opens its system prompt with this line, and changes it in every request.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_NEEDS = {
    "text": "a string in text",
    "thinking": "a string in thinking, and the role assistant",
    "tool_use": "an id, a name, an object in input, and the role assistant",
    "tool_result": "a tool_use_id, text or blocks in content, and the role user",
    "image": "a source of the type base64, and the role user",
    "document": "a source of the type text",
}
Content = str | Annotated[list[JsonObject], fields.ManyItems]


class InputMessage(Body):
    model_config = ConfigDict(extra="allow")

    role: Literal["user", "assistant", "system"]
    content: Content


class AnthropicTool(Body):
    """One without `input_schema` is of a kind that Anthropic defines, and is left out."""

    type: str | None = None
    name: fields.FunctionName | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None
    cache_control: JsonObject | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: float | None = Field(None, description="Only `max_tokens` bounds the thinking.")
    display: str | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: fields.Effort | None = None
    format: OutputFormat | None = None


class Metadata(Body):
    user_id: str | None = None


class CountBody(Body):
    model: fields.Name | None = None
    system: Content | None = None
    messages: Annotated[list[InputMessage], fields.ManyItems, Field(min_length=1)]
    tools: Annotated[list[AnthropicTool], fields.ManyTools] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The older name of `output_config.format`.")
    chat_template_kwargs: JsonObject | None = None

    # Hints, which ask nothing of the answer.
    cache_control: JsonObject | None = None
    context_management: JsonObject | None = None
    service_tier: str | None = None

    compaction: Annotated[Any, Only()] = None
    container: Annotated[Any, Only()] = None
    mcp_servers: Annotated[Any, Only([])] = None
    thread: Annotated[Any, Only()] = None

    async def chat(self, model: Info) -> Chat:
        history = History(model)
        _add(history, "system", "system", self.system or "")
        for index, message in enumerate(self.messages):
            place, content = f"messages[{index}].content", message.content
            await aside(has_pictures(content), _add, history, place, message.role, content)
        tools, choice = self._functions(), self.tool_choice or ToolChoice(type="auto")
        named = {"type": "function", "function": {"name": choice.name}}
        chosen: Any = {"any": "required", "tool": named}.get(choice.type, choice.type)
        # A caller that does not ask for thinking expects its text in the first block.
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        last = history.messages[-1] if history.messages else {}
        return Chat(
            history.messages,
            tools,
            chosen if tools or chosen != "auto" else None,
            not choice.disable_parallel_tool_use,
            chat_template_kwargs={"enable_thinking": thinks} | (self.chat_template_kwargs or {}),
            reasoning_effort=self.output_config.effort if self.output_config else None,
            continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
        )

    def _functions(self) -> list[JsonObject]:
        functions = []
        for index, tool in enumerate(self.tools or ()):
            if tool.type not in (None, "custom"):
                log_ignored(f"tools of the type {tool.type!r:.64}")
            elif tool.name is None or tool.input_schema is None:
                raise invalid(f"tools[{index}]", "needs a name and an input_schema")
            else:
                function = tool.given("name", "description", parameters="input_schema")
                functions.append({"type": "function", "function": function})
        if self.tools and not functions:
            raise invalid("tools", "are all of kinds that only Anthropic has; give one with an input_schema")
        return functions


_Sampling: Any = fields.body_with("temperature", "top_k", "top_p", stop="stop_sequences")


class MessageBody(CountBody, _Sampling):
    max_tokens: fields.PositiveCount | None = None
    stream: bool | None = None
    metadata: Metadata | None = None

    def options_given(self) -> dict[str, Any]:
        sampling = super().options_given() | self.given("max_tokens")
        if format := (self.output_config.format if self.output_config else None) or self.output_format:
            sampling["structured_outputs"] = {"json": format.definition}
        return sampling


def _add(history: History, place: str, role: str, content: str | list[JsonObject]) -> None:
    for index, block in enumerate(_blocks(content)):
        match role, block:
            case "system", {"type": "text", "text": str(text)}:
                history.system(_BILLING_HEADER.sub("", text))
            case _, _ if (said := _text(block)) is not None:
                history.say(role, said)
            case "user", _ if picture := _picture(block):
                history.say(role, checked(f"{place}[{index}].source", picture))
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                history.think(text)
            case "assistant", {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(input)}:
                history.call(id, name, input)
            case "user", {"type": "tool_result", "tool_use_id": str(id)} if isinstance(
                parts := block.get("content") or "", str | list
            ):
                pieces = (_picture(each) or _text(each) for each in _blocks(parts))
                history.result(id, pieces, "Error: " if block.get("is_error") else "")
            case "assistant", {"type": str(kind)} if kind == "redacted_thinking" or kind.endswith(
                ("_tool_use", "_tool_result")
            ):
                pass  # From a turn that Anthropic answered.
            case _:
                raise unreadable(f"{place}[{index}]", block, _NEEDS)


def _blocks(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _picture(block: Any) -> Picture | None:
    match block:
        case {"type": "image", "source": {"data": str(given)} | {"url": str(given)}}:
            return Picture(given)
    return None


def _text(block: Any) -> str | None:
    match block:
        case (
            {"type": "text", "text": str(text)}
            | {"type": "document", "source": {"type": "text", "data": str(text)}}
            | {"type": "tool_reference", "tool_name": str(text)}
        ):
            return text
    return None
