"""Bounds on waiting work that no tenant can use up against the others."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from upwell_engine.errors import Overloaded


class Room:
    """A tenant may hold as many places as are still free of twice `most`. So alone it gets `most`."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._places = name, 2 * most
        self._held: Counter[str | None] = Counter()
        self._lock = threading.Lock()

    def enter(self, tenant: str | None, places: int = 1) -> None:
        with self._lock:
            if self._held[tenant] >= self._places - self._held.total():
                raise Overloaded(f"too many {self._name} are open already; try again")
            self._held[tenant] += places

    def leave(self, tenant: str | None, places: int = 1) -> None:
        with self._lock:
            self._held -= Counter({tenant: places})


class Lane:
    """Threads for one kind of slow work, so that it holds up no other kind. Tenants take turns."""

    def __init__(self, name: str, workers: int, most: int) -> None:
        self._room = Room(name, most)
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="admit")
        self._waiting: dict[str | None, deque[tuple[Callable[[], None], int]]] = {}
        self._lock = threading.Lock()

    def run(self, tenant: str | None, work: Callable[[], None], places: int = 1) -> None:
        self._room.enter(tenant, places)
        with self._lock:
            self._waiting.setdefault(tenant, deque()).append((work, places))
        self._pool.submit(self._run_next)

    def _run_next(self) -> None:
        with self._lock:
            line = self._waiting.pop(tenant := next(iter(self._waiting)))
            work, places = line.popleft()
            if line:
                self._waiting[tenant] = line
        try:
            work()
        finally:
            self._room.leave(tenant, places)
