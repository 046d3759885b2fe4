"""Requests that wait for their images, the thread that encodes those, and the cache that keeps the results.

As with pages, the free list is the cache. A request holds its images until it ends, since preemption may
compute them again, and it takes room for them all at once, so that no two wait for each other.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from upwell_engine.errors import EngineError, Overloaded, as_engine_error
from upwell_engine.images import Image
from upwell_engine.models.vision.rows import Encoded

MOST_WAITING_BYTES = 256 * 2**20
"""Of one tenant's files. All tenants together have twice that."""
MOST_FREE_IMAGES = 256


@dataclass
class Entry:
    size: int
    holders: int = 0
    encoded: Encoded | None = None


@dataclass
class Ticket:
    tenant: str | None
    sizes: dict[bytes, int]
    """Of each of its images once encoded."""
    files: dict[bytes, Image]
    """Until they all are."""
    holds: bool = False


class ImageQueue:
    """Safe on any thread."""

    def __init__(self, encode: Callable[[Image], Encoded], row_bytes: int, budget: int) -> None:
        """`budget` bounds the bytes of encoded images. A request that needs more waits until it is alone."""
        self._encode, self._row_bytes, self._budget = encode, row_bytes, budget
        self.wake: Callable[[], None] = lambda: None
        self.ready: dict[str, dict[bytes, Encoded] | EngineError] = {}
        """By request. The caller takes them out."""
        self.encoded_images = 0
        self._entries: dict[bytes, Entry] = {}
        """The least recently used come first."""
        self._tickets: dict[str, Ticket] = {}
        self._waiting: dict[str, Ticket] = {}
        self._served: dict[str | None, int] = {}
        """When each tenant that waits last had an image encoded."""
        self._lock, self._is_working = threading.Lock(), False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="images")

    @property
    def backlog(self) -> int:
        """The requests that wait."""
        return len(self._waiting)

    def add(self, id: str, tenant: str | None, images: Sequence[Image], rows: Sequence[int]) -> None:
        files = {image.digest: image for image in images}
        sizes = {image.digest: count * self._row_bytes for image, count in zip(images, rows, strict=True)}
        with self._lock:
            waiting: Counter[str | None] = Counter()
            for ticket in self._waiting.values():
                waiting[ticket.tenant] += sum(len(image.data) for image in ticket.files.values())
            if waiting[tenant] >= 2 * MOST_WAITING_BYTES - waiting.total():
                raise Overloaded("too many images are waiting to be encoded; try again")
            self._tickets[id] = self._waiting[id] = Ticket(tenant, sizes, files)
            self._advance()

    def remove(self, id: str) -> None:
        with self._lock:
            ticket = self._tickets.pop(id, None)
            if ticket is None:
                return
            self._waiting.pop(id, None)
            self.ready.pop(id, None)
            for digest in ticket.sizes if ticket.holds else ():
                entry = self._entries.pop(digest)
                entry.holders -= 1
                if entry.holders or entry.encoded:
                    self._entries[digest] = entry
            self._advance()

    def _advance(self) -> None:
        """Gives out room in order of arrival, and hands on those that have all their images."""
        entries, is_full = self._entries, False
        held = sum(entry.size for entry in entries.values() if entry.holders)
        for id, ticket in list(self._waiting.items()):
            if not ticket.holds:
                more = sum(
                    n for key, n in ticket.sizes.items() if not (key in entries and entries[key].holders)
                )
                if is_full := is_full or (held > 0 and more > 0 and held + more > self._budget):
                    continue
                held, ticket.holds = held + more, True
                for digest, size in ticket.sizes.items():
                    entries.setdefault(digest, Entry(size)).holders += 1
            found = {digest: encoded for digest in ticket.sizes if (encoded := entries[digest].encoded)}
            if len(found) == len(ticket.sizes):
                self._finish(id, found)
            elif not self._is_working:
                self._is_working = True
                self._thread.submit(self._work)
        free = [digest for digest, entry in entries.items() if not entry.holders]
        total = held + sum(entries[digest].size for digest in free)
        while free and (total > self._budget or len(free) > MOST_FREE_IMAGES):
            total -= entries.pop(free.pop(0)).size

    def _finish(self, id: str, result: dict[bytes, Encoded] | EngineError) -> None:
        self._waiting.pop(id).files = {}
        self.ready[id] = result
        self.wake()

    def _work(self) -> None:
        while image := self._next_image():
            try:
                result: Encoded | EngineError = self._encode(image)
            except Exception as error:  # It fails only those that have this image.
                result = as_engine_error(error)
            with self._lock:
                if isinstance(result, EngineError):
                    for id in [id for id, ticket in self._waiting.items() if image.digest in ticket.sizes]:
                        self._finish(id, result)
                else:
                    self.encoded_images += 1
                    # Kept even if its request has gone, since a client that timed out will try again.
                    self._entries.setdefault(image.digest, Entry(result.rows.nbytes)).encoded = result
                self._advance()

    def _next_image(self) -> Image | None:
        """Tenants take turns, an image at a time."""
        with self._lock:
            admitted = [ticket for ticket in self._waiting.values() if ticket.holds]
            self._served = {ticket.tenant: self._served.get(ticket.tenant, -1) for ticket in admitted}
            if not admitted:
                self._is_working = False
                return None
            ticket = min(admitted, key=lambda each: self._served[each.tenant])
            self._served[ticket.tenant] = self.encoded_images
            return next(image for key, image in ticket.files.items() if not self._entries[key].encoded)
