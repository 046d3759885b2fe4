"""Notices the death of a Python model's process, which Triton calls its stub.

Triton never restarts one, leaves its open streams hanging, and goes on reporting the model as ready.
"""

import contextlib
import time
from pathlib import Path

import psutil

from upwell_server.launcher.errors import LaunchError

STUB = "triton_python_backend_stub"
# All that is left of a dead process's command line.
SHORT_NAME = STUB[:15]
# Listing processes reads all of /proc, so new stubs are looked for less often than known ones are checked.
SEARCH_SECONDS = 2
# Triton collects a stub that it has ended itself at once, and leaves one that died as a zombie.
SECONDS_UNTIL_DEAD = 1.5


class StubWatch:
    def __init__(self) -> None:
        self._models: dict[psutil.Process, str] = {}
        self._zombie_since: dict[psutil.Process, float] = {}
        self._next_search = 0.0

    def check(self) -> None:
        """Raises LaunchError once a stub under this process has died."""
        now = time.monotonic()
        if now >= self._next_search:
            self._next_search = now + SEARCH_SECONDS
            self._search()
        self._zombie_since = {
            stub: self._zombie_since.get(stub, now) for stub in self._models if _is_zombie(stub)
        }
        for stub, since in self._zombie_since.items():
            if now - since >= SECONDS_UNTIL_DEAD:
                raise LaunchError(f"the process of {self._models[stub]} died, and Triton cannot restart it")

    def _search(self) -> None:
        models = {}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if model := self._models.get(process) or _model_of(process):
                    models[process] = model
        self._models = models


def _is_zombie(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    return False


def _model_of(process: psutil.Process) -> str | None:
    """Words for the model whose stub this is. One that died before it was seen can no longer be named."""
    # A process that a model forks looks like its stub, and is that model's to collect.
    if not _looks_like_stub(process) or _looks_like_stub(psutil.Process(process.ppid())):
        return None
    with contextlib.suppress(psutil.ZombieProcess, IndexError):
        return f"the model {Path(process.cmdline()[1]).parent.parent.name}"
    return "a Python model"


def _looks_like_stub(process: psutil.Process) -> bool:
    return bool(process.name().startswith(SHORT_NAME))
