"""Reads JSON schemas, and rewrites what pydantic and zod write into what a grammar can enforce."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

KINDS = frozenset(["string", "integer", "number", "boolean", "null", "array", "object"])
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""Those that llguidance enforces. To JSON Schema, any other is a remark."""

_KIND_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_SYNONYMS = {"url": "uri", "guid": "uuid"} | {f"uuid{version}": "uuid" for version in range(1, 9)}
_REMARKS = (
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "$schema",
    "x-guidance",
    "discriminator",
)
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "additionalItems", "anyOf", "oneOf", "allOf")
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
# One that is never closed matches too. Else the search would start again within it, in quadratic time.
_LOOKAROUND = re.compile(
    r"(?s)\(\?<?[=!](?:\\.|\[(?:\\.|[^\]\\])*+\]?|\((?:\\.|[^()\\])*+\)|[^()\\\[])*+(?P<end>\))?"
)
_MOST_HOPS = 8
_MOST_BRANCHES = 1024


def resolved(schema: Any, root: Any) -> Schema:
    """Follows references, and an `allOf` of one. What is no object allows anything."""
    for _ in range(_MOST_HOPS):
        if not isinstance(schema, dict):
            return {}
        if isinstance(schema.get("$ref"), str):
            key, target = "$ref", _pointed_at(schema["$ref"], root)
        elif isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
            key, target = "allOf", schema["allOf"][0]
        else:
            return schema
        siblings = {name: value for name, value in schema.items() if name != key}
        schema = (target if isinstance(target, dict) else {}) | siblings
        if isinstance(target, dict) and _listed(siblings, "required"):
            schema["required"] = [*_listed(target, "required"), *siblings["required"]]
    return {}


def alternatives(schema: Any, root: Any) -> list[Schema]:
    """A union's members, each with the keywords that stand beside the union. It may refer to itself."""
    found, pending, seen = [], [resolved(schema, root)], set[int]()
    while pending:
        option = pending.pop()
        if not (branches := _listed(option, "anyOf") or _listed(option, "oneOf")):
            found.append(option)
            continue
        common = {key: value for key, value in option.items() if key not in ("anyOf", "oneOf")}
        if len(seen) + len(branches) > _MOST_BRANCHES:
            return [{}]
        pending += [_merged(common, resolved(each, root)) for each in branches[::-1] if id(each) not in seen]
        seen.update(map(id, branches))
    return found or [{}]


def _merged(common: Schema, option: Schema) -> Schema:
    merged = common | option
    if "properties" in common:
        merged["properties"] = _mapping(common, "properties") | _mapping(option, "properties")
    if "required" in common:
        merged["required"] = _listed(common, "required") + _listed(option, "required")
    return merged


def constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema, "enum")


def kinds(schema: Any, root: Any) -> frozenset[str]:
    """The JSON types that a value may have."""
    return frozenset().union(*map(_own_kinds, alternatives(schema, root)))


def _own_kinds(schema: Schema) -> frozenset[str]:
    if values := constants(schema):
        return frozenset(_KIND_OF.get(type(value), "null") for value in values)
    if named := ([schema["type"]] if isinstance(schema.get("type"), str) else _listed(schema, "type")):
        return KINDS.intersection([*map(str, named), *["integer"] * ("number" in named)]) or KINDS
    return KINDS


def property_schema(root: Any, key: str) -> Any:
    holders = alternatives(root, root)
    found = [each[key] for holder in holders if key in (each := _mapping(holder, "properties"))]
    return {"anyOf": found} if found else holders[0].get("additionalProperties")


def rewritten(schema: Any, change: Callable[[Schema], Any]) -> Any:
    """Applies `change` to each subschema, innermost first."""
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: rewritten(schema[key], change) for key in _NESTED if key in schema}
    for key in _BY_NAME:
        if named := _mapping(schema, key):
            inner[key] = {name: rewritten(each, change) for name, each in named.items()}
    return change(schema | inner)


def enforceable(root: Any, *, lenient: bool = False) -> Any:
    """A schema whose instances are all valid under `root`. `lenient` lets go of a pattern's lookarounds."""

    def change(given: Schema) -> Schema:
        schema = _without_remarks(given)
        # zod spells out an email address with lookarounds that the format implies.
        if _looks_around(schema) and (lenient or schema.get("format") == "email"):
            schema["pattern"] = _LOOKAROUND.sub(
                lambda found: "" if found["end"] else found[0], schema["pattern"]
            )
        # pydantic's Decimal is a number, or a string with a lookahead.
        if simple := [each for each in _listed(given, "anyOf") if not _looks_around(each)]:
            schema["anyOf"] = simple
        if options := _listed(schema, "oneOf"):
            tag = _mapping(given, "discriminator").get("propertyName")
            del schema["oneOf"]
            schema["anyOf" if tag and "anyOf" not in schema else "oneOf"] = [
                _with_tags(each, tag, root) for each in options
            ]
        return _without_property_names(schema, root) if "propertyNames" in schema else schema

    return rewritten(root, change)


def for_arguments(parameters: Any) -> Schema:
    """A tool's parameters. An object takes no key that it does not list, unless it says so or lists none."""
    root = {"type": "object"} | (parameters if isinstance(parameters, dict) else {})

    # The parts of an intersection each list only some of the keys. So do an object and a union beside it.
    parts: list[Schema] = []
    rewritten(root, parts.append)
    has_intersection = any(
        "allOf" in each or ("properties" in each and each.keys() & _COMBINING) for each in parts
    )

    def closed(schema: Schema) -> Schema:
        properties = _mapping(schema, "properties")
        lists_all = all(str(key) in properties for key in _listed(schema, "required"))
        if properties and lists_all and not has_intersection:
            return {"additionalProperties": False} | schema
        return schema

    # No parameters, or an empty list of them, is a tool without arguments. A bare object is any object.
    is_bare = root == parameters and "properties" not in root
    if not (is_bare or root.keys() & _COMBINING or root.get("required")):
        root = {"additionalProperties": False} | root
    return enforceable(rewritten(root, closed), lenient=True)


def shallow(schema: Schema) -> Schema:
    """Only the names and the types of an object's properties."""
    top = resolved(schema, schema)
    properties = {
        key: {"type": sorted(kinds(each, schema))} for key, each in _mapping(top, "properties").items()
    }
    required = [key for key in _listed(top, "required") if str(key) in properties]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": not properties,
    }


def standalone(part: Any, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with only the definitions that it refers to."""
    names: dict[str, str] = {}
    pending: list[str] = []

    def point(schema: Schema) -> Schema:
        schema = {key: value for key, value in schema.items() if key not in ("$defs", "definitions", "$id")}
        if isinstance(target := schema.get("$ref"), str) and _pointed_at(target, root) is not None:
            if target not in names:
                names[target] = str(len(names))
                pending.append(target)
            schema["$ref"] = f"#/$defs/{names[target]}"
        return schema

    alone, definitions = rewritten(part if isinstance(part, dict) else {}, point), {}
    while pending:
        target = pending.pop()
        definitions[names[target]] = rewritten(_pointed_at(target, root), point)
    return alone | {"$defs": definitions} if definitions else alone


def _without_remarks(given: Schema) -> Schema:
    schema = {key: value for key, value in given.items() if key not in _REMARKS}
    if isinstance(name := schema.pop("format", None), str) and _SYNONYMS.get(name, name) in FORMATS:
        schema["format"] = _SYNONYMS.get(name, name)
    return schema


def _with_tags(branch: Any, tag: Any, root: Any) -> Any:
    """A tag with a default may be left out, but only a tag that is there tells the branches apart."""
    properties = _mapping(resolved(branch, root), "properties")
    tags = (
        [tag]
        if tag
        else [key for key, each in properties.items() if len(constants(resolved(each, root))) == 1]
    )
    if not tags or not isinstance(branch, dict):
        return branch
    return branch | {"required": [*_listed(branch, "required"), *tags]}


def _without_property_names(schema: Schema, root: Any) -> Schema:
    """For a map. Anything else is left as it is."""
    names = _without_remarks(resolved(schema["propertyNames"], root))
    rest = {key: value for key, value in schema.items() if key != "propertyNames"}
    rules = names.keys() - {"type"}
    if not rules:
        return rest
    if rest.get("properties"):
        return schema
    values, closed = rest.get("additionalProperties", True), rest | {"additionalProperties": False}
    if keys := constants(names):
        return closed | {"properties": {str(key): values for key in keys}}
    if patterns := _mapping(rest, "patternProperties"):
        return closed if rules <= {"pattern"} and [*patterns] == [names["pattern"]] else schema
    if rules <= {"minLength", "maxLength"}:
        pattern = f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    elif "pattern" in rules and rules <= {"pattern", "format"}:
        pattern = names["pattern"]
    elif rules == {"format"} and names["format"] in PATTERNS:
        pattern = f"^{PATTERNS[names['format']]}$"
    else:
        return schema
    return closed | {"patternProperties": {str(pattern): values}}


_DAY = r"(?:0[13578]|1[02])-31|(?:0[13-9]|1[0-2])-30|(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9])"
_DATE = rf"[0-9]{{4}}-(?:{_DAY})"
_TIME = (
    r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
)
PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_%+-]+(?:\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-\[\]_a-z~]+",
}
"""Formats, for the places where a string is not JSON's."""


def _pointed_at(reference: str, root: Any) -> Any:
    start, *path = unquote(reference).split("/")
    target = root if start == "#" else None
    for step in path:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            is_index = key.isdecimal() and len(key) < 10 and int(key) < len(target)
            target = target[int(key)] if is_index else None
        else:
            target = target.get(key) if isinstance(target, dict) else None
    return target


def _looks_around(schema: Any) -> bool:
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    return isinstance(pattern, str) and any(found["end"] for found in _LOOKAROUND.finditer(pattern))


def _listed(schema: Schema, key: str) -> list[Any]:
    return schema[key] if isinstance(schema.get(key), list) else []


def _mapping(schema: Schema, key: str) -> Schema:
    return schema[key] if isinstance(schema.get(key), dict) else {}
