"""The body of a request to the Responses API."""

from typing import Annotated, Any, Literal

from pydantic import Field

from upwell_server.apis.common import fields
from upwell_server.apis.common.errors import invalid
from upwell_server.apis.common.fields import Body, JsonObject, Only
from upwell_server.apis.common.unknown import log_ignored
from upwell_server.apis.openai.responses.items import full_name

_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class InnerTool(Body):
    """A `function`, or a `custom` tool, which takes free text. Kinds that OpenAI hosts are left out."""

    type: str
    name: fields.FunctionName | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: JsonObject | None = None

    def function(self, name: str) -> JsonObject:
        if self.type == "function":
            return {"name": name} | self.given("description", "parameters")
        grammar = (self.format or {}).get("definition")
        description = [self.description, grammar and f"The input follows this grammar:\n{grammar}"]
        return {"name": name, "description": "\n".join(filter(None, description)), "parameters": _FREE_TEXT}


class ResponseTool(InnerTool):
    tools: Annotated[list[InnerTool], fields.ManyTools] | None = Field(None, description="Of a `namespace`.")


Functions = dict[str, tuple[str | None, InnerTool]]
"""Each tool with its namespace, by the name that the model sees."""


class ResponseToolChoice(Body):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[JsonObject], fields.ManyTools] | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    definition: JsonObject | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat | None = None
    verbosity: str | None = None


class Reasoning(Body):
    effort: fields.Effort | None = None
    summary: str | None = Field(None, description="The reasoning comes whole, in `content`.")


_Sampling: Any = fields.body_with(
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "priority"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class ResponseBody(_Sampling):
    model: fields.Name | None = None
    instructions: str | None = None
    input: str | Annotated[list[JsonObject], fields.ManyItems] | None = None
    previous_response_id: fields.Name | None = None
    store: bool | None = None
    stream: bool | None = None
    max_output_tokens: fields.PositiveCount | None = None
    tools: Annotated[list[ResponseTool], fields.ManyTools] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: JsonObject | None = None
    include: Annotated[list[str], fields.FirstErrorOnly] | None = None
    user: str | None = None

    # Labels and hints, which ask nothing of the answer.
    client_metadata: JsonObject | None = None
    metadata: JsonObject | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: JsonObject | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    stream_options: JsonObject | None = None

    background: Annotated[Any, Only(False)] = None
    cache_salt: Annotated[Any, Only()] = None
    conversation: Annotated[Any, Only()] = None
    moderation: Annotated[Any, Only()] = None
    prompt: Annotated[Any, Only()] = None
    top_logprobs: Annotated[Any, Only(0)] = None
    truncation: Annotated[Any, Only("disabled")] = None

    def options_given(self) -> dict[str, Any]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise invalid("include", "cannot ask for logprobs here; use /v1/chat/completions")
        sampling = super().options_given() | self.given(max_tokens="max_output_tokens")
        match self.text and self.text.format:
            case TextFormat(type="json_object"):
                sampling["structured_outputs"] = {"json_object": True}
            case TextFormat(type="json_schema", definition=None):
                raise invalid("text.format.schema", "is required with the type json_schema")
            case TextFormat(type="json_schema", definition=schema):
                sampling["structured_outputs"] = {"json": schema}
        return sampling

    def functions(self) -> Functions:
        functions: Functions = {}
        for index, outer in enumerate(self.tools or ()):
            namespace = outer.name if outer.type == "namespace" else None
            for tool in outer.tools or () if namespace else [outer]:
                if tool.type not in ("function", "custom"):
                    log_ignored(f"tools of the type {tool.type!r:.64}")
                elif tool.name is None:
                    raise invalid(f"tools[{index}].name", "is required")
                else:
                    functions[full_name(namespace, tool.name)] = namespace, tool
        if self.tools and not functions:
            raise invalid("tools", "are all of kinds that only OpenAI hosts; give a function")
        if isinstance(choice := self.tool_choice, ResponseToolChoice) and choice.type == "allowed_tools":
            allowed = {str(each.get("name")) for each in choice.tools or ()}
            return {name: each for name, each in functions.items() if allowed & {each[0], each[1].name}}
        return functions

    def choice(self) -> str | JsonObject | None:
        """`tool_choice`, as chat completions have it."""
        if not isinstance(choice := self.tool_choice, ResponseToolChoice):
            return choice or ("auto" if self.tools else None)
        if choice.type == "allowed_tools":
            return choice.mode or "auto"
        return {"type": "function", "function": {"name": full_name(choice.namespace, choice.name or "")}}
