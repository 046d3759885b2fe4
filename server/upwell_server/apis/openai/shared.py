"""What chat completions and text completions have in common."""

import secrets
import time
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from upwell_client import Completion
from upwell_server.apis.common import fields
from upwell_server.apis.common.errors import invalid
from upwell_server.apis.common.fields import Body, JsonObject, Only
from upwell_server.apis.common.request import SCHEDULING

DONE = msgspec.Raw(b"[DONE]")


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: Annotated[Any, Only(False)] = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: JsonObject = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    value: JsonObject | None = Field(
        None, description="A schema for `json_object`, as TGI's clients send it."
    )

    def grammar(self) -> JsonObject | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid(
                "response_format.json_schema", "must be given with the type json_schema, and only then"
            )
        if self.value is not None:
            if self.type != "json_object":
                raise invalid("response_format.value", "may be given only with the type json_object")
            return {"json": self.value}
        if self.json_schema:
            return {"json": self.json_schema.definition}
        return {"json_object": True} if self.type == "json_object" else None


# Each route has rules of its own for the first three.
_APART = ("max_tokens", "logprobs", "prompt_logprobs", "lora_name", *SCHEDULING)
_Parameters: Any = fields.body_with(*(name for name in fields.PARAMETERS if name not in _APART))


class Sampling(_Parameters):
    # vLLM's, which change the answer, and Upwell's that are not a caller's to set.
    allowed_token_ids: Annotated[Any, Only()] = None
    cache_salt: Annotated[Any, Only()] = None
    guided_grammar: Annotated[Any, Only()] = None
    logits_processors: Annotated[Any, Only([])] = None
    lora_name: Annotated[Any, Only(instead="an adapter's name goes in model")] = None
    lora_path: Annotated[Any, Only()] = None
    lora_request: Annotated[Any, Only()] = None
    prompt_embeds: Annotated[Any, Only()] = None
    prompt_logprobs: Annotated[Any, Only()] = None
    return_token_ids: Annotated[Any, Only(False)] = None
    structural_tag: Annotated[Any, Only()] = None
    use_beam_search: Annotated[Any, Only(False)] = None
    global_priority: Annotated[Any, Only()] = None
    tenant: Annotated[Any, Only()] = None
    timeout: Annotated[Any, Only()] = None


class ConstrainedSampling(Sampling):
    response_format: ResponseFormat | None = None
    # vLLM's earlier names for the kinds of `structured_outputs`.
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], fields.FirstErrorOnly] | None = None

    def options_given(self) -> dict[str, Any]:
        sampling = super().options_given()
        grammars = self.given("structured_outputs")
        for kind, spec in self.given(
            json="guided_json", regex="guided_regex", choice="guided_choice"
        ).items():
            grammars[f"guided_{kind}"] = {kind: spec}
        if self.response_format and (grammar := self.response_format.grammar()):
            grammars["response_format"] = grammar
        if len(names := list(grammars)) > 1:
            raise invalid(names[0], f"cannot go with {names[1]}")
        return sampling | {"structured_outputs": grammars[names[0]]} if names else sampling


class TextOnly(Body):
    """For Upwell's own routes. To ignore what they lack would give another answer than was asked for."""

    max_tokens: fields.PositiveCount | None = None
    max_completion_tokens: fields.PositiveCount | None = None
    logprobs: Annotated[Any, Only(False)] = None
    top_logprobs: Annotated[Any, Only(0)] = None
    tools: Annotated[Any, Only([])] = None
    tool_choice: Annotated[Any, Only("none", "auto")] = None
    functions: Annotated[Any, Only([])] = None
    audio: Annotated[Any, Only()] = None
    modalities: Annotated[Any, Only(["text"])] = None
    web_search_options: Annotated[Any, Only()] = None

    def limit_given(self) -> dict[str, Any]:
        return self.given("max_tokens") | self.given(max_tokens="max_completion_tokens")


class GenerationBody(ConstrainedSampling):
    model: fields.Name | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None


class Envelope:
    """Wraps the choices of one response, or of each event in its stream."""

    def __init__(self, body: GenerationBody, model: str, id_prefix: str, kind: str) -> None:
        self._head = {"id": id_prefix + secrets.token_hex(12), "object": kind, "created": int(time.time())}
        self._head["model"] = model
        options = body.stream_options or StreamOptions()
        self._streams_usage = bool(options.include_usage)
        self._always_has_usage = self._streams_usage and options.continuous_usage_stats
        self._event_head = self._head | {"usage": None} if self._streams_usage else self._head
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = self._reasoning_tokens = 0

    def count(self, chunk: Completion, is_first: bool) -> None:
        """`is_first` of its prompt's chunks."""
        if is_first:
            self._prompt_tokens += chunk.num_input_tokens
            self._cached_tokens += chunk.num_cached_tokens
        self._completion_tokens += chunk.num_output_tokens
        self._reasoning_tokens += chunk.num_reasoning_tokens

    def whole(self, choices: list[JsonObject]) -> JsonObject:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        return self._head | {"choices": choices, "usage": usage}

    def event(self, choice: JsonObject) -> JsonObject:
        return self.whole([choice]) if self._always_has_usage else self._event_head | {"choices": [choice]}

    def last_events(self) -> list[Any]:
        return [self.whole([]), DONE] if self._streams_usage else [DONE]
