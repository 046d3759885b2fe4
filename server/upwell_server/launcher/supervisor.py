"""Child processes that live and die together, with a private directory for their files."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Self

from upwell_server.launcher import janitor
from upwell_server.launcher.errors import LaunchError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GRACE_SECONDS = 3.0
POLL_SECONDS = 0.05


@contextlib.contextmanager
def until_stop_signal() -> Iterator[None]:
    """Leaves the block quietly at the first stop signal. Later ones are ignored, so that clean-up ends."""

    def stop(number: int, frame: FrameType | None) -> None:
        _ignore_stop_signals()
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, stop)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[str]
    reader: threading.Thread

    def ending(self) -> str:
        code = self.process.returncode
        how = f"ended by signal {-code}: {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return f"{self.name} stopped ({how})"


class Supervisor:
    """When one child ends, or the `with` block does, they all end and `directory` is removed."""

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix="upwell-"))
        self.shared_memory_prefix = janitor.shared_memory_prefix(self.directory)
        self._children: list[Child] = []
        self._ended: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._serving = False
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor.__file__, self.directory],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        return self

    def start(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_line: Callable[[str], None],
    ) -> None:
        """Starts a child with `environment` added to ours. `on_line` gets its output, on another thread."""
        private = {janitor.RUN_VARIABLE: str(self.directory), "TMPDIR": str(self.directory)}
        try:
            # In a session of its own, a child does not hear Ctrl-C, so it stops in the order we choose.
            process = subprocess.Popen(
                command,
                env={**os.environ, **environment, **private},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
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
            self._ended.put(child)

        child = Child(name, process, threading.Thread(target=read, daemon=True))
        child.reader.start()
        self._children.append(child)
        threading.Thread(target=watch, daemon=True).start()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Returns when `condition` holds. Raises LaunchError if a child ends first."""
        while not condition():
            self._raise_if_a_child_ends(POLL_SECONDS)

    def serve_forever(self) -> None:
        """Raises LaunchError when a child ends."""
        self._serving = True
        while True:
            # A signal that lands on another thread does not interrupt a wait, so wake now and then.
            self._raise_if_a_child_ends(0.5)

    def _raise_if_a_child_ends(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            raise LaunchError(self._ended.get(timeout=seconds).ending())

    def __exit__(self, *exception: object) -> None:
        _ignore_stop_signals()
        # Triton acts on no signal while it loads, and until then it has no request to finish.
        if self._serving:
            self._ask_children_to_stop()
        self._janitor.communicate()
        for child in self._children:
            child.reader.join(GRACE_SECONDS)

    def _ask_children_to_stop(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        for child in reversed(self._children):
            child.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0.0, deadline - time.monotonic()))
