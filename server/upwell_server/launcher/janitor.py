"""A script that waits for its standard input to close, then removes all that is left of one run.

The launcher holds the other end of that pipe, so this happens however the launcher ends, even by SIGKILL.
It imports the standard library alone, to stay small while it waits.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import sys
import time
from pathlib import Path

# Every process of a run inherits this variable, even one that leaves its process group or loses its parent.
RUN_VARIABLE = "UPWELL_RUN_DIRECTORY"
# And this one, which names the launcher's child that it descends from.
CHILD_VARIABLE = "UPWELL_CHILD"
PATIENCE_SECONDS = 30


def shared_memory_prefix(run_directory: Path) -> str:
    return f"{run_directory.name}-"


def processes_of(run_directory: Path, child: str | None = None) -> list[int]:
    marks = {os.fsencode(f"{RUN_VARIABLE}={run_directory}")}
    if child:
        marks.add(os.fsencode(f"{CHILD_VARIABLE}={child}"))
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if marks.issubset(Path("/proc", pid, "environ").read_bytes().split(b"\0")):
                found.append(int(pid))
    return found


def kill(run_directory: Path, child: str | None = None) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (survivors := processes_of(run_directory, child)) and time.monotonic() < deadline:
        for pid in survivors:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def free_shared_memory(run_directory: Path) -> None:
    for region in Path("/dev/shm").glob(f"{shared_memory_prefix(run_directory)}*"):
        region.unlink(missing_ok=True)


def sweep(run_directory: Path) -> None:
    kill(run_directory)
    free_shared_memory(run_directory)
    shutil.rmtree(run_directory, ignore_errors=True)


if __name__ == "__main__":
    # A service manager signals every process of a unit at once, and this one must go last.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # systemd ages old files out of /tmp, but passes over a locked directory.
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(sys.argv[1], os.O_RDONLY), fcntl.LOCK_SH)
    sys.stdin.buffer.read()
    sweep(Path(sys.argv[1]))
