"""Adapters reach the other ranks through pipes of their own, so that no step waits for one."""

import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any


class AdaptersOnAllRanks:
    """Rank 0's side. `own` is its `AdapterSites`."""

    def __init__(self, own: Any, pipes: Sequence[Connection], steps_sent: Callable[[], int]) -> None:
        self._own, self._pipes, self._steps_sent = own, pipes, steps_sent
        self._sender = ThreadPoolExecutor(1, "adapters")

    def install(self, slot: int, loras: Any, room: float) -> int:
        size: int = self._own.install(slot, loras, room)
        if failure := self._tell(slot, loras).result():
            self.remove(slot)
            raise OSError(failure)
        return size

    def remove(self, slot: int) -> None:
        self._own.remove(slot)
        self._tell(slot, None)

    def _tell(self, slot: int, loras: Any) -> "Future[str]":
        return self._sender.submit(self._exchange, (self._steps_sent(), slot, loras))

    def _exchange(self, message: tuple[int, int, Any]) -> str:
        """Returns the first failure, if any."""
        # Not `send`, whose pickler would put tensors in shared memory.
        pickled = pickle.dumps(message)
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickled)
            return next(filter(None, [pipe.recv_bytes().decode() for pipe in self._pipes]), "")
        except (EOFError, OSError):
            return "a tensor parallel rank has ended"


class AdapterFollower:
    """Another rank's side. It may be steps behind rank 0, and those steps may use a slot that is now free."""

    def __init__(self, own: Any, leader: Connection) -> None:
        self._own, self._leader = own, leader
        self._steps, self._stepped = 0, threading.Condition()
        threading.Thread(target=self._serve, daemon=True).start()

    def count_step(self) -> None:
        with self._stepped:
            self._steps += 1
            self._stepped.notify()

    def _serve(self) -> None:
        try:
            while True:
                self._leader.send_bytes(self._obey(*pickle.loads(self._leader.recv_bytes())).encode())
        except (EOFError, OSError):
            return

    def _obey(self, steps: int, slot: int, loras: Any) -> str:
        with self._stepped:
            self._stepped.wait_for(lambda: self._steps >= steps)
        try:
            if loras is None:
                self._own.remove(slot)
            else:
                self._own.install(slot, loras, float("inf"))
        except Exception as error:  # Rank 0 waits for an answer.
            return f"a tensor parallel rank failed with {type(error).__name__}: {error}"
        return ""
