"""Gives a command one flag for each field of `EngineSettings`, or of another `Options` class."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from upwell_engine.errors import InvalidArgument
from upwell_engine.options import Options
from upwell_engine.settings import EngineSettings

Command = Callable[..., None]
METAVARS: dict[object, str] = {int: "N", int | None: "N", float: "X", float | None: "X"}
SHARED_SETTING = "redis"
"""One flag serves both the conversations and the gateway."""
REPEATED = {"lora_modules": "NAME=PATH"}


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def with_flags(options: type[Options], parameter: str, panel: str) -> Callable[[Command], Command]:
    """Replaces a command's `parameter` with flags, and passes it a dict of those that were given.

    The values are checked, and the dict suits `options.from_dict`. Where the command has a parameter
    with a field's name, such as a positional `model`, that parameter stands in for the flag. If it is
    a list, it is left to the command.
    """
    fields = dataclasses.fields(options)

    def decorate(command: Command) -> Command:
        own = inspect.signature(command, eval_str=True).parameters

        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {}
            for field in fields:
                is_own = field.name in own
                value = arguments[field.name] if is_own else arguments.pop(field.name)
                if value not in (None, []) and not (is_own and isinstance(value, list)):
                    is_positional = is_own and own[field.name].kind != inspect.Parameter.KEYWORD_ONLY
                    name = field.name if is_positional else flag_of(field.name)
                    given[field.name] = _checked(field, name, value)
            command(**{parameter: given}, **arguments)

        parameters = [each for each in own.values() if each.name != parameter]
        parameters += [_parameter(field, panel) for field in fields if field.name not in own]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


with_engine_flags = with_flags(EngineSettings, "engine", "Engine")


def _checked(field: dataclasses.Field[Any], name: str, value: Any) -> Any:
    try:
        return field.metadata["check"](name, value)
    except InvalidArgument as error:
        typer.echo(f"upwell: {error}", err=True)
        raise typer.Exit(2) from None


def _parameter(field: dataclasses.Field[Any], panel: str) -> inspect.Parameter:
    flag, is_switch = flag_of(field.name), field.type is bool
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if field.default is True else flag,
        help=field.metadata["help"] + (f" Default: {field.default}." if field.default else ""),
        metavar=None if is_switch else REPEATED.get(field.name) or METAVARS.get(field.type, "TEXT"),
        show_default=False,
        rich_help_panel=panel,
    )
    # Values stay text, because each field casts and checks its own.
    annotation: Any = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
    if field.name in REPEATED:
        annotation = Annotated[list[str] | None, option]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
