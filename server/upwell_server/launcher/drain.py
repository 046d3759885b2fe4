"""How the launcher and the models agree on a drain, through files in the run's directory.

Triton's own shutdown will not do. While any HTTP connection is open it goes on taking work, and then it
stops the later steps of an ensemble under the streams that still need them.
"""

import fcntl
import os
import threading
from pathlib import Path
from typing import Self

from upwell_server.launcher.janitor import RUN_VARIABLE

REFUSAL = "the server is shutting down; try again"
CUT_SHORT = "the server shut down before the answer was complete; try again"


class Drain:
    """Each model holds a shared lock while it has open requests. The kernel frees a dead model's."""

    def __init__(self, run_directory: Path) -> None:
        self._begun, self._expired = run_directory / "draining", run_directory / "drain-expired"
        self._busy = os.open(run_directory / "open-requests", os.O_RDWR | os.O_CREAT, 0o600)
        self._holds = 0
        self._counting = threading.Lock()

    @classmethod
    def of_this_run(cls) -> Self | None:
        """None in a Triton that `upwell serve` did not start."""
        directory = os.environ.get(RUN_VARIABLE)
        return cls(Path(directory)) if directory else None

    def begin(self) -> None:
        """From now on, new requests are refused."""
        self._begun.touch()

    def expire(self) -> None:
        """From now on, open requests are failed."""
        self._expired.touch()

    def has_begun(self) -> bool:
        return self._begun.exists()

    def has_expired(self) -> bool:
        return self._expired.exists()

    def is_idle(self) -> bool:
        """Whether no other process has an open request."""
        try:
            fcntl.flock(self._busy, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._busy, fcntl.LOCK_UN)
        return True

    def hold(self) -> None:
        """Call it before `has_begun`, so that a request is either refused or waited for."""
        with self._counting:
            self._holds += 1
            if self._holds == 1:
                fcntl.flock(self._busy, fcntl.LOCK_SH)

    def release(self) -> None:
        with self._counting:
            self._holds -= 1
            if self._holds == 0:
                fcntl.flock(self._busy, fcntl.LOCK_UN)
