"""Dataclasses whose fields cast and check themselves.

Wire clients send numbers and booleans as strings, so each field takes either. This uses the standard
library alone because the engine must run wherever torch and transformers do.
"""

import dataclasses
import difflib
import json
import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from upwell_engine.errors import InvalidArgument

Check = Callable[[str, Any], Any]
"""Takes a field's name and a raw value. Returns the clean value, or raises InvalidArgument."""


def takes(**schema: Any) -> Callable[[Any], Check]:
    """Gives a check the JSON Schema of the values that it takes."""

    def describe(check: Any) -> Check:
        check.schema = schema
        return check

    return describe


def schema_of(check: Check) -> dict[str, Any]:
    return getattr(check, "schema", {})


def refusal(name: str, expected: str, value: Any) -> InvalidArgument:
    return InvalidArgument(f"{name} must be {expected}, not {reprlib.repr(value)}", name)


def _as_number(value: Any) -> int | float | None:
    if isinstance(value, str):
        for parse in (int, float):
            try:
                return _as_number(parse(value))
            except ValueError:
                continue
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if math.isfinite(value) else None


def integer(low: int, high: int = 2**31 - 1) -> Check:
    @takes(type="integer", minimum=low, maximum=high)
    def check(name: str, value: Any) -> int:
        parsed = _as_number(value)
        if parsed is None or parsed != int(parsed) or not low <= parsed <= high:
            raise refusal(name, f"an integer from {low} to {high}", value)
        return int(parsed)

    return check


def number(low: float, high: float, *, above: bool = False) -> Check:
    """A number from `low` to `high`; with `above`, `low` itself is refused."""
    expected = (
        f"a number above {low:g} and at most {high:g}" if above else f"a number from {low:g} to {high:g}"
    )

    @takes(type="number", maximum=high, **{"exclusiveMinimum" if above else "minimum": low})
    def check(name: str, value: Any) -> float:
        parsed = _as_number(value)
        if parsed is None or not low <= parsed <= high or (above and parsed == low):
            raise refusal(name, expected, value)
        return float(parsed)

    return check


@takes(type="boolean")
def boolean(name: str, value: Any) -> bool:
    spelled = str(value).lower() if isinstance(value, str | int) else None
    if spelled not in ("true", "false", "1", "0"):
        raise refusal(name, "true or false", value)
    return spelled in ("true", "1")


@takes(type="string")
def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise refusal(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{name} is not valid UTF-8 at character {error.start}") from None
    return value


@takes(type="object")
def json_object(name: str, value: Any) -> dict[Any, Any]:
    """An object, or a string that holds one: Triton's request parameters cannot nest."""
    try:
        parsed = json.loads(value) if isinstance(value, str | bytes) else value
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{name} must be valid JSON: {error}", name) from None
    if not isinstance(parsed, Mapping):
        raise refusal(name, "a JSON object", parsed)
    return dict(parsed)


def one_of(*choices: Any) -> Check:
    by_spelling = {str(choice): choice for choice in choices}

    @takes(enum=list(choices))
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, str | int) or str(value) not in by_spelling:
            raise refusal(name, f"one of {', '.join(by_spelling)}", value)
        return by_spelling[str(value)]

    return check


def several(item: Check, most: int) -> Check:
    """A list of up to `most` items, or one item alone."""

    @takes(type="array", items=schema_of(item), maxItems=most)
    def check(name: str, value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) > most:
            raise InvalidArgument(f"{name} may hold at most {most} items, not {len(items)}")
        return tuple(item(name, each) for each in items)

    return check


def option(default: Any, check: Check, help: str = "", *, nullable: bool = False) -> Any:
    """A field of an `Options` class. None means the default, unless the field is `nullable`."""
    return dataclasses.field(default=default, metadata={"check": check, "help": help, "nullable": nullable})


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is field.default or (value is None and field.metadata["nullable"]):
                continue
            clean = field.default if value is None else field.metadata["check"](field.name, value)
            object.__setattr__(self, field.name, clean)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        for key in values:
            if key not in names:
                near = difflib.get_close_matches(str(key)[:64], names, n=1)
                hint = f"did you mean {near[0]}?" if near else f"the known ones are {', '.join(names)}"
                raise InvalidArgument(f"unknown parameter {reprlib.repr(key)}; {hint}")
        return cls(**values)

    @classmethod
    def schema(cls) -> dict[str, dict[str, Any]]:
        """Each field's JSON Schema."""
        return {
            field.name: schema_of(field.metadata["check"])
            | {"description": field.metadata["help"], "default": [] if field.default == () else field.default}
            for field in dataclasses.fields(cls)
        }

    def to_dict(self) -> dict[str, Any]:
        """The fields that differ from their defaults, in a form that `from_dict` takes back."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}
