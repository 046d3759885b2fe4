"""Decides when drafting is worth it, by timing it.

Speculation runs on credit. A step with drafts earns the time that plain steps would have needed for the
same tokens, less the time it took. Every step also earns a small allowance, to try again with. So whatever
the load, the text or the drafter, speculation loses little more than that allowance.
"""

import time
from collections.abc import Callable
from typing import Protocol

from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.scheduler.step import Step

ALLOWANCE = 0.015
MOST_CREDIT_IN_STEPS = 4
# A plain step is timed again after this many, since its cost moves with the context and the machine.
TIMING_GOOD_FOR_STEPS = 48
FIRST_DRAFT_LENGTH, LONGEST_DRAFT = 2, 12


class Drafter(Protocol):
    def backlog(self, sequence: Sequence) -> int:
        """How many tokens it must read before it can draft for the sequence."""

    def catch_up(self, sequences: list[Sequence]) -> None:
        """Reads one step's worth of those tokens, since every stream waits meanwhile."""

    def propose(self, lengths: dict[Sequence, int]) -> None:
        """Sets each sequence's `drafts`, to at most its length."""


class Speculator:
    def __init__(self, drafter: Drafter, clock: Callable[[], float] = time.perf_counter) -> None:
        self.drafted = self.accepted = 0
        self._drafter, self._clock = drafter, clock
        self._credit = 0.0
        self._started = 0.0
        self._steps = 0
        self._plain_steps: dict[int, tuple[float, int]] = {}
        """By batch size: the seconds that a plain decode step takes, and when that was measured."""
        self._draft_lengths: dict[Sequence, int] = {}
        self._baseline: float | None = None
        """What this step would take without drafts, if the drafter was asked."""
        self._gain_per_step = 0.0
        self._seconds_per_backlog_token = 0.0

    def draft(self, scheduler: Scheduler) -> None:
        self._baseline = None
        running = scheduler.running
        seconds, measured = self._plain_steps.get(len(running), (0.0, -TIMING_GOOD_FOR_STEPS))
        only_decoding = not scheduler.waiting and all(len(s.tokens) - s.computed == 1 for s in running)
        fresh = self._steps - measured < TIMING_GOOD_FOR_STEPS
        # Drafts must never cost another sequence its turn or its pages.
        room = min(LONGEST_DRAFT, scheduler.logit_budget // max(1, len(running)) - 1)
        has_room = room > 0 and scheduler.pool.free >= 2 * len(running)
        wanted = {}
        if only_decoding and fresh and has_room and self._credit >= 0:
            self._draft_lengths = {s: self._draft_lengths.get(s, FIRST_DRAFT_LENGTH) for s in running}
            lengths = {s: min(n, room, s.limit - len(s.tokens) - 1) for s, n in self._draft_lengths.items()}
            wanted = {sequence: length for sequence, length in lengths.items() if length > 0}
        if wanted and not self._catch_up(list(wanted)):
            wanted = {}
        self._started = self._clock()
        if wanted:
            self._baseline = seconds
            self._drafter.propose(wanted)

    def observe(self, step: Step) -> None:
        """Call once the step is committed."""
        elapsed, size = self._clock() - self._started, len(step.sequences)
        self._steps += 1
        self._credit += ALLOWANCE * elapsed
        drafted, accepted = (0, 0) if self._baseline is None else self._learn_lengths(step)
        if drafted and self._baseline is not None:
            gain = self._baseline * (1 + accepted / size) - elapsed
            self._gain_per_step += (gain / (1 + accepted / size) - self._gain_per_step) / 16
            self._credit = min(self._credit + gain, MOST_CREDIT_IN_STEPS * self._baseline)
        elif len(step.ids) == size:
            earlier, measured = self._plain_steps.get(size, (elapsed, 0))
            # Noise only ever adds time, so a rise is believed slowly.
            seconds = min(elapsed, earlier + (elapsed - earlier) / 4)
            self._plain_steps[size] = (seconds if self._steps - measured < 1000 else elapsed, self._steps)

    def _catch_up(self, sequences: list[Sequence]) -> bool:
        """Lets the drafter read on, if credit and the gain to come would pay for all. True once it has."""
        backlog = sum(map(self._drafter.backlog, sequences))
        if backlog == 0:
            return True
        steps_left = max(sequence.limit - len(sequence.tokens) for sequence in sequences)
        gain_to_come = max(0, self._gain_per_step) * steps_left
        if backlog * self._seconds_per_backlog_token > self._credit + gain_to_come:
            return False
        started = self._clock()
        self._drafter.catch_up(sequences)
        elapsed = self._clock() - started
        left = sum(map(self._drafter.backlog, sequences))
        read = max(1, backlog - left)
        self._seconds_per_backlog_token = elapsed / read
        self._credit -= max(0, elapsed - gain_to_come * read / backlog)
        return left == 0

    def _learn_lengths(self, step: Step) -> tuple[int, int]:
        drafted = accepted = 0
        for sequence, start, end in zip(step.sequences, step.starts, step.ends, strict=True):
            offered, taken = end - start - 1, len(sequence.tokens) - start - 2
            if offered:
                self._draft_lengths[sequence] = (
                    2 * offered if taken == offered else max(1, (offered + taken) // 2)
                )
                drafted, accepted = drafted + offered, accepted + taken
        self.drafted += drafted
        self.accepted += accepted
        return drafted, accepted
