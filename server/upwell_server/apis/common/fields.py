"""What the dialects' request bodies are made of."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from upwell_engine.images import MAX_IMAGES
from upwell_engine.options import Options
from upwell_engine.request import SamplingParams
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.unknown import check_names

JsonObject = dict[str, Any]

MAX_NESTING = 64
PARAMETERS = SamplingParams.schema()
LARGEST_COUNT = PARAMETERS["max_tokens"]["maximum"]
_CONSTRAINTS = {"minimum": "ge", "exclusiveMinimum": "gt", "maximum": "le", "minLength": "min_length"}
_CONSTRAINTS |= dict.fromkeys(["maxLength", "maxItems", "maxProperties"], "max_length")


def _whole(value: Any) -> Any:
    """JSON does not tell 5.0 from 5."""
    return int(value) if type(value) is float and value.is_integer() else value


def _all_whole(items: Any) -> Any:
    """A prompt may have millions of ids, too many for a call each."""
    return list(map(_whole, items)) if type(items) is list and float in map(type, items) else items


Whole = BeforeValidator(_whole)
# A long list of bad items would otherwise cost an error each.
FirstErrorOnly = Field(fail_fast=True)


def _annotation(schema: Mapping[str, Any]) -> Any:
    """The pydantic type of a JSON Schema of the engine's."""
    if "enum" in schema:
        return Literal[*schema["enum"]]
    limits = {_CONSTRAINTS[key]: value for key, value in schema.items() if key in _CONSTRAINTS}
    if limits.get("le", 0) > 2**53:
        # FastAPI makes every bound a float, which would round this one up.
        limits["lt"] = limits.pop("le") + 1
    kind: Any = {"integer": int, "number": float, "string": str, "boolean": bool}.get(
        schema["type"], JsonObject
    )
    if schema["type"] == "array":
        item = _annotation(schema["items"])
        many: Any = Annotated[list[item], Field(**limits)]  # type: ignore[valid-type]
        return item | many if schema["items"]["type"] == "string" else many
    if "propertyNames" in schema:
        key = Annotated[str, Field(pattern=schema["propertyNames"]["pattern"])]
        kind = dict[key, _annotation(schema["additionalProperties"])]  # type: ignore[misc]
        limits |= {"fail_fast": True, "json_schema_extra": {"additionalProperties": False}}
    return Annotated[kind, Field(**limits), Whole] if kind is int else Annotated[kind, Field(**limits)]


Count: Any = _annotation(PARAMETERS["max_tokens"])
ChoiceCount: Any = _annotation(PARAMETERS["n"])
LogprobCount: Any = _annotation(PARAMETERS["logprobs"])
PositiveCount = Annotated[int, Field(ge=1, le=LARGEST_COUNT), Whole]
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(min_length=1, max_length=1024)]
MAX_TEXTS = 2048
ManyTexts = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
Texts = Annotated[list[Text], ManyTexts]
AnyTexts = Annotated[list[str], Field(max_length=MAX_TEXTS, fail_fast=True)]
Images = Annotated[
    list[str], Field(max_length=MAX_IMAGES, fail_fast=True, description="Each in base64, or a data: URL.")
]
_Ids = list[Annotated[int, Field(ge=0, le=LARGEST_COUNT)]]
AnyTokenIds = Annotated[_Ids, FirstErrorOnly, BeforeValidator(_all_whole)]
TokenIds = Annotated[_Ids, Field(min_length=1, fail_fast=True), BeforeValidator(_all_whole)]


class Only:
    """Marks a field that cannot be honoured. It takes null, and the values that ask for nothing."""

    def __init__(self, *neutral: Any, instead: str = "") -> None:
        self._neutral, self._advice = [*neutral, None], instead and f"; {instead}"

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return handler(
            Annotated[source, AfterValidator(self._check), WithJsonSchema({"enum": self._neutral})]
        )

    def _check(self, value: Any) -> None:
        if not any(value == each and (type(value) is bool) == (type(each) is bool) for each in self._neutral):
            allowed = " or ".join(map(json.dumps, self._neutral))
            raise PydanticCustomError(
                "unsupported", f"is not supported, and may only be {allowed}{self._advice}"
            )


class Body(BaseModel):
    """An object in a request. Null stands for a field's default."""

    model_config = ConfigDict(extra="ignore", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if isinstance(given, dict) and (extra := cls.model_config["extra"]) != "allow":
            known = {field.alias or name for name, field in cls.model_fields.items()}
            check_names(given, known, extra == "forbid")
        return given

    def given(self, *names: str, **renamed: str) -> dict[str, Any]:
        """The named fields that are set. A keyword gives the engine's name for one of them."""
        sources = {name: name for name in names} | renamed
        return {name: value for name, field in sources.items() if (value := getattr(self, field)) is not None}


def body_with(*names: str, of: type[Options] = SamplingParams, **renamed: str) -> Any:
    """A base class with these fields of `of`. A keyword gives one the dialect's own name."""
    sources = {name: name for name in names} | renamed
    members: dict[str, Any] = {}
    for name, own in sources.items():
        schema = of.schema()[name]
        if name == "top_p":  # See `sampling_params`.
            schema["minimum"] = schema.pop("exclusiveMinimum")
        members[own] = _annotation(schema) | None, Field(None, description=schema.get("description"))

    class Base(Body):
        def options_given(self) -> dict[str, Any]:
            return self.given(**sources)

    return create_model(of.__name__, __base__=Base, **members)


def _described(**required: JsonObject) -> WithJsonSchema:
    """Publishes what the chat model requires of an object. It does the checking, with clearer errors."""
    return WithJsonSchema({"type": "object", "properties": required, "required": [*required]})


_STRING = {"type": "string"}
NamedFunction = Annotated[
    JsonObject, _described(function={"type": "object", "properties": {"name": _STRING}, "required": ["name"]})
]


class ChatMessage(Body):
    """The chat model checks the rest, and the template may read fields of its own."""

    model_config = ConfigDict(extra="allow")

    role: Name = Field(description="system, developer, user, assistant, tool, or one of the template's own.")
    content: str | list[Any] | JsonObject | None = Field(
        None, description="Text, or `text` and `image_url` parts; a tool's JSON."
    )
    tool_calls: Annotated[list[NamedFunction], FirstErrorOnly] | None = None
    images: Images | None = None
    audio: Annotated[Any, Only()] = None
    function_call: Annotated[Any, Only()] = None


ManyItems = Field(max_length=16384, fail_fast=True)
ManyTools = Field(max_length=1024, fail_fast=True)
ChatMessages = Annotated[list[ChatMessage], ManyItems]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Body):
    name: FunctionName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] | None = None
    function: Function


Tools = Annotated[list[Tool], ManyTools]


class TemplateOptions(Body):
    """vLLM's fields for the chat template."""

    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template: Annotated[Any, Only()] = None
    documents: Annotated[Any, Only([])] = None

    def template_options(self) -> dict[str, Any]:
        return self.given(
            "chat_template_kwargs", "reasoning_effort", "continue_final_message", "add_generation_prompt"
        )


def as_dicts(objects: Sequence[Body] | None) -> list[JsonObject]:
    return [each.model_dump(exclude_none=True) for each in objects or ()]


def parse_json(text: bytes | str) -> Any:
    """Raises ValueError for NaN, half a surrogate pair, a number out of range, or deep nesting."""
    too_deep = ValueError(f"it nests more than {MAX_NESTING} deep")
    try:
        parsed = msgspec.json.decode(text)
    except RecursionError:
        raise too_deep from None
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    level = [parsed]
    for _ in range(MAX_NESTING + 1):
        if {dict, list}.isdisjoint(map(type, level)):
            return parsed
        containers = [each for each in level if each and type(each) in (dict, list)]
        level = [item for each in containers for item in (each.values() if type(each) is dict else each)]
    raise too_deep


def validated(kind: Any, given: Any) -> Any:
    """A `Body` that did not come over HTTP."""
    try:
        return kind.model_validate(parse_json(json.dumps(given)))
    except ValidationError as error:
        raise explain([each | {"loc": ("body", *each["loc"])} for each in error.errors()], given) from None
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"the body cannot be read as JSON: {error}") from None


def explain(errors: Sequence[Mapping[str, Any]], body: Any) -> HttpError:
    """Of a union's complaints, the one from the member that came nearest. It never quotes a value."""

    def nearness(each: Mapping[str, Any]) -> tuple[bool, int, bool, list[int]]:
        # A list is found too long only once its items have fitted.
        path, kind = _path(each, body), each["type"]
        indices = [part for part in path if isinstance(part, int)]
        return kind == "too_long", len(path), not kind.endswith("_type"), indices

    nearest = max(errors, key=nearness)
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in _path(nearest, body))
    problem = nearest["msg"]
    if nearest["type"] != "unsupported":
        problem = (
            "is required"
            if nearest["type"] == "missing"
            else f"is invalid: {problem[0].lower()}{problem[1:]}"
        )
    return invalid(field[1:], problem) if field else HttpError(400, "the body must be a JSON object")


def _path(error: Mapping[str, Any], value: Any) -> list[str | int]:
    """An error's place in the request, without the names that pydantic gives to a union's members."""
    source, *parts = error["loc"]
    if source != "body":
        return parts
    path = []
    for part in parts:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            path.append(part if isinstance(part, int) else part[:64])
            value = value[part]
    if error["type"] == "missing":
        return path + parts[-1:]
    return [*path, error["ctx"]["key"]] if "key" in error.get("ctx", ()) else path
