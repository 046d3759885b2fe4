"""How a job's options and a row's fields make a request."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from upwell_client.generation import with_images
from upwell_engine.errors import InvalidArgument
from upwell_engine.options import refusal, text
from upwell_engine.request import SamplingParams
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import validated
from upwell_server.apis.common.request import SCHEDULING
from upwell_server.apis.openai.shared import GenerationBody
from upwell_server.batch.errors import BatchError
from upwell_server.batch.images import read_cell
from upwell_server.batch.records import find_name, folded, to_json

StoredRequest = dict[str, Any]
"""`sampling`, and `prompt`, `messages`, or the `url` and `body` of an OpenAI row. Redis holds this form."""

DEFAULT_SAMPLING = {"max_tokens": 256, "temperature": 0}
_NAMES = {
    *SamplingParams.schema(),
    *("sampling_parameters", "system", "max_completion_tokens", "response_format", "best_of", "tools"),
    "images",
} - {"priority", *SCHEDULING}
"""The fields of a row that are applied or refused. Those left out alter no answer, and are common in data."""
SETTINGS = {name.replace("_", gap): name for name in _NAMES for gap in "_- "}
"""By each way to spell them."""
_AS_OPENAI_ROW = "in a row of OpenAI's batch format"
_JSON_CELL = re.compile(r"""\s*(\[\s*["'{]|\[[\d\s,]*\]\s*$|\{\s*["'}])""")
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d\d?\s*")
# Braces around anything but a name, as in an example of JSON, are text.
_NAME = r"""\w[^{}"':\n]*"""
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


class Misfit(InvalidArgument):
    """The options do not suit the row's fields. If that holds for every row, the job is refused."""


@dataclass(frozen=True)
class Recipe:
    column: str | None = None
    template: str | None = None
    system: str | None = None
    chat: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)
    data: Sequence[str] = ()
    """Fields that are named like settings, but are not."""
    images: str | None = None
    """The field that holds a row's images, if it is not `images`."""
    folder: Path = Path()
    """Where their paths start."""
    begun_with: Sequence[str] | None = None
    """The `settings` of the job that this resumes."""

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise BatchError("--column cannot go with --template, which names its own fields")
        if not self.columns:
            raise BatchError("--template must name a field in single braces, as in 'Summarise: {prompt}'")

    @cached_property
    def columns(self) -> list[str]:
        if self.template is None:
            return [self.column or "prompt"]
        return list(dict.fromkeys(name for _, name in _PLACEHOLDER.findall(self.template) if name))

    @cached_property
    def settings(self) -> set[str]:
        if self.begun_with is not None:
            return set(self.begun_with)
        return SETTINGS.keys() - set(
            map(folded, [*self.columns, *self.data, *([self.images, "images"] if self.images else [])])
        )

    def request(self, fields: dict[str, Any]) -> StoredRequest:
        content, sampling = self._content(fields), DEFAULT_SAMPLING | self.sampling
        names = [name for name in dict.fromkeys(map(folded, fields)) if name in self.settings]
        try:
            images = self._images(fields, "images" in names)
            names = [name for name in names if name != "images"]
            cells = ((SETTINGS[name], _setting(SETTINGS[name], _optional(fields, name))) for name in names)
            if len(own := dict(given := [cell for cell in cells if cell[1] is not None])) < len(given):
                raise InvalidArgument(f"two of the fields {', '.join(names)} name one setting")
            system = text("system", own.pop("system")) if "system" in own else None
            if not isinstance(nested := own.pop("sampling_parameters", {}), dict):
                raise refusal("sampling_parameters", "a JSON object", nested)
            if "tools" in own:
                raise InvalidArgument(f"tools are supported only {_AS_OPENAI_ROW}")
            if nested or own:
                checked_sampling(sampling := sampling | nested | _engine_names(own))
        except (InvalidArgument, HttpError) as error:
            raise Misfit(f"{error}. If a field is not a setting, name it with --data") from None
        return self.ask(content, sampling, system, images)

    def ask(
        self, content: Any, sampling: dict[str, Any], system: str | None = None, images: Sequence[str] = ()
    ) -> StoredRequest:
        """`content` is text, token ids or messages."""
        system = self.system if system is None else system
        if not isinstance(content, str | list):
            raise refusal("the prompt", "text, or a list of messages or of token ids", content)
        if not (content.strip() or images if isinstance(content, str) else content):
            raise InvalidArgument("the prompt is empty")
        is_turn = self.chat or system is not None or images
        if is_turn and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        if not isinstance(content[0], dict):
            if is_turn:
                raise InvalidArgument("token ids cannot go with a system message, images or --chat")
            return {"prompt": content, "sampling": sampling}
        if system is not None and content[0].get("role") not in ("system", "developer"):
            content = [{"role": "system", "content": system}, *content]
        return {"messages": with_images(content, images) if images else content, "sampling": sampling}

    def _images(self, fields: dict[str, Any], has_setting: bool) -> list[str]:
        if not (self.images or has_setting):
            return []
        return read_cell(_optional(fields, name := self.images or "images"), name, self.folder)

    def _content(self, fields: dict[str, Any]) -> Any:
        if self.template is not None:
            return _PLACEHOLDER.sub(lambda found: found[1] or _text(_value(fields, found[2])), self.template)
        if self.column is not None:
            return _value(fields, self.column)
        if not isinstance(messages := _optional(fields, "messages"), list):
            return _value(fields, "prompt")
        if _optional(fields, "prompt") is not None:
            raise Misfit("the row has both a prompt and messages. See --column")
        return checked_messages(messages)


def checked_sampling(sampling: dict[str, Any]) -> SamplingParams:
    params = SamplingParams.from_dict(sampling)
    if params.logprobs is not None or params.prompt_logprobs is not None:
        raise InvalidArgument(f"logprobs and prompt_logprobs are supported only {_AS_OPENAI_ROW}")
    return params


def _engine_names(given: dict[str, Any]) -> dict[str, Any]:
    """Sampling parameters, of which two may have OpenAI's names."""
    sampling = dict(given)
    if "max_completion_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_completion_tokens")
    if "response_format" in sampling:
        body = validated(GenerationBody, {"response_format": sampling.pop("response_format")})
        sampling |= body.options_given()
    return sampling


def checked_messages(messages: Any) -> list[Any]:
    """Enough to tell them from a prompt. Whoever answers checks the rest."""
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        raise refusal("messages", "a list of objects with a role and content", messages)
    return messages


def _setting(name: str, value: Any) -> Any:
    """None if it is empty. A table's cells are all text, so they hold lists and objects as JSON."""
    if name.endswith("logprobs") and str(value).lower() == "false":
        return None
    if isinstance(value, str) and name != "system" and _JSON_CELL.match(value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise refusal(name, "valid JSON", value) from None
    elif isinstance(value, str) and name not in ("stop", "bad_words"):
        value = value.replace(",", ".") if _DECIMAL_COMMA.fullmatch(value) else value
        value = value if value.strip() else None
    return None if value in ("", []) else value


def _optional(fields: dict[str, Any], wanted: str) -> Any:
    name = find_name(fields, wanted)
    return None if name is None else fields[name]


def _value(fields: dict[str, Any], wanted: str) -> Any:
    if (name := find_name(fields, wanted)) is None:
        raise Misfit(
            f"the row has no field {wanted!r}, only {list(fields)!r:.200}. See --column and --template"
        )
    if fields[name] is None:
        raise InvalidArgument(f"the field {name!r} is null")
    return fields[name]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)
