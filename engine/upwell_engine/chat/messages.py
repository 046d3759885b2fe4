"""A chat request's messages and tools, in OpenAI's shapes."""

import copy
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from upwell_engine.errors import InvalidArgument
from upwell_engine.images import Image, check_count, check_inline, checked_together, read_image
from upwell_engine.options import boolean, json_object, one_of, refusal, text

Message = dict[str, Any]
Tool = dict[str, Any]

MAX_NESTING = 64
ROLES = ("system", "developer", "user", "assistant", "tool")
"""Any other is taken if the template knows it."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
OPTIONS = (
    "tool_choice",
    "parallel_tool_calls",
    "chat_template_kwargs",
    "reasoning_effort",
    "continue_final_message",
    "add_generation_prompt",
)
_PARTS = ("text", "image", "image_url", "input_audio", "file")
_effort = one_of("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(slots=True)
class ToolCall:
    index: int
    name: str | None
    """None on a piece that continues a call whose start has been handed on."""
    arguments: str


@dataclass(slots=True)
class Events:
    """What a stretch of a reply holds besides text."""

    reasoning: str
    num_reasoning_tokens: int
    tool_calls: list[ToolCall]


@dataclass
class Chat:
    """A prompt made of messages. It takes any field as JSON text too.

    It leaves each content one string, or, if that has images, a list of `text` and `image_url` parts.
    """

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: str | dict[str, Any] | None = None
    """OpenAI's. Without one the template sees the tools, but the reply stays plain text."""
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    token_ids: list[int] | None = field(default=None, init=False)
    """Set where a conversation's window has been rendered already."""

    def __post_init__(self) -> None:
        messages = _json_list("messages", self.messages)
        if not messages:
            raise InvalidArgument("messages must hold at least one message", "messages")
        self.messages = [_message(f"messages[{index}]", item) for index, item in enumerate(messages)]
        check_count("messages", len(urls := list(image_urls(self.messages))))
        for name, url in urls:
            check_inline(name, url)
        self.tools = _json_list("tools", self.tools or [])
        # Templates also take a function's schema without OpenAI's wrapper.
        functions = [_function(f"tools[{index}]", tool, bare=True) for index, tool in enumerate(self.tools)]
        self.parallel_tool_calls = boolean("parallel_tool_calls", self.parallel_tool_calls)
        self.continue_final_message = boolean("continue_final_message", self.continue_final_message)
        self.add_generation_prompt = boolean("add_generation_prompt", self.add_generation_prompt)
        self.chat_template_kwargs = json_object(
            "chat_template_kwargs",
            _json("chat_template_kwargs", self.chat_template_kwargs or {}, "an object"),
        )
        if self.reasoning_effort is not None:
            self.reasoning_effort = _effort("reasoning_effort", self.reasoning_effort)
        self.must_call = self.tool_choice not in (None, "none", "auto")
        self.functions = [] if self.tool_choice is None else self._choose(functions)
        """Those that the reply may call."""

    def images(self) -> list[Image]:
        """In order, checked against the limits. Too slow for a thread that other requests wait for."""
        return checked_together("messages", itertools.starmap(read_image, image_urls(self.messages)))

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS}

    def template_arguments(self) -> dict[str, Any]:
        given, effort = self.chat_template_kwargs, self.reasoning_effort
        arguments: dict[str, Any] = {} if effort is None else {"reasoning_effort": effort}
        # Qwen and Gemma call the switch `enable_thinking`, and DeepSeek `thinking`.
        thinks = given.get("enable_thinking", given.get("thinking", effort and effort != "none"))
        if isinstance(thinks, bool):
            arguments |= {"enable_thinking": thinks, "thinking": thinks}
        if self.continue_final_message:
            return arguments | given | {"continue_final_message": True, "add_generation_prompt": False}
        return arguments | given | {"add_generation_prompt": self.add_generation_prompt}

    def with_messages(self, messages: list[Message], token_ids: list[int] | None = None) -> Self:
        """For messages that have been checked."""
        other = copy.copy(self)
        other.messages, other.token_ids = messages, token_ids
        return other

    def _choose(self, functions: list[Tool]) -> list[Tool]:
        choice = self.tool_choice
        if choice == "none":
            functions = []
        shown = ({key: value for key, value in each.items() if key != "strict"} for each in functions)
        self.tools = [{"type": "function", "function": function} for function in shown]
        if self.must_call and choice != "required":
            if not str(choice).lstrip().startswith("{"):
                raise refusal(
                    "tool_choice", "none, auto, required or an object that names a function", choice
                )
            name = _function("tool_choice.function", json_object("tool_choice", choice))["name"]
            functions = [function for function in functions if function["name"] == name]
        if self.must_call and not functions:
            raise InvalidArgument("tool_choice asks for a function that is not in tools", "tool_choice")
        return functions


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def image_urls(messages: list[Message]) -> Iterator[tuple[str, str]]:
    """The place and the data of each image, in messages that have been checked."""
    for index, message in enumerate(messages):
        if isinstance(message["content"], list):
            for at, part in enumerate(message["content"]):
                if part["type"] == "image_url":
                    yield f"messages[{index}].content[{at}].image_url", part["image_url"]["url"]


def text_of(message: Message, image: str = "") -> str:
    """A checked message's content, with `image` in place of each image."""
    if isinstance(content := message["content"], str):
        return content
    return "".join(part["text"] if part["type"] == "text" else image for part in content)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def parse_json(given: Any) -> Any:
    """Parses text. It takes only what can be written again: no NaN, lone surrogate or deep nesting."""
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
        to_json(_abridged(parsed, MAX_NESTING)).encode()
    except RecursionError:
        raise ValueError(f"it nests more than {MAX_NESTING} deep") from None
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair") from None
    return parsed


def _abridged(value: Any, room: int) -> Any:
    """Without its ASCII text, which can always be written, and may be megabytes of images."""
    if not isinstance(value, dict | list):
        return "" if isinstance(value, str) and value.isascii() else value
    if not room:
        raise RecursionError
    if isinstance(value, list):
        return [_abridged(item, room - 1) for item in value]
    return {key: _abridged(item, room - 1) for key, item in value.items()}


def _json(name: str, given: Any, kind: str) -> Any:
    try:
        return parse_json(given)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} must be {kind} in valid JSON: {error}", name) from None


def _json_list(name: str, given: Any) -> list[Any]:
    return _list(name, _json(name, given, "a list"))


def _message(name: str, given: Any) -> Message:
    if not isinstance(given, dict):
        raise refusal(name, "an object with a role and content", given)
    # OpenAI's libraries send a reply back with all of its unset fields, and templates test for presence.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    if not isinstance(role := given.get("role"), str):
        raise refusal(f"{name}.role", f"one of {', '.join(ROLES)}", role)
    if calls := _list(f"{name}.tool_calls", message.get("tool_calls", [])):
        message["tool_calls"] = [_call(f"{name}.tool_calls[{at}]", call) for at, call in enumerate(calls)]
    content = message.get("content", "") if role in ("assistant", "tool") else given.get("content")
    # A template's own role may be for results too, as Llama's `ipython` is.
    if (role == "tool" or (role not in ROLES and content is not None)) and not _is_text(content):
        content = to_json(content)
    if thoughts := next(filter(None, [message.pop(key, None) for key in REASONING_FIELDS]), None):
        message["reasoning_content"] = text(f"{name}.reasoning_content", thoughts)
    if isinstance(content, list):
        parts = [_part(f"{name}.content[{index}]", part, role) for index, part in enumerate(content)]
    elif isinstance(content, str):
        parts = [("text", content)]
    else:
        raise InvalidArgument(f"{name}.content must be a string or a list of parts", f"{name}.content")
    if thoughts := "\n".join(said for kind, said in parts if kind == "thinking"):
        message.setdefault("reasoning_content", thoughts)
    # Ollama's come before the text.
    if not isinstance(images := message.pop("images", []), list) or not all(
        isinstance(x, str) for x in images
    ):
        raise InvalidArgument(f"{name}.images must be a list of strings in base64", f"{name}.images")
    content = _content([*(("image_url", url) for url in images), *parts])
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _content(parts: list[tuple[str, str]]) -> str | list[dict[str, Any]]:
    joined: list[dict[str, Any]] = []
    shown = (part for part in parts if part[0] != "thinking")
    for are_images, run in itertools.groupby(shown, key=lambda part: part[0] == "image_url"):
        if are_images:
            joined += (image_part(url) for _, url in run)
        elif said := "\n".join(said for _, said in run):
            joined.append({"type": "text", "text": said})
    has_images = any(part["type"] == "image_url" for part in joined)
    return joined if has_images else "".join(part["text"] for part in joined)


def _is_text(content: Any) -> bool:
    """Or a list of parts. A tool's result may also be any JSON."""
    if isinstance(content, list):
        return all(isinstance(part, dict) and str(part.get("type")) in _PARTS for part in content)
    return isinstance(content, str)


def _call(name: str, given: Any) -> Any:
    """Templates also take a call without OpenAI's wrapper."""
    function = _function(f"{name}.function", given, bare=True)
    if function is not given:
        return given
    inner = {key: given[key] for key in ("name", "arguments") if key in given}
    return {key: value for key, value in given.items() if key not in inner} | {"function": inner}


def _part(name: str, part: Any, role: str) -> tuple[str, str]:
    """Its type, and its text or URL. An assistant's may be Mistral's `thinking`, or OpenAI's `refusal`."""
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        raise refusal(name, 'an object such as {"type": "text", "text": "Hello"}', part)
    if (kind := part["type"]) == "image_url":
        url = held.get("url") if isinstance(held := part.get(kind), dict) else held
        if not isinstance(url, str):
            raise InvalidArgument(f"{name} has the type 'image_url', so it needs image_url.url", name)
        return kind, url
    if kind != "text" and not (role == "assistant" and kind in ("thinking", "refusal")):
        raise InvalidArgument(f"{name} has the type {kind[:40]!r}, but this server reads text and image_url")
    return kind, text(f"{name}.{kind}", part.get(kind))


def _list(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise refusal(name, "a list", value)
    return value


def _function(name: str, holder: Any, *, bare: bool = False) -> Tool:
    function = holder.get("function", holder if bare else None) if isinstance(holder, dict) else holder
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise refusal(name, "a function with a name", function)
    return function
