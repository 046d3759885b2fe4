"""Child processes that never outlive the launcher, with a private directory for their files."""

import contextlib
import os
import queue
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Self

from upwell_engine.runtime.host import cpu_quota
from upwell_server.launcher import janitor
from upwell_server.launcher.errors import LaunchError

GRACE_SECONDS = 3.0
POLL_SECONDS = 0.05
# A signal that lands on another thread does not interrupt a wait, so even an idle one must wake.
IDLE_POLL_SECONDS = 0.5
# Unix sockets go inside, and their paths hold 107 bytes.
LONGEST_TEMPORARY_PATH = 32


class _StopRequested(Exception):
    pass


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[str]
    reader: threading.Thread

    def has_ended(self) -> bool:
        return self.process.returncode is not None

    def ending(self) -> str:
        code = self.process.returncode
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return f"{self.name} stopped ({how})"


class Supervisor:
    """When the `with` block ends, every child ends and `directory` is removed.

    It takes over SIGINT, SIGTERM and SIGHUP for the rest of the process. The first makes the current wait
    leave the block quietly. A second cuts every later wait short, if either was Ctrl-C.
    """

    def __enter__(self) -> Self:
        self._children: dict[str, Child] = {}
        self._wakers: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._signals: list[int] = []
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Leave nohup in force.
            signal.signal(signal.SIGHUP, self._on_signal)
        self.directory = Path(tempfile.mkdtemp(prefix="upwell-", dir=_temporary_folder()))
        self.shared_memory_prefix = janitor.shared_memory_prefix(self.directory)
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor.__file__, self.directory],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        return self

    def kill(self, child: Child) -> None:
        """Ends it and all that it has started, and reads the rest of their output."""
        janitor.kill(self.directory, child.name)
        child.reader.join(GRACE_SECONDS)

    def run_step(self, name: str, command: Sequence[str]) -> str:
        """Runs a child to its end, on our stderr. Its last line of stdout is its result, or why it failed."""
        lines: list[str] = []
        step = self.start(name, command, {}, lines.append, None)
        self.wait_until(step.has_ended)
        step.reader.join(GRACE_SECONDS)
        if step.process.returncode or not lines:
            raise LaunchError(lines[-1] if lines else step.ending())
        return lines[-1]

    def wait_until(self, condition: Callable[[], bool | None], poll_seconds: float = POLL_SECONDS) -> None:
        while not self._signals:
            if condition():
                return
            self._pause(poll_seconds)
        raise _StopRequested

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() >= end)

    def serve(self, check: Callable[[], None]) -> int:
        """Returns the first stop signal, unless `check` raises."""
        with contextlib.suppress(_StopRequested):
            self.wait_until(check, IDLE_POLL_SECONDS)
        return self._signals[0]

    def linger(self, condition: Callable[[], bool], deadline: float) -> None:
        """A wait that one stop signal does not end. It ends at `deadline`, or when the operator insists."""
        while not (condition() or self._is_hurried() or time.monotonic() >= deadline):
            self._pause(POLL_SECONDS)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> bool:
        self._janitor.communicate()
        # The janitor has done this already, unless someone killed it.
        janitor.sweep(self.directory)
        for child in self._children.values():
            child.reader.join(GRACE_SECONDS)
        return kind is _StopRequested

    def start(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_line: Callable[[str], None],
        stderr: int | None = subprocess.STDOUT,
    ) -> Child:
        """Starts a child with `environment` added to ours. `on_line` gets its output, on another thread."""
        private = {
            janitor.RUN_VARIABLE: str(self.directory),
            janitor.CHILD_VARIABLE: name,
            "TMPDIR": str(self.directory),
        }
        # glibc keeps eight heaps for each core, and a cache of freed blocks for each of Triton's hundreds of
        # threads. Each creeps up to a peak of its own, which looks like a leak for days.
        allocator = {"GLIBC_TUNABLES": f"glibc.malloc.arena_max={cpu_quota()}:glibc.malloc.tcache_max=128"}
        try:
            # In a session of its own, a child does not hear Ctrl-C, so it stops in the order we choose.
            process = subprocess.Popen(
                command,
                env={**allocator, **os.environ, **environment, **private},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from None

        def read() -> None:
            for line in process.stdout or ():
                on_line(line.rstrip("\n"))

        def watch() -> None:
            process.wait()
            self._wakers.put(None)

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        threading.Thread(target=watch, daemon=True).start()
        self._children[name] = Child(name, process, reader)
        return self._children[name]

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals.append(number)
        self._wakers.put(None)

    def _is_hurried(self) -> bool:
        # A service manager or a wrapper may repeat SIGTERM, and means no more by it.
        return len(self._signals) > 1 and signal.SIGINT in self._signals

    def _pause(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakers.get(timeout=seconds)


def _temporary_folder() -> str:
    folder = tempfile.gettempdir()
    # Triton's Python backend puts paths in a shell line unquoted.
    usable = shlex.quote(folder) == folder and len(folder) <= LONGEST_TEMPORARY_PATH
    return folder if usable else "/tmp"
