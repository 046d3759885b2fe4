"""Kills an engine that has stopped stepping, so that it restarts as after any crash.

It runs in each model's process, because a stopped engine, or one that holds its GIL, cannot watch itself.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

PULSES_PER_TIMEOUT = 20


def restart_limit(timeout: int, load_seconds: float) -> float | None:
    """Loading gives no pulse, so it is judged by the last load. A cold disk can make it far slower."""
    return 10 * timeout + 2 * load_seconds if timeout else None


def kill_engine(pid: int) -> bool:
    """Whether it was still there."""
    with suppress(psutil.NoSuchProcess):
        engine = psutil.Process(pid)
        # The rank that is stuck may be another, which would keep its GPU.
        for process in (engine, *engine.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return True
    return False


class Watchdog:
    def __init__(self, pid: int, timeout: int, on_killed: Callable[[], None]) -> None:
        """A `timeout` of 0 turns it off."""
        self._pid, self._timeout, self._on_killed = pid, timeout, on_killed
        self._missed = 0
        self._stopped = threading.Event()
        if timeout:
            threading.Thread(target=self._run, name="watchdog", daemon=True).start()

    def feed(self) -> None:
        self._missed = 0

    def is_half_way(self) -> bool:
        return self._missed > PULSES_PER_TIMEOUT / 2

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        # Counting looks, not seconds, forgives a pause of the whole machine or container.
        while not self._stopped.wait(self._timeout / PULSES_PER_TIMEOUT):
            self._missed += 1
            # Two more, because neither the pulses nor the looks are in time with the steps.
            if self._missed >= PULSES_PER_TIMEOUT + 2:
                self._kill()
                self._on_killed()
                return

    def _kill(self) -> None:
        if kill_engine(self._pid):
            with suppress(OSError):
                sys.stderr.write(
                    f"upwell: killed the engine, which finished no step in {self._timeout} s "
                    "(--watchdog-timeout)\n"
                )
