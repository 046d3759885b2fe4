"""Decides which tokens each step computes, and in which pages.

There is one rule: walk the sequences in rank order, and pay what each owes until the step's budget is
spent. A sequence that lacks pages takes them from those ranked after it. Decode, chunked prefill, prefix
hits, speculation and preemption all follow from that.
"""

from array import array
from bisect import bisect_left, insort
from operator import attrgetter
from typing import Any

from upwell_engine.scheduler.pages import PagePool
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.scheduler.step import Step

_rank = attrgetter("rank")


class Scheduler:
    def __init__(
        self,
        pages: int,
        page_size: int,
        max_sequences: int,
        token_budget: int,
        logit_budget: int = 0,
        halving_context: int = 0,
    ) -> None:
        """`logit_budget` bounds a step's rows of logits, which prompt logprobs make as many as its tokens.

        A token after `halving_context` others costs twice a first one, so chunks there are half as long.
        """
        self._halving_context = halving_context
        self.logit_budget = logit_budget or token_budget
        self.pool = PagePool(pages)
        self.page_size, self.max_sequences, self.token_budget = page_size, max_sequences, token_budget
        # Both stay sorted by rank. Only running sequences hold pages.
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self.cache_hit_tokens = 0

    def add(self, sequence: Sequence) -> None:
        if sequence.limit - 1 > self.pool.total * self.page_size:
            raise ValueError("the sequence could outgrow the whole pool")
        insort(self.waiting, sequence, key=_rank)

    def fork(self, parent: Sequence, child: Sequence, common: int) -> None:
        """Adds `child`, whose first `common` tokens are `parent`'s, on the same pages."""
        child.started = True
        child.computed = min(parent.computed, common, child.first_logit)
        child.keys = parent.keys[: common // self.page_size]
        if child.computed == 0:
            self.add(child)
            return
        child.pages = parent.pages[: self._pages_for(child.computed)]
        child.published = min(parent.published, child.computed // self.page_size)
        child.forked = parent.forked = True
        self.pool.hold(child.pages)
        insort(self.running, child, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        """Safe while a step that holds it is in flight: whatever reuses its pages runs later."""
        sequence.live = False
        queue = self.running if sequence.pages else self.waiting
        index = bisect_left(queue, sequence.rank, key=_rank)
        if index < len(queue) and queue[index] is sequence:
            del queue[index]
        self._release(sequence)

    def plan(self) -> Step | None:
        """The next step, or None if nothing is owed. One earlier step may still be uncommitted."""
        while len(self.running) > self.max_sequences:
            self._preempt_last()
        step = self._pay_debts()
        if step is None and self.waiting:
            # The only one that owed anything has just preempted itself, and can now be admitted.
            step = self._pay_debts()
        return step

    def commit(self, step: Step, sampled: list[int]) -> list[tuple[Sequence, list[int]]]:
        """Takes one token per logit row. Returns each live sequence that had logits, with what it gained."""
        gains = []
        row = 0
        for sequence, end, count in zip(step.sequences, step.ends, step.logit_counts, strict=True):
            row += count
            if count == 0 or not sequence.live:
                continue
            tokens = sequence.tokens
            drafted = end - len(tokens)
            gained = sampled[row - 1 - drafted : row] if drafted >= 0 else []
            if sequence.drafts:
                # Noise is keyed by position, so a draft is right exactly if it equals what was sampled.
                right = 0
                while right < drafted and sequence.drafts[right] == gained[right]:
                    right += 1
                del gained[right + 1 :]
                sequence.drafts = []
                sequence.computed = sequence.first_logit = min(end, len(tokens) + right)
            if gained:
                tokens += gained
                sequence.pending -= 1
            gains.append((sequence, gained))
        return gains

    def _pay_debts(self) -> Step | None:
        running, waiting, page_size = self.running, self.waiting, self.page_size
        # Four entries a sequence. Flat, because a tuple for each would keep the garbage collector busy.
        paid: list[Any] = []
        ids: list[int] = []
        copies: list[tuple[int, int]] = []
        resting: list[Sequence] = []
        budget, index, rows = self.token_budget, 0, 0
        while budget > 0 and rows < self.logit_budget:
            if waiting and (index == len(running) or waiting[0].rank < running[index].rank):
                index = self._admit(index, resting)
            if index == len(running):
                break
            sequence = running[index]
            index += 1
            tokens, start = sequence.tokens, sequence.computed
            known = len(tokens) + sequence.pending
            if known >= sequence.limit:
                if not sequence.pending:
                    resting.append(sequence)
                continue
            end = min(known + len(sequence.drafts), sequence.limit - 1) if sequence.drafts else known
            if end - start > 1 and end - start > (affordable := self._affordable(budget, start)):
                end, budget = start + affordable, 0
            if end - sequence.first_logit > self.logit_budget - rows:
                end = sequence.first_logit + self.logit_budget - rows
            needs_pages = sequence.forked or end > len(sequence.pages) * page_size
            if needs_pages and not self._make_writable(sequence, end, copies):
                break
            ids += tokens[start:end]
            if end > len(tokens):
                ids += [-1 - sequence.pending_row] if sequence.pending else sequence.drafts[: end - known]
            logits = end - sequence.first_logit
            if logits > 0:
                sequence.first_logit = end
                rows += logits
                if end >= known:
                    sequence.pending += 1
                    sequence.pending_row = rows - 1
            sequence.computed = end
            if end // page_size > sequence.published:
                # K and V are written before any is read, so even this step's later sequences may use them.
                self._publish(sequence)
            budget -= end - start
            paid += sequence, start, end, logits if logits > 0 else 0
        if not paid:
            return None
        sequences, starts, ends, logit_counts = (tuple(paid[field::4]) for field in range(4))
        tables = [sequence.pages.tobytes() for sequence in sequences]
        width = max(map(len, tables))
        page_table = b"".join([table.ljust(width, b"\0") for table in tables])
        return Step(sequences, starts, ends, logit_counts, ids, page_table, copies)

    def _affordable(self, budget: int, start: int) -> int:
        halving = self._halving_context
        return max(1, budget * halving // (halving + start)) if halving else budget

    def _admit(self, index: int, resting: list[Sequence]) -> int:
        """Moves the first waiting sequence to running[index], if there is room. Returns where that now is.

        Room comes from those ranked after it, and then from those before it that owe nothing.
        """
        sequence, pool = self.waiting[0], self.pool
        hits = self._cached_prefix(sequence)
        # All that it knows must fit at once, or it would only be preempted halfway.
        fresh = self._pages_for(len(sequence.tokens) + sequence.pending) - len(hits)
        while len(self.running) >= self.max_sequences or pool.free < fresh + sum(
            pool.holders[page] == 0 for page in hits
        ):
            if len(self.running) > index:
                self._preempt_last()
            elif resting:
                self.running.remove(resting[-1])
                self._release(resting.pop())
                index -= 1
            else:
                return index
        pool.hold(hits)
        sequence.pages = array("i", hits + [pool.allocate() for _ in range(fresh)])
        sequence.published = len(hits)
        sequence.computed = len(hits) * self.page_size
        if not sequence.started:
            sequence.started = True
            self.cache_hit_tokens += sequence.computed
        self.running.insert(index, self.waiting.pop(0))
        return index

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        hits: list[int] = []
        for index in range(min(sequence.first_logit, len(sequence.tokens)) // self.page_size):
            page = self.pool.find(sequence.key(index, self.page_size))
            if page is None:
                break
            hits.append(page)
        return hits

    def _make_writable(self, sequence: Sequence, end: int, copies: list[tuple[int, int]]) -> bool:
        """Gives it pages of its own up to `end`. False if it had to be preempted itself."""
        pool, pages = self.pool, sequence.pages
        current = sequence.computed // self.page_size
        missing = max(0, self._pages_for(end) - len(pages))
        while True:
            shared = current < len(pages) and not pool.is_writable(pages[current])
            if pool.free >= missing + shared:
                break
            if self._preempt_last() is sequence:
                return False
        if shared:
            original, pages[current] = pages[current], pool.allocate()
            copies.append((original, pages[current]))
            pool.release([original])
        pages.extend([pool.allocate() for _ in range(missing)])
        sequence.forked = False
        return True

    def _preempt_last(self) -> Sequence:
        sequence = self.running.pop()
        self._release(sequence)
        if len(sequence.tokens) + sequence.pending < sequence.limit:
            self.preemptions += 1
            insort(self.waiting, sequence, key=_rank)
        return sequence

    def _publish(self, sequence: Sequence) -> None:
        full = min(sequence.computed, len(sequence.tokens)) // self.page_size
        for index in range(sequence.published, full):
            self.pool.publish(sequence.pages[index], sequence.key(index, self.page_size))
        sequence.published = full

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        # The tail goes first: a page is of no use without those before it.
        self.pool.release(reversed(sequence.pages))
        sequence.pages, sequence.drafts = array("i"), []
        sequence.computed = sequence.published = 0
        sequence.forked = False

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
