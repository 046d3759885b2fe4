"""Writes the Lark grammar of a reply's tool calls and typed answer, in the model's own format."""

import json
import re
from collections.abc import Iterable
from typing import Any

from upwell_engine.chat import schemas
from upwell_engine.chat.formats import ID, Calls, Format
from upwell_engine.chat.schemas import Schema

MOST_SPACE = 4
"""Characters of white space where a format has some. Any more would let a model stall."""
# Models differ on the space after a separator. A call is not refused for a keyword that cannot be enforced.
ARGUMENT_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
    "lenient": True,
}
_BITS = 64
_MOST_CHARACTERS = 2**22
# Each argument is compiled with the definitions that it uses, so large ones are compiled once, in order.
_MOST_COPIED_CHARACTERS = 2**16
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_ANY = "(?s:.*)"
# Cut as JSON is, so that an answer in JSON can start as a call does, and the lexer need not choose.
_LEXEME = re.compile(rf'(?s)^\{{(?=")|"\w+"|[:,] |{ID}|(?:(?![:,] |"\w+")[^{ID}])+')


def reply_grammar(format: Format, tools: dict[str, Schema], several: bool, answer: bool, forced: bool) -> str:
    """Unless `forced`, it starts at a call's trigger. `answer` refers to a grammar of that name."""
    lark = _Lark()
    bodies = [_calls(lark, format.calls, tools, several)] if tools else []
    if answer:
        bodies.append(f"{lark.one_of(format.answer_opens[:2] or [''])} @answer")
    start = lark.rule(*bodies)
    if forced and format.thinks:
        opening, closing = map(literal, format.reasoning)
        start = rf"{opening} | ({closing} /\n{{1,{MOST_SPACE}}}/?)? {start}"
    # The model is left to choose its tokens: a marker's own token is not how the library would spell it.
    return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *lark.lines])


def literal(text: str) -> str:
    # JSON leaves the delete character bare, and Lark does not take it so.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class _Lark:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = 0

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def rule(self, *options: str, attributes: str = "") -> str:
        """Equal rules share a name."""
        key = attributes, " | ".join(options)
        self._size += len(key[1])
        if self._size > _MOST_CHARACTERS:
            raise ValueError(f"their grammar would have over {_MOST_CHARACTERS} characters")
        if key not in self._names:
            self._names[key] = self.name()
            self.lines.append(f"{self._names[key]}{attributes}: {key[1]}")
        return self._names[key]

    def one_of(self, spellings: Iterable[str]) -> str:
        return self.rule(*(" ".join(map(_lexeme, _LEXEME.findall(each))) or '""' for each in spellings))

    def json(self, schema: Any, root: Schema) -> str:
        return self.rule(
            f"%json {json.dumps(schemas.standalone(schema, root) | {'x-guidance': ARGUMENT_OPTIONS})}"
        )

    def members(self, required: list[str], optional: list[str], others: str | None, separator: str) -> str:
        """Each once, in any order: a model that has to keep the schema's order loses those it has passed."""
        # Beyond the bits of a rule's parameter, they come first in order, or may repeat.
        fixed, required = required[_BITS:], required[:_BITS]
        once, repeated = (
            (required + optional)[:_BITS],
            (required + optional)[_BITS:] + [others] * bool(others),
        )
        first, rest = self.name(), self.name()
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        if not once:
            item = self.rule(*map(str, repeated)) if repeated else ""
            return self.rule(f"({item} ({separator} {item})*)?" if item else '""')
        for name, before in ((first, ""), (rest, separator)):
            options = [
                f"{before} {each} {rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, each in enumerate(once)
            ]
            options += [f"{before} {each} {rest}::_" for each in repeated]
            self.lines.append(f"{name}::_ : {' | '.join([end, *options])}")
        return self.rule(f" {separator} ".join([*fixed, f"{first}::0x0"]))


def _lexeme(text: str) -> str:
    return "/[A-Za-z0-9]{9}/" if text == ID else literal(text)


def _calls(lark: _Lark, calls: Calls, tools: dict[str, Schema], several: bool) -> str:
    quote = '"' if calls.opens[0].endswith('"') else ""
    after_name = lark.one_of(each.removeprefix(quote) for each in calls.after_name)
    names = {name: literal(quote + calls.spell_name(name) + quote) for name in tools}
    each = [f"{names[name]} {after_name} {_Arguments(lark, calls, of).top()}" for name, of in tools.items()]
    call, opens = lark.rule(*each), []
    for opening in calls.opens:
        # The token that ends a trigger is drawn before the grammar starts, and may bring white space along.
        trigger = next((each for each in calls.triggers([]) if opening.startswith(each)), "")
        rest = lark.one_of([opening[len(trigger) :].lstrip().removesuffix(quote)])
        opens.append(rf"{literal(trigger)} /[ \n]{{1,{MOST_SPACE}}}/? {rest}" if trigger else rest)
    between = (
        lark.one_of(each.removesuffix(quote) for each in calls.between) if several and calls.between else ""
    )
    more = f"({between} {call})*" if between else ""
    return rf'{lark.rule(*opens)} {call} {more} {lark.one_of(calls.closes)} "\n"?'


class _Arguments:
    """One tool's. llguidance compiles what is JSON. The rest is compiled here."""

    def __init__(self, lark: _Lark, calls: Calls, root: Schema) -> None:
        self._lark, self._root, self._tags, self._quote = lark, root, calls.tags, calls.quote
        self._rules: dict[str, str] = {}

    def top(self) -> str:
        schema = schemas.resolved(self._root, self._root)
        if self._quote:
            return self._quoted(schema)
        if self._tags:
            options = [self._members(each) for each in schemas.alternatives(schema, self._root)]
            return rf'{self._lark.rule(*options)} "\n"?'
        count = len(schema.get("properties", ()))
        copied = count * len(str([self._root.get(key) for key in _DEFINITIONS]))
        is_plain = schema.keys() <= _PLAIN_KEYWORDS and schema.get("additionalProperties") is False
        if is_plain and count <= _BITS and copied <= _MOST_COPIED_CHARACTERS:
            return f'"{{" {self._members(schema)} "}}"'
        return self._lark.json(self._root | {"type": "object"}, self._root)

    def _members(self, schema: Schema) -> str:
        others = schema.get("additionalProperties", True)
        required = dict.fromkeys(schema.get("required", ()), others)
        properties = {
            key: each for key, each in (required | schema.get("properties", {})).items() if each is not False
        }
        members = {key: self._member(literal(self._key(key)), each) for key, each in properties.items()}
        extra = []
        if self._tags or self._quote:
            unlisted = "".join(f" & ~{literal(key)}" for key in properties)
            patterns = schema.get("patternProperties", {}) | ({} if others is False else {"": others})
            for pattern, each in patterns.items():
                key = r'/[^\s<>:,"{}\[\]][^\n<>:,"{}\[\]]*/' + (f" & {_search(pattern)}" if pattern else "")
                extra.append(self._member(f"({key}{unlisted})", each))
        return self._lark.members(
            [members[key] for key in members if key in required],
            [members[key] for key in members if key not in required],
            self._lark.rule(*extra) if extra else None,
            "" if self._tags else '","' if self._quote else "/, ?/",
        )

    def _key(self, key: str) -> str:
        return key if self._tags or self._quote else json.dumps(key, ensure_ascii=False)

    def _member(self, key: str, schema: Any) -> str:
        lark, tags = self._lark, self._tags
        if self._quote:
            return lark.rule(f"""{self._terminal(f'{key} ":"')} {self._quoted(schema)}""")
        if not tags:
            return lark.rule(f"{key} /: ?/ {lark.json(schema, self._root)}")
        close = tags.close.rstrip()
        strings, values, options = [], [], schemas.alternatives(schema, self._root)
        for option in options:
            kinds = schemas.kinds(option, self._root)
            if "string" in kinds:
                strings.append(self._string(option, close))
            if kinds != {"string"}:
                typed = option | {"type": sorted(kinds - {"string"})}
                words = [
                    word
                    for word, value in (("True", True), ("False", False), ("None", None))
                    if self._allows(option, value)
                ]
                values.append(
                    f"{lark.rule(lark.json(typed, self._root), *map(literal, words))} {literal(close)}"
                )
        # Where the two look alike, any text is a value already, and the lexer could not follow both.
        if tags.string_open == tags.value_open and self._string({}, close) in strings:
            strings, values = [self._string({}, close)], []
        sides = [(tags.string_open, strings), (tags.value_open, values)]
        start = f"{literal(tags.key_open)} {key}"
        member = lark.rule(
            *(
                f"{self._terminal(f'{start} {literal(opening)}')} {lark.rule(*of)}"
                for opening, of in sides
                if of
            )
        )
        return lark.rule(f"{member} {literal(tags.close[len(close) :])}")

    def _allows(self, schema: Schema, value: bool | None) -> bool:
        if constants := schemas.constants(schema):
            return any(each is value for each in constants)
        return ("null" if value is None else "boolean") in schemas.kinds(schema, self._root)

    def _terminal(self, expression: str) -> str:
        name = self._lark.name().upper()
        self._lark.lines.append(f"{name}: {expression}")
        return name

    def _string(self, schema: Schema, close: str) -> str:
        """Raw text, with what closes it."""
        if values := schemas.constants(schema):
            return self._lark.rule(*(literal(each + close) for each in values if isinstance(each, str)))
        rules = [_search(schema["pattern"])] if "pattern" in schema else []
        if pattern := schemas.PATTERNS.get(schema.get("format", "")):
            rules.append(_regex(pattern))
        if schema.keys() & {"minLength", "maxLength"}:
            rules.append(_regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"))
        if not rules:
            return self._lark.rule(f"/{_ANY}/ {literal(close)}", attributes="[lazy]")
        body = " & ".join([*rules, f"~(/{_ANY}/ {literal(close)} /{_ANY}/)"])
        return self._terminal(f"({body}) {literal(close)}")

    def _quoted(self, schema: Any) -> str:
        """A value in the syntax of bare keys and raw strings."""
        key = json.dumps(schema)
        if key not in self._rules:
            name = self._rules[key] = self._lark.name()
            options = [
                each
                for option in schemas.alternatives(schema, self._root)
                for each in self._quoted_options(option)
            ]
            self._lark.lines.append(f"{name}: {' | '.join(options)}")
        return self._rules[key]

    def _quoted_options(self, schema: Schema) -> list[str]:
        quote, kinds = str(self._quote), schemas.kinds(schema, self._root)
        options = [f"{literal(quote)} {self._string(schema, quote)}"] if "string" in kinds else []
        if scalars := sorted(kinds - {"string", "array", "object"}):
            options.append(self._lark.json(schema | {"type": scalars}, self._root))
        if self._allows(schema, None):
            options.append('"None"')
        if "object" in kinds:
            options.append(f'"{{" {self._members(schema)} "}}"')
        if "array" in kinds:
            options.append(f'"[" {self._items(schema)} "]"')
        return options

    def _items(self, schema: Schema) -> str:
        items = schema.get("items", True)
        if fixed := schema.get("prefixItems") or (items if isinstance(items, list) else None):
            return ' "," '.join(map(self._quoted, fixed))
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or items is False:
            return ""
        item = self._quoted(items)
        more = "" if most == 1 else f'("," {item}){{{max(0, least - 1)},{"" if most is None else most - 1}}}'
        return f"({item} {more}){'' if least else '?'}"


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere, but a grammar's must match the whole."""
    if pattern.startswith("^") and pattern.endswith("$") and not pattern.endswith(r"\$"):
        return _regex(re.sub(r"(?<!\\)\$\|\^", "|", pattern[1:-1]))
    start = pattern[1:] if pattern.startswith("^") else f"{_ANY}{pattern}"
    return _regex(start[:-1] if start.endswith("$") and not start.endswith(r"\$") else f"{start}{_ANY}")


def _regex(pattern: str) -> str:
    # JSON Schema's classes are ASCII.
    spelled = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    return "/(?:" + re.sub(r"(?s)\\.|.", lambda part: spelled.get(part[0], part[0]), pattern) + ")/"
