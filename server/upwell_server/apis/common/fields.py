"""What the dialects' request bodies are made of."""

import difflib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi.exceptions import RequestValidationError
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from upwell_engine.request import MAX_CHOICES, MAX_LOGPROBS, MAX_PHRASE_LENGTH
from upwell_server.apis.common.errors import HttpError, invalid

LARGEST_COUNT = 2**31 - 1


def _whole(value: Any) -> Any:
    """JSON does not tell 5.0 from 5."""
    return int(value) if type(value) is float and value.is_integer() else value


def _all_whole(items: Any) -> Any:
    """A prompt may have millions of ids, too many for a call each."""
    return list(map(_whole, items)) if type(items) is list and float in map(type, items) else items


Whole = BeforeValidator(_whole)
# A long list of bad items would otherwise cost an error each.
FirstErrorOnly = Field(fail_fast=True)

Count = Annotated[int, Field(ge=0, le=LARGEST_COUNT), Whole]
PositiveCount = Annotated[int, Field(ge=1, le=LARGEST_COUNT), Whole]
ChoiceCount = Annotated[int, Field(ge=1, le=MAX_CHOICES), Whole]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), Whole]
TopK = Annotated[int, Field(ge=-1, le=LARGEST_COUNT), Whole]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), Whole]
Temperature = Annotated[float, Field(ge=0, le=1000)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(min_length=1, max_length=1024)]
Phrase = Annotated[str, Field(min_length=1, max_length=MAX_PHRASE_LENGTH)]
Phrases = Annotated[list[Phrase], Field(max_length=64)]
Texts = Annotated[list[Text], Field(min_length=1, max_length=2048)]
TokenIds = Annotated[
    list[Annotated[int, Field(ge=0, le=LARGEST_COUNT)]],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_all_whole),
]
JsonObject = dict[str, Any]


class Only:
    """Marks a field that cannot be honoured. It takes null, and the values that ask for nothing."""

    def __init__(self, *neutral: Any) -> None:
        self._neutral = [*neutral, None]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return handler(
            Annotated[source, AfterValidator(self._check), WithJsonSchema({"enum": self._neutral})]
        )

    def _check(self, value: Any) -> None:
        if not any(value == each and (type(value) is bool) == (type(each) is bool) for each in self._neutral):
            allowed = " or ".join(map(json.dumps, self._neutral))
            raise PydanticCustomError("unsupported", f"is not supported, and may only be {allowed}")


class Body(BaseModel):
    """An object in a request. Unknown fields are refused, and null stands for a field's default."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _stop_at_first_unknown(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config["extra"] == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in known:
                    near = difflib.get_close_matches(key[:64], known, n=1, cutoff=0.8)
                    hint = f"; did you mean {near[0]}?" if near else ""
                    raise PydanticCustomError("unsupported", f"is not supported{hint}", {"key": key[:64]})
        return given

    def given(self, *names: str, **renamed: str) -> dict[str, Any]:
        """The named fields that are set. A keyword gives the engine's name for one of them."""
        sources = {name: name for name in names} | renamed
        return {name: value for name, field in sources.items() if (value := getattr(self, field)) is not None}


def _described(**required: JsonObject) -> WithJsonSchema:
    """Publishes what the chat model requires of an object. It does the checking, with clearer errors."""
    return WithJsonSchema({"type": "object", "properties": required, "required": [*required]})


_STRING = {"type": "string"}
TextPart = Annotated[JsonObject, _described(type=_STRING | {"const": "text"}, text=_STRING)]
ToolCall = Annotated[
    JsonObject, _described(function={"type": "object", "properties": {"name": _STRING}, "required": ["name"]})
]


class ChatMessage(Body):
    """The chat model checks the rest, and the template may read fields of its own."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], FirstErrorOnly] | None = None
    tool_calls: Annotated[list[ToolCall], FirstErrorOnly] | None = None
    images: Annotated[Any, Only([])] = None
    audio: Annotated[Any, Only()] = None
    function_call: Annotated[Any, Only()] = None


ChatMessages = Annotated[list[ChatMessage], Field(max_length=16384, fail_fast=True)]


def as_dicts(messages: list[ChatMessage]) -> list[JsonObject]:
    return [message.model_dump(exclude_none=True) for message in messages]


def with_exact_bounds(description: JsonObject) -> JsonObject:
    """FastAPI makes every bound a float, and as such those of `Seed` are written too wide."""

    def number(spelled: str) -> float:
        return int(value) if (value := float(spelled)).is_integer() else value

    return json.loads(json.dumps(description), parse_float=number)


def explain(error: RequestValidationError) -> HttpError:
    """Of a union's complaints, the one from the member that came nearest. It never quotes a value."""

    def nearness(each: Mapping[str, Any]) -> tuple[bool, int, bool, list[int]]:
        # A list is found too long only once its items have fitted.
        path, kind = _path(each, error.body), each["type"]
        indices = [part for part in path if isinstance(part, int)]
        return kind == "too_long", len(path), not kind.endswith("_type"), indices

    nearest = max(error.errors(), key=nearness)
    field = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}" for part in _path(nearest, error.body)
    )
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
