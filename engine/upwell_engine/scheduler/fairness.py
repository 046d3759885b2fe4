"""Who gets the next place in the batch, and who gives one up.

Tenants share the places equally. Within a tenant, rank decides.
"""

from bisect import bisect_left, insort
from operator import attrgetter

from upwell_engine.scheduler.sequence import Sequence

by_rank = attrgetter("rank")


class Queue(dict[Sequence, None]):
    """Sequences in the order in which they joined, and each tenant's in rank order."""

    def __init__(self) -> None:
        self.tenants: dict[str | None, list[Sequence]] = {}

    def add(self, sequence: Sequence) -> None:
        self[sequence] = None
        insort(self.tenants.setdefault(sequence.claim.tenant, []), sequence, key=by_rank)

    def remove(self, sequence: Sequence) -> None:
        del self[sequence]
        line = self.tenants[sequence.claim.tenant]
        del line[bisect_left(line, sequence.rank, key=by_rank)]
        if not line:
            del self.tenants[sequence.claim.tenant]

    def send_back(self, tenant: str | None) -> None:
        """Ties between tenants go to the one at the front, so they take turns."""
        if tenant in self.tenants:
            self.tenants[tenant] = self.tenants.pop(tenant)


def next_in(waiting: Queue, running: Queue) -> Sequence:
    return min((line[0] for line in waiting.tenants.values()), key=lambda each: _standing(each, running))


def next_out(running: Queue) -> Sequence:
    lasts = (line[-1] for line in running.tenants.values())
    return max(lasts, key=lambda each: (_standing(each, running), _preempting_rank(each)))


def displaced_by(sequence: Sequence, waiting: Queue, running: Queue) -> Sequence | None:
    """The running sequence that should give way, now that `sequence` finds no room."""
    last = next_out(running)
    if last.claim.tenant != sequence.claim.tenant and _standing(last, running) > _standing(sequence, running):
        return last
    for tenant, line in waiting.tenants.items():
        if (held := running.tenants.get(tenant)) and _preempting_rank(line[0]) < held[-1].rank[:2]:
            return held[-1]
    return None


def _standing(sequence: Sequence, running: Queue) -> tuple[bool, int, int]:
    """Between tenants; lower is better. Each one's first place comes before any priority, so none starves."""
    others = len(running.tenants.get(sequence.claim.tenant, ())) - (sequence in running)
    priority = max(0, sequence.claim.priority) if sequence.rank.extra else sequence.claim.priority
    return others > 0, priority if others else 0, others


def _preempting_rank(sequence: Sequence) -> tuple[bool, float]:
    return sequence.rank.extra, max(sequence.rank.due, sequence.claim.preempts_after)
