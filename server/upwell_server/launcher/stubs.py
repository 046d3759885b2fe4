"""Notices the death of a Python model's process, which Triton calls its stub.

Triton never restarts one, leaves its open streams hanging, and goes on reporting the model as ready.
"""

import contextlib
import time
from pathlib import Path

import psutil

from upwell_server.launcher.errors import LaunchError

STUB = "triton_python_backend_stub"
LOOK_SECONDS = 2
# Triton collects a stub that it has ended itself at once, and leaves one that died as a zombie.
LOOKS_UNTIL_DEAD = 3


class StubWatch:
    def __init__(self) -> None:
        self._models: dict[psutil.Process, str] = {}
        self._looks_as_zombie: dict[psutil.Process, int] = {}
        self._next_look = 0.0

    def check(self) -> None:
        """Raises LaunchError once a stub under this process has died."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + LOOK_SECONDS
        models, looks = {}, {}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process in self._models and process.status() == psutil.STATUS_ZOMBIE:
                    models[process] = self._models[process]
                    looks[process] = self._looks_as_zombie.get(process, 0) + 1
                elif model := self._models.get(process) or _model_of(process):
                    models[process] = model
        self._models, self._looks_as_zombie = models, looks
        for process, count in looks.items():
            if count >= LOOKS_UNTIL_DEAD:
                raise LaunchError(
                    f"the process of the model {models[process]} died, and Triton cannot restart it"
                )


def _model_of(process: psutil.Process) -> str | None:
    match process.cmdline():
        # A process that a model forks has the same command line, and is that model's to collect.
        case [program, model_file, *_] as command if program.endswith(STUB):
            if psutil.Process(process.ppid()).cmdline() != command:
                return Path(model_file).parent.parent.name
    return None
