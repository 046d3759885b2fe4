"""Drafts with a smaller model, which has a scheduler and a pool of its own."""

from dataclasses import dataclass

from upwell_engine.runtime.runner import Runner
from upwell_engine.sampling.policy import Policy
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.sequence import Sequence


@dataclass
class Shadow:
    """Owns a sequence whose tokens go to no caller."""

    policy: Policy
    agreed: int = 0
    """The first this many tokens are the real sequence's; the rest are drafts."""


class DraftModel:
    def __init__(self, scheduler: Scheduler, runner: Runner, context: int) -> None:
        self._scheduler, self._runner, self._context = scheduler, runner, context
        self._shadows: dict[Sequence, Sequence] = {}

    def backlog(self, sequence: Sequence) -> int:
        if len(sequence.tokens) >= self._context:
            return 0
        shadow = self._shadows.get(sequence)
        return max(0, len(sequence.tokens) - 2 - (shadow.computed if shadow else 0))

    def catch_up(self, sequences: list[Sequence]) -> None:
        self._follow_only(dict.fromkeys(sequences, 1))
        if (step := self._scheduler.plan()) and (sampled := self._runner.launch(step)):
            self._scheduler.commit(step, sampled.wait())

    def propose(self, lengths: dict[Sequence, int]) -> None:
        self._follow_only(lengths)
        self._runner.drain(self._scheduler)
        for sequence, shadow in self._shadows.items():
            sequence.drafts = shadow.tokens[len(sequence.tokens) :]

    def _follow_only(self, lengths: dict[Sequence, int]) -> None:
        fitting = {sequence: n for sequence, n in lengths.items() if len(sequence.tokens) < self._context}
        for gone in [sequence for sequence in self._shadows if sequence not in fitting]:
            self._scheduler.remove(self._shadows.pop(gone))
        for sequence, length in fitting.items():
            self._follow(sequence, length)

    def _follow(self, sequence: Sequence, length: int) -> None:
        """Replaces the sequence's shadow with a fork that keeps whichever drafts came true."""
        tokens = sequence.tokens
        # With the same seed the draft sees the same noise, so it agrees far more often than by chance.
        owner = Shadow(Policy(sequence.owner.policy.draw), len(tokens))
        shadow = Sequence(list(tokens), min(len(tokens) + length, self._context), sequence.rank.due, owner)
        shadow.anchor = len(tokens) - 1
        old = self._shadows.get(sequence)
        self._shadows[sequence] = shadow
        if old is None:
            self._scheduler.add(shadow)
            return
        common = old.owner.agreed
        while common < min(len(tokens), len(old.tokens)) and tokens[common] == old.tokens[common]:
            common += 1
        self._scheduler.fork(old, shadow, common)
        self._scheduler.remove(old)
