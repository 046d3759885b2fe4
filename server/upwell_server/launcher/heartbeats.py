"""Notices an LLM model whose process is alive but cannot answer: stopped, frozen, or short of a thread.

Each touches a file in the run's directory. Half of `timeout` without that fails readiness, and all of it
stops the server. A `timeout` of 0, or a Triton that `upwell serve` did not start, turns all this off.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.janitor import RUN_VARIABLE
from upwell_server.launcher.supervisor import IDLE_POLL_SECONDS

PREFIX = "heartbeat"
BEATS_PER_TIMEOUT = 10


class Heartbeat:
    """A model's side."""

    def __init__(self, model: str, timeout: int, is_well: Callable[[], bool]) -> None:
        self._timeout, self._is_well = timeout, is_well
        self._closed = threading.Event()
        self._file = None
        if timeout and (directory := os.environ.get(RUN_VARIABLE)):
            self._file = Path(directory, f"{PREFIX}.{os.getpid()}.{model}")
            self._file.touch()
            threading.Thread(target=self._run, args=[self._file], name=PREFIX, daemon=True).start()

    def stuck_models(self) -> list[str]:
        return _silent_models(self._file.parent, self._timeout) if self._file else []

    def close(self) -> None:
        self._closed.set()
        if self._file:
            self._file.unlink(missing_ok=True)

    def _run(self, file: Path) -> None:
        while not self._closed.wait(self._timeout / BEATS_PER_TIMEOUT):
            if self._is_well():
                # Not `touch`, which would bring back a file that `close` has just removed.
                with suppress(OSError):
                    os.utime(file)


class HeartbeatWatch:
    """The launcher's side."""

    def __init__(self, run_directory: Path, timeout: int) -> None:
        self._directory, self._timeout = run_directory, timeout
        self._looks: dict[str, int] = {}

    def check(self) -> None:
        """Call it every IDLE_POLL_SECONDS. Raises LaunchError."""
        if not (half := self._timeout / 2):
            return
        # The second half is counted in looks, which forgives a pause of the whole machine or a clock's jump.
        self._looks = {
            model: self._looks.get(model, 0) + 1 for model in _silent_models(self._directory, self._timeout)
        }
        for model, looks in self._looks.items():
            if (looks - 1) * IDLE_POLL_SECONDS >= half:
                raise LaunchError(
                    f"the process of the model {model} has been stuck for {self._timeout} s "
                    "(--watchdog-timeout), and Triton cannot restart it"
                )


def _silent_models(run_directory: Path, timeout: int) -> list[str]:
    # A model may have been well until just before its next beat was due.
    seconds = timeout / 2 + timeout / BEATS_PER_TIMEOUT
    models = []
    for file in run_directory.glob(f"{PREFIX}.*"):
        _, pid, model = file.name.split(".", 2)
        with suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > seconds and psutil.pid_exists(int(pid)):
                models.append(model)
    return models
