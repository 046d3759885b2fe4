"""The fleet's config file: variants, each a set of replicas, and the routes that lead to them."""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from upwell_client.protocol import is_grpc
from upwell_engine.errors import InvalidArgument

VERSION = 1
DEFAULT_VARIANT = "default"
STATE_SUFFIX = ".state.json"
VARIANT_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"

VariantName = Annotated[str, Field(pattern=f"^{VARIANT_NAME}$")]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Variant(_Table):
    urls: Annotated[list[str], Field(min_length=1)]
    model: Annotated[str, Field(min_length=1, max_length=1024)] | None = None


class Route(_Table):
    model: Annotated[str, Field(min_length=1, max_length=1024)]
    max_prompt_characters: Annotated[int, Field(ge=1)] | None = None
    split: dict[str, Annotated[float, Field(ge=0, le=1e9)]]

    @cached_property
    def key(self) -> str:
        """What a promotion is filed under. So an edit of the split overrules it, and no other edit does."""
        return json.dumps([self.model, self.split], sort_keys=True)


class _File(_Table):
    version: int
    shared_conversations: bool = False
    variants: Annotated[dict[VariantName, _Variant], Field(min_length=1)]
    routes: list[Route] = []


@dataclass(frozen=True)
class FleetConfig:
    variants: dict[str, list[str]]
    """The URLs of each."""
    routes: Sequence[Route] = ()
    """Without any, there is one variant, whose servers answer to the names that they report."""
    shared_conversations: bool = False
    state_file: Path | None = None
    models: dict[str, str] = field(default_factory=dict)
    """The LLM or adapter of each variant that names one. The others are their servers' first LLM."""

    @classmethod
    def of_urls(cls, urls: Sequence[str]) -> Self:
        return cls({DEFAULT_VARIANT: list(dict.fromkeys(urls))})

    @classmethod
    def read(cls, path: Path, state_file: Path | None = None) -> Self:
        try:
            file = _parse(path.read_bytes().decode("utf-8-sig"))
        except OSError as error:
            raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
        except UnicodeError:
            raise InvalidArgument(f"cannot use {path}: it is not UTF-8 text") from None
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"cannot use {path}: {error}") from None
        return cls(
            {name: list(dict.fromkeys(variant.urls)) for name, variant in file.variants.items()},
            file.routes,
            file.shared_conversations,
            state_file or path.with_name(path.name + STATE_SUFFIX),
            {name: variant.model for name, variant in file.variants.items() if variant.model},
        )


def _parse(text: str) -> _File:
    values = tomllib.loads(text)
    version = values.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(f"it has version {version}, and this Upwell reads version {VERSION}; upgrade Upwell")
    if version != VERSION:
        raise ValueError(f"it must begin with `version = {VERSION}`")
    try:
        file = _File.model_validate(values)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling says more.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        problem = "there is no such key" if first["type"] == "extra_forbidden" else first["msg"]
        raise ValueError(f"{place[1:]}: {problem}") from None
    for variant in file.variants.values():
        for url in variant.urls:
            is_grpc(url)
    _check_routes(file)
    return file


def _check_routes(file: _File) -> None:
    if len(file.variants) > 1 and not file.routes:
        raise ValueError("it has several variants, so it needs [[routes]] to choose among them")
    if not file.routes and any(variant.model for variant in file.variants.values()):
        raise ValueError("a variant names a model, so it needs [[routes]] that lead to it")
    for index, route in enumerate(file.routes):
        if unknown := [name for name in route.split if name not in file.variants]:
            raise ValueError(f"routes[{index}].split names {unknown[0]!r}, which is not under [variants]")
        if not any(route.split.values()):
            raise ValueError(f"routes[{index}].split must give some variant a weight above 0")
    for model in dict.fromkeys(route.model for route in file.routes):
        *limits, last = (route.max_prompt_characters or 0 for route in file.routes if route.model == model)
        if last or any(lower >= higher for lower, higher in pairwise([0, *limits])):
            raise ValueError(
                f"the routes for {model!r} must have a rising max_prompt_characters, "
                "and the last of them none, so that every prompt has one route"
            )
