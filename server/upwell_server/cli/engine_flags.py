"""Gives a command one flag for each field of `EngineSettings`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from upwell_engine.errors import InvalidArgument
from upwell_engine.settings import EngineSettings

FIELDS = dataclasses.fields(EngineSettings)
METAVARS = {int: "N", int | None: "N", float: "X"}


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's parameter `engine` with flags, and passes it a dict of those that were given.

    The values are checked, and the dict suits `EngineSettings.from_dict`. Where the command has a parameter
    with a setting's name, such as a positional `model`, that parameter stands in for the flag.
    """
    own = inspect.signature(command, eval_str=True).parameters
    added = [field for field in FIELDS if field.name not in own]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        engine = {}
        for field in FIELDS:
            value = arguments[field.name] if field.name in own else arguments.pop(field.name)
            if value is not None:
                name = flag_of(field.name) if field in added else field.name
                try:
                    engine[field.name] = field.metadata["check"](name, value)
                except InvalidArgument as error:
                    typer.echo(f"upwell: {error}", err=True)
                    raise typer.Exit(2) from None
        command(engine=engine, **arguments)

    parameters = [*(each for each in own.values() if each.name != "engine"), *map(_parameter, added)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    flag, is_switch = flag_of(field.name), field.type is bool
    has_default = field.default and not is_switch
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if field.default is True else flag,
        help=field.metadata["help"] + (f" Default: {field.default}." if has_default else ""),
        metavar=None if is_switch else METAVARS.get(field.type, "TEXT"),
        show_default=False,
        rich_help_panel="Engine",
    )
    # Values stay text, because each field casts and checks its own.
    annotation = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
