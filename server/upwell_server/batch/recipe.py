"""How a job's options and a row's fields make a request."""

import re
from dataclasses import dataclass, field
from typing import Any

from upwell_engine.errors import InvalidArgument
from upwell_engine.options import refusal
from upwell_server.batch.errors import BatchError
from upwell_server.batch.records import find_name, to_json

Request = dict[str, Any]
"""`sampling`, and one of `prompt` and `messages`. Redis holds it in this form."""

DEFAULT_SAMPLING = {"max_tokens": 256, "temperature": 0}
# Braces around anything but a name, as in an example of JSON, are text.
_NAME = r"""\w[^{}"':\n]*"""
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


class NoPrompt(InvalidArgument):
    """The options do not lead to one field of the row."""


@dataclass(frozen=True)
class Recipe:
    column: str | None = None
    template: str | None = None
    system: str | None = None
    chat: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise BatchError("--column cannot go with --template, which names its own fields")
        if not self.columns:
            raise BatchError("--template must name a field in single braces, as in 'Summarise: {prompt}'")

    @property
    def columns(self) -> list[str]:
        if self.template is None:
            return [self.column or "prompt"]
        return list(dict.fromkeys(name for _, name in _PLACEHOLDER.findall(self.template) if name))

    def request(self, fields: dict[str, Any]) -> Request:
        own = _optional(fields, "sampling_parameters") or {}
        if not isinstance(own, dict):
            raise refusal("sampling_parameters", "a JSON object", own)
        sampling = DEFAULT_SAMPLING | self.sampling | own
        if (limit := _optional(fields, "max_tokens")) not in (None, ""):
            sampling["max_tokens"] = limit
        return self.ask(self._content(fields), sampling)

    def ask(self, content: Any, sampling: dict[str, Any]) -> Request:
        """`content` is text, token ids or messages."""
        if not isinstance(content, str | list):
            raise refusal("the prompt", "text, or a list of messages or of token ids", content)
        if not (content.strip() if isinstance(content, str) else content):
            raise InvalidArgument("the prompt is empty")
        is_turn = self.chat or self.system is not None
        if is_turn and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        if not isinstance(content[0], dict):
            if is_turn:
                raise InvalidArgument("token ids cannot go with --system or --chat")
            return {"prompt": content, "sampling": sampling}
        if self.system is not None and content[0].get("role") not in ("system", "developer"):
            content = [{"role": "system", "content": self.system}, *content]
        return {"messages": content, "sampling": sampling}

    def _content(self, fields: dict[str, Any]) -> Any:
        if self.template is not None:
            return _PLACEHOLDER.sub(lambda found: found[1] or _text(_value(fields, found[2])), self.template)
        if self.column is not None:
            return _value(fields, self.column)
        if not isinstance(messages := _optional(fields, "messages"), list):
            return _value(fields, "prompt")
        if _optional(fields, "prompt") is not None:
            raise NoPrompt("the row has both a prompt and messages")
        return checked_messages(messages)


def checked_messages(messages: Any) -> list[Any]:
    """Enough to tell them from a prompt. Whoever answers checks the rest."""
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        raise refusal("messages", "a list of objects with a role and content", messages)
    return messages


def _optional(fields: dict[str, Any], wanted: str) -> Any:
    name = find_name(fields, wanted)
    return None if name is None else fields[name]


def _value(fields: dict[str, Any], wanted: str) -> Any:
    if (name := find_name(fields, wanted)) is None:
        raise NoPrompt(f"the row has no field {wanted!r}, only {list(fields)!r:.200}")
    if fields[name] is None:
        raise InvalidArgument(f"the field {name!r} is null")
    return fields[name]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)
