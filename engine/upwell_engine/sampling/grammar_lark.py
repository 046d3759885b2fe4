"""Builds a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Iterable

from upwell_engine.chat.formats import ID

ANY = "(?s:.*)"
BITS = 64
"""Of a rule's parameter, which remembers the members that have been written."""
MOST_CHARACTERS = 2**22
# Cut as JSON is, so that an answer in JSON can start as a call does, and the lexer need not choose.
_LEXEME = re.compile(rf'(?s)^\{{(?=")|"\w+"|[:,] |{ID}|(?:(?![:,] |"\w+")[^{ID}])+')


def literal(text: str) -> str:
    # JSON leaves the delete character bare, and Lark does not take it so.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Lark:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = 0

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > MOST_CHARACTERS:
            raise ValueError(f"their grammar would have over {MOST_CHARACTERS} characters")
        self.lines.append(f"{name}: {body}")

    def rule(self, *options: str, attributes: str = "") -> str:
        """Equal rules share a name."""
        key = attributes, " | ".join(options)
        if key not in self._names:
            self._names[key] = self.name()
            self.define(self._names[key] + attributes, key[1])
        return self._names[key]

    def terminal(self, expression: str) -> str:
        self.define(name := self.name().upper(), expression)
        return name

    def one_of(self, spellings: Iterable[str]) -> str:
        return self.rule(*(" ".join(map(_lexeme, _LEXEME.findall(each))) or '""' for each in spellings))

    def members(self, required: list[str], optional: list[str], others: str | None, separator: str) -> str:
        """Each once, in any order: a model that has to keep the schema's order loses those it has passed."""
        # Beyond the bits of a rule's parameter, they come first in order, or may repeat.
        fixed, required = required[BITS:], required[:BITS]
        listed = required + optional
        once, repeated = listed[:BITS], listed[BITS:] + ([others] if others else [])
        first, rest = self.name(), self.name()
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        if not once:
            item = self.rule(*repeated) if repeated else ""
            return self.rule(f"({item} ({separator} {item})*)?" if item else '""')
        for name, before in ((first, ""), (rest, separator)):
            options = [
                f"{before} {each} {rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, each in enumerate(once)
            ]
            options += [f"{before} {each} {rest}::_" for each in repeated]
            self.define(f"{name}::_ ", " | ".join([end, *options]))
        return self.rule(f" {separator} ".join([*fixed, f"{first}::0x0"]))


def _lexeme(text: str) -> str:
    return "/[A-Za-z0-9]{9}/" if text == ID else literal(text)


def search(pattern: str) -> str:
    """A schema's pattern may match anywhere, but a grammar's must match the whole."""
    if pattern.startswith("^") and pattern.endswith("$") and not pattern.endswith(r"\$"):
        return regex(re.sub(r"(?<!\\)\$\|\^", "|", pattern[1:-1]))
    start = pattern[1:] if pattern.startswith("^") else f"{ANY}{pattern}"
    return regex(start[:-1] if start.endswith("$") and not start.endswith(r"\$") else f"{start}{ANY}")


def regex(pattern: str) -> str:
    # JSON Schema's classes are ASCII.
    spelled = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    return "/(?:" + re.sub(r"(?s)\\.|.", lambda part: spelled.get(part[0], part[0]), pattern) + ")/"
