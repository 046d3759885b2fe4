"""Reads a call's arguments, in any format's syntax, and writes them as JSON while they come.

A reader's `feed` takes the unread text, and returns the JSON that is now certain and the text that it left.
"""

import json
import re
from typing import Any

from upwell_engine.chat.formats import Calls, Tags
from upwell_engine.chat.messages import parse_json, to_json
from upwell_engine.chat.outline import Markers
from upwell_engine.chat.schemas import kinds, property_schema

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Some templates print values as Python does, so their models write these."""

_JSON_SIGN = re.compile(r'["\\{}\[\]]')
_BARE_PART = re.compile(r"\s*(?:([{}\[\],])|([^{}\[\],:]+)(?=[}\],]))")


def reader_for(calls: Calls, schema: Any) -> "Reader":
    if calls.tags:
        return TagReader(calls.tags, schema)
    return QuoteReader(calls.quote) if calls.quote else JsonReader()


class JsonReader:
    def __init__(self) -> None:
        self.done, self._depth, self._in_string = False, 0, False

    def feed(self, text: str) -> tuple[str, str]:
        end = 0
        while sign := _JSON_SIGN.search(text, end):
            end = sign.end()
            if sign[0] == "\\":
                if end == len(text):
                    return text[:-1], "\\"
                end += 1
            elif sign[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if sign[0] in "{[" else -1
                if not self._depth:
                    self.done = True
                    return text[:end], text[end:]
        return text, ""


class QuoteReader:
    """Gemma 4's `{key:<|"|>raw text<|"|>,other:[1,true]}`."""

    def __init__(self, quote: str) -> None:
        self.done, self._quote, self._end = False, quote, Markers([quote])
        self._open, self._wants_key, self._in_string = "", False, False

    def feed(self, text: str) -> tuple[str, str]:
        written = ""
        while text and not self.done:
            if self._in_string:
                value, end, text = self._end.split(text)
                written += _escaped(value)
                if not end:
                    break
                written, self._in_string = written + '"', False
            elif self._wants_key and not text.startswith("}"):
                if ":" not in text:
                    break
                key, _, text = text.partition(":")
                written, self._wants_key = f"{written}{to_json(key.replace(self._quote, ''))}: ", False
            elif text.startswith(self._quote):
                written, text, self._in_string = written + '"', text[len(self._quote) :], True
            elif part := _BARE_PART.match(text):
                written += self._punctuation(part[1]) if part[1] else PYTHON_WORDS.get(part[2], part[2])
                text = text[part.end() :]
            else:
                break
        return written, text

    def _punctuation(self, sign: str) -> str:
        if sign != ",":
            self._open = self._open + sign if sign in "{[" else self._open[:-1]
        self.done, self._wants_key = not self._open, sign in "{," and self._open.endswith("{")
        return ", " if sign == "," else sign


class TagReader:
    """Qwen3.5's `<parameter=key>raw text</parameter>`, and its like. The schema tells what is a string."""

    def __init__(self, tags: Tags, schema: Any) -> None:
        self.done, self._tags, self._schema = False, tags, schema
        self._key_end, self._end = (
            Markers([tags.string_open, tags.value_open]),
            Markers([tags.close.rstrip()]),
        )
        self._before_key, self._in_string = "{", False
        self._kinds: frozenset[str] | None = None
        """What the value that is being read may be."""

    def feed(self, text: str) -> tuple[str, str]:
        written, tags = "", self._tags
        while True:
            if self._kinds is not None:
                value, end, rest = self._end.split(text)
                if not self._in_string and _must_be_string(value, self._kinds):
                    written, self._in_string = written + '"', True
                if self._in_string:
                    written, text = written + _escaped(value), rest
                if not end:
                    return written, text
                written += '"' if self._in_string else _typed(value, self._kinds)
                text, self._kinds, self._in_string = rest, None, False
            text = text.lstrip()
            if tags.key_open.startswith(text):
                return written, text
            if not text.startswith(tags.key_open):
                self.done = True
                return written + ("{}" if self._before_key == "{" else "}"), text
            key, opening, rest = self._key_end.split(text[len(tags.key_open) :])
            if not opening:
                return written, text
            self._kinds = kinds(property_schema(self._schema, key), self._schema)
            if tags.string_open != tags.value_open:
                self._kinds = (
                    frozenset(["string"]) if opening == tags.string_open else self._kinds - {"string"}
                )
            written, text, self._before_key = f"{written}{self._before_key}{to_json(key)}: ", rest, ", "


Reader = JsonReader | QuoteReader | TagReader


def _must_be_string(start: str, allowed: frozenset[str]) -> bool:
    return allowed == {"string"} or (allowed == {"string", "null"} and len(start) > len("null"))


def _typed(spelled: str, allowed: frozenset[str]) -> str:
    try:
        value = parse_json(PYTHON_WORDS.get(spelled, spelled))
    except ValueError:
        return to_json(spelled)
    is_meant = not isinstance(value, str) and kinds({"const": value}, None) & allowed
    return to_json(value if is_meant or "string" not in allowed else spelled)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
