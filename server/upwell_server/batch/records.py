"""What the readers of every format give."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from upwell_engine.errors import InvalidArgument

MAX_ROW_CHARACTERS = 2**26


class Record(NamedTuple):
    line: int
    fields: dict[str, Any]
    spelled: str
    """`fields` as a JSON object. A JSONL row keeps its own spelling, so no number is rounded."""
    problem: str | None = None


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def record_of(line: int, fields: dict[str, Any], problem: str | None = None) -> Record:
    return Record(line, fields, to_json(fields), problem)


def unreadable(line: int, text: str, problem: str) -> Record:
    return record_of(line, {"input": text.rstrip("\r\n")}, problem)


def folded(name: str) -> str:
    return name.strip().casefold()


def find_name(names: Iterable[str], wanted: str) -> str | None:
    """The exact name, or else the only one that differs in case or outer spaces."""
    near = [name for name in names if folded(name) == folded(wanted)]
    if wanted in near:
        return wanted
    if len(near) > 1:
        raise InvalidArgument(f"both {near[0]!r} and {near[1]!r} could be the field {wanted!r}")
    return near[0] if near else None
