"""The pool of KV pages. Its free list is the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable


def page_key(previous_key: bytes, tokens: list[int], salt: bytes = b"") -> bytes:
    """Names a full page by everything up to its end. Collisions would leak text, so the hash is strong."""
    # A salted page has a hash function of its own, so no choice of tokens passes for a salt.
    key = hashlib.blake2b(salt).digest() if salt else b""
    return hashlib.blake2b(previous_key + array("i", tokens).tobytes(), digest_size=16, key=key).digest()


class PagePool:
    def __init__(self, pages: int) -> None:
        self.total = pages
        self.holders = [0] * pages
        self._keys: list[bytes | None] = [None] * pages
        self._by_key: dict[bytes, int] = {}
        # A stack, so that memory already touched is used again before any more is.
        self._blank = list(reversed(range(pages)))
        self._cached: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            del self._by_key[self._keys[page] or b""]
            self._keys[page] = None
        self.holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            if self.holders[page] == 0:
                del self._cached[page]
            self.holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        """Pages released first are the first to be evicted."""
        for page in pages:
            self.holders[page] -= 1
            if self.holders[page] > 0:
                continue
            if self._keys[page] is None:
                self._blank.append(page)
            else:
                self._cached[page] = None

    def publish(self, page: int, key: bytes) -> None:
        if self._keys[page] is None and key not in self._by_key:
            self._keys[page] = key
            self._by_key[key] = page

    def forget(self, key: bytes) -> None:
        """Blanks a cached page that is of no more use, so that it is reused before any that is."""
        page = self._by_key.get(key)
        if page is not None and self.holders[page] == 0:
            del self._by_key[key], self._cached[page]
            self._keys[page] = None
            self._blank.append(page)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_writable(self, page: int) -> bool:
        return self.holders[page] == 1 and self._keys[page] is None
