"""Shares the cores among those of a server's CPU engines that are busy.

Threads spin while they wait for each other, so two engines that each took every core would both crawl.
An engine holds a lock on a file while it has work, which the system gives up for it if it dies.
"""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

import torch

from upwell_engine.runtime.host import cpu_quota

LOOK_SECONDS = 0.05
LOCK_NAME = "busy"


class CoreShare:
    def __init__(self, folder: Path) -> None:
        """`folder` is this engine's own, beside those of the others."""
        self._path = folder / LOCK_NAME
        self._lock = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600)
        self._cores, self._most = cpu_quota(), torch.get_num_threads()
        self._is_busy, self._next_look = False, 0.0

    def update(self, is_busy: bool) -> None:
        """Call it before each step and while idle, on the thread that steps."""
        if is_busy != self._is_busy:
            fcntl.flock(self._lock, fcntl.LOCK_EX if is_busy else fcntl.LOCK_UN)
            self._is_busy, self._next_look = is_busy, 0.0
        if is_busy and (now := time.monotonic()) >= self._next_look:
            self._next_look = now + LOOK_SECONDS
            if (threads := self._threads()) != torch.get_num_threads():
                torch.set_num_threads(threads)

    def _threads(self) -> int:
        paths = sorted(self._path.parents[1].glob(f"*/{LOCK_NAME}"))
        others = [path for path in paths if path != self._path and _is_locked(path)]
        share, spare = divmod(self._cores, 1 + len(others))
        rank = sum(path < self._path for path in others)
        return max(1, min(self._most, share + (rank < spare)))


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
