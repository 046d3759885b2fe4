"""How a model tells the launcher that the engine will not come back.

Triton's health routes would stay 200, and Docker, systemd and the clouds restart only what has exited.
"""

import os
from contextlib import suppress
from pathlib import Path

from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.janitor import RUN_VARIABLE

NOTE = "engine-lost"


def report(reason: str) -> None:
    """Does nothing in a Triton that `upwell serve` did not start."""
    if directory := os.environ.get(RUN_VARIABLE):
        with suppress(OSError):
            draft = Path(directory, f"{NOTE}.{os.getpid()}")
            draft.write_text(reason, encoding="utf-8")
            draft.replace(draft.with_name(NOTE))


def check(run_directory: Path) -> None:
    """Raises LaunchError once a model has reported."""
    with suppress(FileNotFoundError):
        raise LaunchError((run_directory / NOTE).read_text(encoding="utf-8"))
