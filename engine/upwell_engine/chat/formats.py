"""How a model writes its reasoning and its tool calls. A format is data, read off a sample reply."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from upwell_engine.chat.messages import to_json

ID = "\0"
"""Stands for a call's id, of nine letters and digits, in a format's text."""
SAMPLE_ID = "sampleid9"
SAMPLE_ARGUMENTS = {"key_a": "value_a", "key_b": 86420, "key_c": "value_c"}
SAMPLE_NAME = "sample_function"

_TAG = r"<[^<>]+>|\[[A-Z_/]+\]"
_ID_FIELD = re.compile(rf', "id": "{ID}"|\[CALL_ID\]{ID}')


@dataclass(frozen=True)
class Tags:
    """Each argument is `key_open KEY string_open VALUE close`. A string is raw, and any other value JSON."""

    key_open: str
    string_open: str
    value_open: str
    """In place of `string_open`, before a value that is no string. Most formats make no difference."""
    close: str


@dataclass(frozen=True)
class Calls:
    """Calls are `opens NAME after_name ARGUMENTS`, again after each `between`, and then `closes`.

    Each field lists the spellings that are allowed, the usual one first.
    """

    opens: tuple[str, ...]
    after_name: tuple[str, ...]
    between: tuple[str, ...]
    """Empty if a reply has room for one call only."""
    closes: tuple[str, ...]
    tags: Tags | None = None
    quote: str | None = None
    """Arguments are like JSON, but with bare keys, and raw strings between these. Without either, JSON."""

    def spell_name(self, name: str) -> str:
        return to_json(name)[1:-1] if self.opens[0].endswith('"') else name

    def triggers(self, names: Iterable[str]) -> list[str]:
        """What shows that a call has begun. Ordinary JSON is a call only once it names a tool."""
        found = []
        for opening in self.opens:
            # gpt-oss opens text with the same tag as a call, which only the dot before a name tells apart.
            if tag := re.fullmatch(rf"({_TAG})(?s:.*[^.])?", opening):
                found.append(tag[1])
            elif opening.endswith('"'):
                found += [f'{opening}{self.spell_name(name)}"' for name in names]
            else:
                found.append(opening)
        return found

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """`calls` are names with their arguments."""
        each = [f"{self.spell_name(name)}{self.after_name[0]}{self._arguments(of)}" for name, of in calls]
        between = self.between[0] if self.between else f"{self.closes[0]}\n{self.opens[0]}"
        return self.opens[0] + between.join(each) + self.closes[0]

    def _arguments(self, value: Any) -> str:
        if tags := self.tags:
            return "".join(
                tags.key_open
                + key
                + (tags.string_open + item if isinstance(item, str) else tags.value_open + to_json(item))
                + tags.close
                for key, item in value.items()
            )
        if self.quote and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._arguments(item)}" for key, item in value.items()) + "}"
        if self.quote and isinstance(value, list):
            return "[" + ",".join(map(self._arguments, value)) + "]"
        return to_json(value)


HERMES = Calls(
    ('<tool_call>\n{"name": "',),
    ('", "arguments": ',),
    ('}\n</tool_call>\n<tool_call>\n{"name": "',),
    ("}\n</tool_call>",),
)


@dataclass(frozen=True)
class Format:
    calls: Calls = HERMES
    reasoning: tuple[str, str] = ("<think>", "</think>")
    """What opens and closes it."""
    thinks: bool = False
    """The checkpoint shows `reasoning`. If not, it is still read at a reply's start, but never offered."""
    answer_opens: tuple[str, ...] = ()
    """Headers that come before plain text, where reasoning may also resume. The first is a final answer's."""

    def literals(self) -> list[str]:
        calls = self.calls
        listed = [*calls.opens, *calls.after_name, *calls.between, *calls.closes, calls.quote or ""]
        return [
            *listed,
            *(vars(calls.tags).values() if calls.tags else ()),
            *self.reasoning,
            *self.answer_opens,
        ]


# gpt-oss. The model spells a call's header in more ways than its template does.
HARMONY = Format(
    Calls(
        opens=("<|channel|>commentary to=functions.", " to=functions.", "<|channel|>analysis to=functions."),
        after_name=tuple(
            f"{channel}{kind}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for kind in (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
        ),
        between=(),
        closes=("<|call|>",),
    ),
    reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    thinks=True,
    answer_opens=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
)
REASONING = [
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<think>", "</think>"),
]


def tags_in(text: str) -> set[str]:
    return set(re.findall(_TAG, text))


def difference(reply: str, other: str) -> str:
    """`reply`, less what it shares with `other` at either end. No tag is cut in two."""
    ours, theirs = (re.findall(rf"(?s){_TAG}|.", each) for each in (reply, other))
    for _ in range(2):
        common = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs))))  # noqa: B905
        ours, theirs = ours[common:][::-1], theirs[common:][::-1]
    return "".join(ours)


def read_calls(one: str, two: str) -> Calls | None:
    """From the text of one sample call, and of two. None for a syntax that `Calls` cannot describe."""
    one, two = (each.replace(SAMPLE_ID, ID).strip() for each in (one, two))
    opening, name, rest = one.partition(SAMPLE_NAME)
    if not (opening and name and (found := _read_arguments(rest))):
        return None
    style, arguments = found
    after_name, _, closing = rest.partition(arguments)
    between = two.partition(arguments)[2].partition(SAMPLE_NAME)[0] if two.count(arguments) == 2 else ""
    opens, afters, betweens, closes = (
        tuple(dict.fromkeys([_ID_FIELD.sub("", each), each]))
        for each in (opening, after_name, between, closing)
    )
    if ID in opens[0] + afters[0] + betweens[0] + closes[0] or SAMPLE_NAME in rest:
        return None
    if opening == '{"name": "':  # Llama 3 has these habits, which its template does not show.
        opens += ('{"type": "function", "name": "',)
    return replace(style, opens=opens, after_name=afters, between=betweens if between else (), closes=closes)


def _read_arguments(text: str) -> tuple[Calls, str] | None:
    """A format with the syntax of the sample arguments in `text`, and how it spells them."""
    styles = [HERMES]
    if quoted := re.search(r"\{key_a:(.+?)value_a", text):
        styles.append(replace(HERMES, quote=quoted[1]))
    if tagged := re.search(r"(?s)(<[^<]*)key_a(.+)value_a(.+)\1key_b(.+)86420", text):
        styles.append(replace(HERMES, tags=Tags(tagged[1], tagged[2], tagged[4], tagged[3])))
    spellings = [(style, style._arguments(SAMPLE_ARGUMENTS)) for style in styles]
    spellings.append((HERMES, json.dumps(SAMPLE_ARGUMENTS, separators=(",", ":"))))
    return next(((style, spelled) for style, spelled in spellings if spelled in text), None)


def with_response_template(shown: Format, template: Mapping[str, Any]) -> Format:
    """Puts what a checkpoint's `response_template` says in place of what its chat template shows.

    A grammar must write what its patterns read, so each is reduced to the plainest text that it matches.
    """
    fields = template.get("fields", {})
    for name in ("reasoning_content", "thinking", "reasoning"):
        opening, closing = _ends(fields.get(name, {}))
        if opening and closing:
            shown = replace(shown, reasoning=(opening.strip(), closing.strip()), thinks=True)
    field = fields.get("tool_calls", {})
    opening, closing = _ends(field)
    if not opening or closing is None or field.get("content") != "json" or field.get("content_args"):
        return shown
    sample = shown.calls.write([(SAMPLE_NAME, SAMPLE_ARGUMENTS)])
    if "".join(opening.split()) in "".join(sample.split()):
        return shown  # They agree, and the chat template also knows the white space.
    if field.get("transform_each") or (
        SAMPLE_NAME not in opening and "{content}" not in str(field.get("transform"))
    ):
        return shown
    named = {"name": SAMPLE_NAME, "arguments": SAMPLE_ARGUMENTS}
    one = opening + to_json(SAMPLE_ARGUMENTS if SAMPLE_NAME in opening else named) + closing
    return replace(shown, calls=read_calls(one, one * (1 + bool(field.get("repeats")))) or shown.calls)


def _ends(field: Mapping[str, Any]) -> tuple[str | None, str | None]:
    found: list[str | None] = []
    for end in ("open", "close"):
        literal = field.get(end)
        found.append(
            literal[0] if isinstance(literal, list) else literal or _plainest(field.get(f"{end}_pattern"))
        )
    return found[0], found[1]


def _plainest(pattern: str | None) -> str | None:
    if pattern is None:
        return None
    text = re.sub(r"\(\?P<name>[^()]*\)", SAMPLE_NAME, pattern)
    text = re.sub(r"\(\?:([^()]*)\)\??", r"\1", text).replace(r"\s*", "").replace(r"\s+", " ")
    text = re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], text)
    with suppress(re.error):
        if re.fullmatch(pattern, text):
            return text
    return None


def for_vocabulary(format: Format, special: Collection[str], ends: Collection[str]) -> Format:
    """`ends` are the end tokens. The engine stops at one, so it is no part of a call."""
    calls = format.calls
    at_end = re.compile("|".join(map(re.escape, ends)) or "(?!)")
    calls = replace(calls, closes=tuple(at_end.split(each)[0] for each in calls.closes))
    if "<|python_tag|>" in special and calls.opens[0].startswith("{"):
        calls = replace(calls, opens=(*calls.opens, *(f"<|python_tag|>{each}" for each in calls.opens)))
    return replace(format, calls=calls)
