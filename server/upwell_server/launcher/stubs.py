"""Notices the death of a Python model's process, which Triton calls its stub.

Triton never restarts one, and leaves its open streams hanging. Old versions leave it as a zombie, and
current ones reap it. Either way Triton keeps the stub's shared memory mapped, which an unload gives up.
"""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

import psutil

STUB = "triton_python_backend_stub"
# All that is left of a dead process's command line.
SHORT_NAME = STUB[:15]
# Listing processes reads all of /proc, so new stubs are looked for less often than known ones are checked.
SEARCH_SECONDS = 2
# An unload ends the stub a moment before it lets go of the rest.
SECONDS_UNTIL_DEAD = 1.5


class _Stub(NamedTuple):
    words: str
    triton: int
    region: str | None


class StubWatch:
    def __init__(self) -> None:
        self._stubs: dict[psutil.Process, _Stub] = {}
        self._ended_at: dict[psutil.Process, float] = {}
        self._next_search = 0.0

    def find_dead(self) -> str | None:
        """Words for the death of a stub under this process."""
        now = time.monotonic()
        if now >= self._next_search:
            self.search()
        for process, stub in list(self._stubs.items()):
            status = _status(process)
            if status not in (None, psutil.STATUS_ZOMBIE):
                continue
            if status is None and not _is_mapped(stub):
                del self._stubs[process]
                self._ended_at.pop(process, None)
            elif now - self._ended_at.setdefault(process, now) >= SECONDS_UNTIL_DEAD:
                return f"the process of {stub.words} died"
        return None

    def search(self) -> None:
        self._next_search = time.monotonic() + SEARCH_SECONDS
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process not in self._stubs and (stub := _identify(process)):
                    self._stubs[process] = stub


def _status(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.Error):
        return str(process.status()) if process.is_running() else None
    return None


def _is_mapped(stub: _Stub) -> bool:
    with contextlib.suppress(OSError):
        return bool(stub.region and stub.region.encode() in Path(f"/proc/{stub.triton}/maps").read_bytes())
    return False


def _identify(process: psutil.Process) -> _Stub | None:
    # A process that a model forks looks like its stub, and is that model's to collect.
    if not _looks_like_stub(process) or _looks_like_stub(psutil.Process(process.ppid())):
        return None
    with contextlib.suppress(psutil.ZombieProcess, ValueError):
        _, source, region, _, _, _, _, _, instance, *_ = process.cmdline()
        model = Path(source).parent.parent.name
        # One that bears its model's own name only completes the configuration, and may leak its region.
        return None if instance == model else _Stub(f"the model {model}", process.ppid(), region)
    return _Stub("a Python model", process.ppid(), None)


def _looks_like_stub(process: psutil.Process) -> bool:
    return bool(process.name().startswith(SHORT_NAME))
