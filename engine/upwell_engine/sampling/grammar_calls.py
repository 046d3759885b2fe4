"""Writes the Lark grammar of a reply's tool calls and typed answer, in the model's own format."""

import json
from typing import Any

from upwell_engine.chat import schemas
from upwell_engine.chat.formats import Calls, Format, Tags
from upwell_engine.chat.schemas import Schema
from upwell_engine.sampling.grammar_lark import ANY, BITS, Lark, literal, regex, search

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
# Each argument is compiled with the definitions that it uses, so large ones are compiled once, in order.
_MOST_COPIED_CHARACTERS = 2**16
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}


def reply_grammar(format: Format, tools: dict[str, Schema], several: bool, answer: bool, forced: bool) -> str:
    """Unless `forced`, it starts at a call's trigger. `answer` refers to a grammar of that name."""
    lark = Lark()
    bodies = [_calls(lark, format.calls, tools, several)] if tools else []
    if answer:
        bodies.append(f"{lark.one_of(format.answer_opens[:2] or [''])} @answer")
    start = lark.rule(*bodies)
    if forced and format.thinks:
        opening, closing = map(literal, format.reasoning)
        start = rf"{opening} | ({closing} /\n{{1,{MOST_SPACE}}}/?)? {start}"
    # The model is left to choose its tokens: a marker's own token is not how the library would spell it.
    return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *lark.lines])


def _calls(lark: Lark, calls: Calls, tools: dict[str, Schema], several: bool) -> str:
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
    # A last line break is part of the lexeme, or the lexer would take it for the start of another call.
    closes = lark.one_of(each + end for each in calls.closes for end in ("", "\n"))
    return f"{lark.rule(*opens)} {call} {more} {closes}"


class _Arguments:
    """One tool's. llguidance compiles what is JSON. The rest is compiled here."""

    def __init__(self, lark: Lark, calls: Calls, root: Schema) -> None:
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
        if is_plain and count <= BITS and copied <= _MOST_COPIED_CHARACTERS:
            return f'"{{" {self._members(schema)} "}}"'
        return self._json(self._root | {"type": "object"})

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
                key = r'/[^\s<>:,"{}\[\]][^\n<>:,"{}\[\]]*/' + (f" & {search(pattern)}" if pattern else "")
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
        if self._tags:
            return self._tagged(self._tags, key, schema)
        if self._quote:
            return self._lark.rule(self._lark.terminal(f'{key} ":"') + " " + self._quoted(schema))
        return self._lark.rule(f"{key} /: ?/ {self._json(schema)}")

    def _json(self, schema: Any) -> str:
        alone = schemas.standalone(schema, self._root) | {"x-guidance": ARGUMENT_OPTIONS}
        return self._lark.rule(f"%json {json.dumps(alone)}")

    def _tagged(self, tags: Tags, key: str, schema: Any) -> str:
        lark, close = self._lark, tags.close.rstrip()
        strings, values = [], []
        for option in schemas.alternatives(schema, self._root):
            kinds = schemas.kinds(option, self._root)
            if "string" in kinds:
                strings.append(self._string(option, close))
            if kinds != {"string"}:
                # Some templates print these as Python does, so their models write them so.
                words = [literal(str(each)) for each in (True, False, None) if self._allows(option, each)]
                typed = self._json(option | {"type": sorted(kinds - {"string"})})
                values.append(f"{lark.rule(typed, *words)} {literal(close)}")
        # Where the two look alike, any text is a value already, and the lexer could not follow both.
        if tags.string_open == tags.value_open and self._string({}, close) in strings:
            strings, values = [self._string({}, close)], []
        ways = [
            lark.terminal(f"{literal(tags.key_open)} {key} {literal(opening)}") + " " + lark.rule(*options)
            for opening, options in ((tags.string_open, strings), (tags.value_open, values))
            if options
        ]
        return lark.rule(f"{lark.rule(*ways)} {literal(tags.close[len(close) :])}")

    def _allows(self, schema: Schema, value: bool | None) -> bool:
        if constants := schemas.constants(schema):
            return any(each is value for each in constants)
        return ("null" if value is None else "boolean") in schemas.kinds(schema, self._root)

    def _string(self, schema: Schema, close: str) -> str:
        """Raw text, with what closes it."""
        if values := schemas.constants(schema):
            return self._lark.rule(*(literal(each + close) for each in values if isinstance(each, str)))
        rules = [search(schema["pattern"])] if "pattern" in schema else []
        if pattern := schemas.PATTERNS.get(schema.get("format", "")):
            rules.append(regex(pattern))
        if schema.keys() & {"minLength", "maxLength"}:
            rules.append(regex(f"(?s:.{_repeats(schema.get('minLength', 0), schema.get('maxLength'))})"))
        if not rules:
            return self._lark.rule(f"/{ANY}/ {literal(close)}", attributes="[lazy]")
        body = " & ".join([*rules, f"~(/{ANY}/ {literal(close)} /{ANY}/)"])
        return self._lark.terminal(f"({body}) {literal(close)}")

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
            self._lark.define(name, " | ".join(options))
        return self._rules[key]

    def _quoted_options(self, schema: Schema) -> list[str]:
        quote, kinds = str(self._quote), schemas.kinds(schema, self._root)
        options = [f"{literal(quote)} {self._string(schema, quote)}"] if "string" in kinds else []
        if scalars := sorted(kinds - {"string", "array", "object"}):
            options.append(self._json(schema | {"type": scalars}))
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
        more = "" if most == 1 else f'("," {item}){_repeats(max(0, least - 1), most and most - 1)}'
        return f"({item} {more}){'' if least else '?'}"


def _repeats(least: Any, most: Any) -> str:
    return f"{{{int(least)},{'' if most is None else int(most)}}}"
