"""Names for the models on the command line: as they were given on the gateway, and plainer ones in Triton."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from upwell_server.launcher.errors import LaunchError

LONGEST_TRITON_NAME = 96


class Given(NamedTuple):
    name: str
    source: str

    @classmethod
    def parse(cls, argument: str) -> Self:
        """`MODEL`, or `NAME=MODEL`. A folder's own name may hold `=`."""
        name, equals, source = (each.strip() for each in argument.partition("="))
        if not equals or argument.startswith((".", "/", "~")) or os.path.exists(argument):
            return cls(argument, argument)
        if not name or not source:
            raise LaunchError(f"{argument!r} must be MODEL or NAME=MODEL")
        return cls(name, os.path.expanduser(source))


def triton_names(names: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """The last part of each name, or all of it where that would be ambiguous."""
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise LaunchError(f"{twice[0]} is given twice; name each model, as NAME=MODEL")
    short = {name: _plain(Path(os.path.abspath(name)).name) for name in names}
    counts = Counter([*short.values(), *taken])
    chosen = {name: each if counts[each] == 1 else _plain(name) for name, each in short.items()}
    counts = Counter([*chosen.values(), *taken])
    for name, each in chosen.items():
        if counts[each] > 1:
            raise LaunchError(f"Triton has another model called {each}; give {name} a name, as NAME=MODEL")
    return chosen


def _plain(name: str) -> str:
    """Triton puts it in URLs, and its Python backend in a shell line."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[-LONGEST_TRITON_NAME:].strip("_.-") or "model"
