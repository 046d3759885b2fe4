"""The pages of layers with a sliding window, which a sequence gives back as its window moves on.

They have a pool and a table of their own. The table is indexed by position like any other, but a sequence
holds only the entries from its `window_start` on.
"""

from array import array
from collections.abc import Iterable

from upwell_engine.scheduler.pages import PagePool
from upwell_engine.scheduler.sequence import Sequence


def window_span(window: int, page_size: int) -> int:
    """The most pages that a stream holds: its window, which may straddle one more, and one to fork from."""
    return -(-window // page_size) + 2


class Windows:
    def __init__(self, pages: int, page_size: int, window: int) -> None:
        self.pool = PagePool(pages)
        self.copies: dict[int, int] = {}
        """For the step being planned, as {to: from}."""
        self._page_size, self._window, self._span = page_size, window, window_span(window, page_size)

    def oldest(self, position: int) -> int:
        """The first page that a token at this position reads."""
        return max(0, position - self._window + 1) // self._page_size

    def has_room(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        """For its whole window, once those that run have theirs."""
        return self.pool.free >= self._lacking(sequence) + sum(map(self._lacking, running))

    def most_held(self, tokens: int, longest_step: int) -> int:
        """The pages that a sequence of this length cannot do without."""
        return min(self._span + -(-longest_step // self._page_size), -(-tokens // self._page_size))

    def slide(self, sequence: Sequence) -> None:
        # A page late, because a fork starts up to a page's worth of tokens behind its parent.
        self._drop_before(sequence, self.oldest(sequence.computed - self._page_size))

    def make_writable(self, sequence: Sequence) -> bool:
        """Gives it pages of its own for its shortest next step, if there are any."""
        pool, pages, current = self.pool, sequence.window_pages, sequence.computed // self._page_size
        end = sequence.computed + 1
        if sequence.spans:
            end = sequence.stop(sequence.computed, end)
        if end > len(pages) * self._page_size and self.grow(sequence, end) < end:
            return False
        if pool.is_writable(pages[current]):
            return True
        if pool.free == 0:
            return False
        original, pages[current] = pages[current], pool.allocate()
        self.copies[pages[current]] = original
        pool.release([original])
        return True

    def grow(self, sequence: Sequence, end: int) -> int:
        """Gives it pages up to `end`. Returns how far those that it could get reach."""
        pages = sequence.window_pages
        while len(pages) * self._page_size < end and self.pool.free:
            pages.append(self.pool.allocate())
        return min(end, len(pages) * self._page_size)

    def resumable(self, sequence: Sequence, first: int, last: int) -> list[int]:
        """The page counts, above `first` and up to `last`, at which the whole window is cached."""
        counts, missing = [], -1
        for index in range(first, last):
            if self.pool.find(sequence.keys[index]) is None:
                missing = index
            if missing < self.oldest((index + 1) * self._page_size):
                counts.append(index + 1)
        return counts

    def take_cached(self, sequence: Sequence, first: int, last: int) -> bool:
        """Moves it on to `last` pages, unless that would leave no page for its next token."""
        pool, pages, oldest = self.pool, sequence.window_pages, self.oldest(last * self._page_size)
        first = max(first, oldest)
        hits = [page for key in sequence.keys[first:last] if (page := pool.find(key)) is not None]
        if pool.free <= sum(pool.holders[page] == 0 for page in hits):
            return False
        pool.hold(hits)
        self._drop_before(sequence, oldest)
        pool.release(pages[first:last])
        pages.extend([0] * (first - len(pages)))
        pages[first:last] = array("i", hits)
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.window_pages, child.window_start = parent.window_pages[: len(child.pages)], parent.window_start
        self.pool.hold(child.window_pages[child.window_start :])

    def publish(self, sequence: Sequence, full: int) -> None:
        for index in range(max(sequence.published, sequence.window_start), full):
            self.pool.publish(sequence.window_pages[index], sequence.keys[index])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.window_pages[sequence.window_start :]))
        sequence.window_pages, sequence.window_start = array("i"), 0

    def _drop_before(self, sequence: Sequence, index: int) -> None:
        if index > sequence.window_start:
            self.pool.release(sequence.window_pages[sequence.window_start : index])
            sequence.window_start = index

    def _lacking(self, sequence: Sequence) -> int:
        held = len(sequence.window_pages) - sequence.window_start
        return max(
            0, self.most_held(sequence.target, sequence.longest_step() if sequence.spans else 0) - held
        )
