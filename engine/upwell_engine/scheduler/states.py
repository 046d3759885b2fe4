"""The slots that hold recurrent layers' states. A slot is a kind of page: a free one may be a snapshot.

A state cannot be rewound, so a sequence goes on only from a position whose state was kept. Nothing is ever
copied: a step reads one slot and writes others, after whichever tokens it is told to.
"""

from collections.abc import Callable, Collection

from upwell_engine.scheduler.pages import PagePool
from upwell_engine.scheduler.sequence import Sequence

# A prompt leaves snapshots this many pages before its last full one. Another that differs in its last n
# pages then computes at most about 4n again.
SNAPSHOT_DISTANCES = (0, 1, 4, 16, 64, 256, 1024, 4096)


class States:
    def __init__(
        self, slots: int, page_size: int, snapshots: bool = True, release: Callable[[int], None] | None = None
    ) -> None:
        """`snapshots` and `release` are those of the model's `StateSpec`."""
        self.pool, self.snapshots = PagePool(slots), snapshots
        # With a slot to spare some sequence can always move. Snapshots and drafts get a quarter at least.
        self.places = slots - max(1, slots // 4 * snapshots)
        self._page_size, self._on_release = page_size, release
        self.reads: list[int] = []
        self.writes: list[int] = []
        """Those of the step being planned."""
        self._spare = 0
        self._coming: set[bytes] = set()

    def settle(self, sequence: Sequence) -> None:
        """Call between steps. Publishes its snapshots, and keeps only the state that it goes on from."""
        superseded = sequence.latest_snapshot
        self._publish(sequence)
        for position in [at for at in sequence.states if at != sequence.computed and at != sequence.anchor]:
            self.pool.release([sequence.states.pop(position)])
        if superseded != sequence.latest_snapshot:
            self.pool.forget(superseded)

    def admit(self, sequence: Sequence) -> None:
        if not sequence.resumed:
            last = (len(sequence.tokens) - 1) // self._page_size
            sequence.marks = tuple((last - pages) * self._page_size for pages in SNAPSHOT_DISTANCES)

    def begin_step(self, running: Collection[Sequence]) -> None:
        pool = self.pool
        sources = (sequence.states.get(sequence.computed) for sequence in running)
        needed = sum(slot is None or not pool.is_writable(slot) for slot in sources)
        # One step must not push every snapshot out.
        self._spare = min(pool.free - needed, -(-pool.total // 4)) if self.snapshots else 0
        self.reads, self.writes, self._coming = [], [], set()

    def has_snapshot(self, sequence: Sequence, pages: int) -> bool:
        return self.pool.find(sequence.keys[pages - 1]) is not None

    def is_coming(self, sequence: Sequence) -> bool:
        """Whether this step writes a snapshot that it can go on from in the next."""
        ahead = sequence.keys[sequence.computed // self._page_size : sequence.branch // self._page_size]
        return not self._coming.isdisjoint(ahead)

    def take_cached(self, sequence: Sequence, pages: int) -> None:
        slot = self.pool.find(sequence.keys[pages - 1])
        assert slot is not None
        self.pool.hold([slot])
        self.pool.release(sequence.states.values())
        sequence.states = {pages * self._page_size: slot}

    def advance(self, sequence: Sequence, start: int, end: int) -> int:
        """Finds slots for the tokens up to `end`. Returns where it must stop: `start` if there is none."""
        pool, states, page_size = self.pool, sequence.states, self._page_size
        source = states.get(start, -1)
        in_place = source >= 0 and pool.is_writable(source)
        if in_place and start == sequence.anchor and self._take_spare(1, 0):
            in_place = False
        if not (in_place or pool.free):
            return start
        known, kept = len(sequence.tokens), []
        if sequence.drafts and end > known:
            # Any of the drafts may be the last that is right.
            end = known + self._take_spare(end - known, not in_place)
            kept = list(range(known, end))
        elif end - start > 1:
            wanted = (sequence.anchor, sequence.branch, end // page_size * page_size, *sequence.marks)
            kept = [at for at in dict.fromkeys(wanted) if start < at < end]
            del kept[self._take_spare(len(kept), not in_place) :]
        self.reads.append(source)
        self.writes += [-1] * (end - start)
        for at in (*kept, end):
            states[at] = states.pop(start) if in_place and at == end else pool.allocate()
            self.writes[at - end - 1] = states[at]
            if self.snapshots and at % page_size == 0 and at <= known:
                self._coming.add(sequence.key(at // page_size - 1, page_size))
        return end

    def fork_point(self, parent: Sequence, latest: int) -> int:
        """The last position, up to `latest`, whose state it has; or 0."""
        return max((at for at in parent.states if at <= latest), default=0) if self.snapshots else 0

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.states = {child.computed: parent.states[child.computed]}
        child.latest_snapshot = parent.latest_snapshot
        self.pool.hold(child.states.values())

    def release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence.states.values())
        if self._on_release:
            for slot in sequence.states.values():
                self._on_release(slot)
        sequence.states = {}

    def _publish(self, sequence: Sequence) -> None:
        certain = min(sequence.computed, len(sequence.tokens)) if self.snapshots else 0
        for at, slot in sorted(sequence.states.items()):
            if at % self._page_size or at > certain:
                continue
            key = sequence.key(at // self._page_size - 1, self._page_size)
            if self.pool.find(key) is None:
                self.pool.publish(slot, key)
                if at != sequence.branch and at not in sequence.marks:
                    sequence.latest_snapshot = key

    def _take_spare(self, wanted: int, reserved: int) -> int:
        granted = max(0, min(wanted, self._spare, self.pool.free - reserved))
        self._spare -= granted
        return granted
