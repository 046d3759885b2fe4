"""Decides which tokens each step computes, and in which pages.

A plan first shares out room, which is places in the batch and pages, as `fairness` decides. It then pays what
each running sequence owes, smallest debt first, until the step's budget is spent. Decode, chunked prefill,
prefix hits, speculation and preemption all follow from that.

A model with sliding windows or a recurrent state also needs room in `windows` or `states`.
"""

from array import array
from typing import Any

from upwell_engine.scheduler.fairness import Queue, by_rank, displaced_by, next_in, next_out
from upwell_engine.scheduler.pages import PagePool
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.scheduler.states import States
from upwell_engine.scheduler.step import Step
from upwell_engine.scheduler.windows import Windows


class Scheduler:
    def __init__(
        self,
        pages: int,
        page_size: int,
        max_sequences: int,
        token_budget: int,
        logit_budget: int = 0,
        halving_context: int = 0,
        paced_budget: int = 0,
        windows: Windows | None = None,
        states: States | None = None,
    ) -> None:
        """`logit_budget` bounds a step's rows of logits, which prompt logprobs make as many as its tokens.

        A token after `halving_context` others costs twice a first one, so chunks there are half as long.
        `paced_budget` stands in for `token_budget` while a stream waits for the step.
        """
        self._halving_context, self.paced_budget = halving_context, paced_budget or token_budget
        self.windows, self.states = windows, states
        self._other_caches: list[Windows | States] = [each for each in (windows, states) if each]
        self.logit_budget = logit_budget or token_budget
        self.pool = PagePool(pages)
        self.page_size, self.max_sequences, self.token_budget = page_size, max_sequences, token_budget
        # No more run than a step can give a token each.
        self.places = min(max_sequences, self.paced_budget, self.logit_budget)
        if states:
            self.places = min(self.places, states.places)
        # Only running sequences hold pages.
        self.running, self.waiting = Queue(), Queue()
        self.preemptions = 0
        self.cache_hit_tokens = 0

    @property
    def can_rewind(self) -> bool:
        """As rejecting a draft takes."""
        return self.states is None or self.states.snapshots

    @property
    def fullest_pool(self) -> PagePool:
        pools = [self.pool, self.windows.pool] if self.windows else [self.pool]
        return min(pools, key=lambda pool: pool.free / pool.total)

    def add(self, sequence: Sequence) -> None:
        if sequence.limit - 1 > self.pool.total * self.page_size:
            raise ValueError("the sequence could outgrow the whole pool")
        self.waiting.add(sequence)

    def fork(self, parent: Sequence, child: Sequence, common: int) -> None:
        """Adds `child`, whose first `common` tokens are `parent`'s, on the same pages."""
        child.resumed = True
        child.computed = min(parent.computed, common, child.first_logit)
        child.keys = parent.keys[: common // self.page_size]
        if self.states:
            child.computed = self.states.fork_point(parent, child.computed)
        if self.windows and self.windows.oldest(child.computed) < parent.window_start:
            child.computed = 0
        if child.computed == 0:
            self.add(child)
            return
        child.pages = parent.pages[: self._pages_for(child.computed)]
        child.published = min(parent.published, child.computed // self.page_size)
        child.forked = parent.forked = True
        self.pool.hold(child.pages)
        for cache in self._other_caches:
            cache.fork(parent, child)
        self.running.add(child)

    def promote(self, sequence: Sequence) -> None:
        """Makes an extra sequence an ordinary one."""
        queues = [queue for queue in (self.running, self.waiting) if sequence in queue]
        for queue in queues:
            queue.remove(sequence)
        sequence.rank = sequence.rank._replace(extra=False)
        for queue in queues:
            queue.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Safe while a step that holds it is in flight: whatever reuses its pages runs later."""
        sequence.live = False
        if sequence.pages:
            self._release(sequence)
            self.waiting.send_back(sequence.claim.tenant)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self) -> Step | None:
        """The next step, or None if nothing is owed. One earlier step may still be uncommitted."""
        while len(self.running) > self.places:
            # The newest are forks, which must ask for a place like any other.
            self._preempt(next(reversed(self.running)))
        copies: dict[int, int] = {}
        page_size = self.page_size
        for sequence in list(self.running):
            known = len(sequence.tokens) + sequence.pending
            end = min(known + len(sequence.drafts), sequence.limit - 1) if sequence.drafts else known
            sequence.target = end if known < sequence.limit else 0
            if sequence.forked or end > len(sequence.pages) * page_size:
                self._make_writable(sequence, copies)
        if self._other_caches:
            self._move_on()
        for _ in range(self.places):
            if not (self.waiting and self._admit(next_in(self.waiting, self.running))):
                break
        return self._pay_debts([(original, copy) for copy, original in copies.items()])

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

    def _move_on(self) -> None:
        """Takes back the pages and states that the last step left behind, and finds each its next page."""
        windows, states = self.windows, self.states
        for sequence in self.running:
            if states:
                states.settle(sequence)
            if windows:
                windows.slide(sequence)
        if windows:
            windows.copies = {}
            for sequence in list(self.running):
                while sequence.pages and sequence.target and not windows.make_writable(sequence):
                    self._preempt(next_out(self.running))

    def _pay_debts(self, copies: list[tuple[int, int]]) -> Step | None:
        streams = [each for each in self.running if each.target - each.computed == 1]
        prompts = [each for each in self.running if each.target - each.computed > 1]
        prompts.sort(key=lambda each: (each.target - each.computed, each.rank))
        # A share is kept for each tenant's first prompt, so that shorter ones cannot starve it.
        by_last = sorted((each for each in prompts if not each.drafts), key=by_rank, reverse=True)
        firsts = set({each.claim.tenant: each for each in by_last}.values())
        budget = self.paced_budget if streams else self.token_budget
        share, row_share = (
            max(1, (whole - len(streams)) // (len(firsts) + 1)) for whole in (budget, self.logit_budget)
        )
        # Four entries a sequence. Flat, because a tuple for each would keep the garbage collector busy.
        paid: list[Any] = []
        ids: list[int] = []
        rows, page_size, windows, states = 0, self.page_size, self.windows, self.states
        if states:
            states.begin_step(self.running)
        for sequence in streams + prompts:
            tokens, start, end = sequence.tokens, sequence.computed, sequence.target
            known = len(tokens) + sequence.pending
            if end - start > 1:
                firsts.discard(sequence)
                allowance = budget - share * len(firsts)
                if allowance <= 0:
                    continue
                # Another may have computed their common prefix since this one was admitted.
                self._take_cached(sequence, self._cached_pages(sequence))
                start = sequence.computed
                end = min(end, sequence.first_logit + self.logit_budget - rows - row_share * len(firsts))
                if end <= start or (states and states.is_coming(sequence)):
                    continue
                if end - start > (affordable := self._affordable(allowance, start)):
                    end, budget = start + affordable, budget - allowance + affordable
            if sequence.spans:
                # Even if that is over the budget.
                end = sequence.stop(start, end)
            if windows:
                end = reached = windows.grow(sequence, end)
                if sequence.spans and not start < (end := sequence.stop(start, end)) <= reached:
                    continue
            if states and (end := states.advance(sequence, start, end)) == start:
                continue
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
        page_table = [sequence.pages.tobytes() for sequence in sequences]
        step = Step(sequences, starts, ends, logit_counts, ids, page_table, copies)
        if windows:
            step.window_table.extend(sequence.window_pages.tobytes() for sequence in sequences)
            step.window_copies.extend((original, copy) for copy, original in windows.copies.items())
        if states:
            step.state_reads.extend(states.reads)
            step.state_writes.extend(states.writes)
        return step

    def _affordable(self, budget: int, start: int) -> int:
        halving = self._halving_context
        return max(1, budget * halving // (halving + start)) if halving else budget

    def _admit(self, sequence: Sequence) -> bool:
        """Room comes first from those that owe nothing, such as beams that wait for their siblings."""
        pool, running, windows = self.pool, self.running, self.windows
        hits = self._cached_pages(sequence)
        # All that it knows must fit at once, or it would only be preempted halfway.
        sequence.target = len(sequence.tokens) + sequence.pending
        fresh = self._pages_for(sequence.target) - len(hits)
        while (
            len(running) >= self.places
            or pool.free < fresh + sum(pool.holders[page] == 0 for page in hits)
            or (windows and not windows.has_room(sequence, running))
        ):
            resting = (each for each in running if not (each.target or each.pending))
            if not (victim := next(resting, None) or displaced_by(sequence, self.waiting, running)):
                return False
            self._preempt(victim)
        self._take_cached(sequence, hits)
        sequence.pages.extend([pool.allocate() for _ in range(fresh)])
        if windows:
            windows.make_writable(sequence)
        if self.states:
            self.states.admit(sequence)
        self.waiting.remove(sequence)
        running.add(sequence)
        return True

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        """Those that go on from where it stands, up to the last at which all layers can resume."""
        hits: list[int] = []
        first, windows, states = sequence.computed // self.page_size, self.windows, self.states
        usable = min(sequence.first_logit, len(sequence.tokens))
        for index in range(first, usable // self.page_size):
            page = self.pool.find(sequence.key(index, self.page_size))
            if page is None:
                break
            hits.append(page)
        if not (hits and (windows or states)):
            return hits
        last = first + len(hits)
        sequence.branch = last * self.page_size
        counts = windows.resumable(sequence, first, last) if windows else range(first + 1, last + 1)
        resumable = (
            count for count in reversed(counts) if not states or states.has_snapshot(sequence, count)
        )
        return hits[: next(resumable, first) - first]

    def _take_cached(self, sequence: Sequence, hits: list[int]) -> None:
        """Puts them in place of its own pages, if it has any."""
        if not hits:
            return
        first = sequence.computed // self.page_size
        last = first + len(hits)
        if self.windows and not self.windows.take_cached(sequence, first, last):
            return
        if self.states:
            self.states.take_cached(sequence, last)
        self.pool.hold(hits)
        self.pool.release(sequence.pages[first:last])
        sequence.pages[first:last] = array("i", hits)
        if not sequence.resumed:
            self.cache_hit_tokens += last * self.page_size - sequence.computed
            sequence.cached += last * self.page_size - sequence.computed
        sequence.computed = last * self.page_size

    def _make_writable(self, sequence: Sequence, copies: dict[int, int]) -> None:
        """Gives it pages of its own up to its target, unless it has to be preempted itself."""
        pool, pages = self.pool, sequence.pages
        current = sequence.computed // self.page_size
        missing = max(0, self._pages_for(sequence.target) - len(pages))
        while sequence.pages and sequence.target:
            shared = current < len(pages) and not pool.is_writable(pages[current])
            if pool.free < missing + shared:
                self._preempt(next_out(self.running))
                continue
            if shared:
                original, pages[current] = pages[current], pool.allocate()
                copies[pages[current]] = original
                pool.release([original])
            pages.extend([pool.allocate() for _ in range(missing)])
            sequence.forked = False
            return

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        if len(sequence.tokens) + sequence.pending < sequence.limit:
            self.preemptions += 1
            self.waiting.add(sequence)

    def _publish(self, sequence: Sequence) -> None:
        full = min(sequence.computed, len(sequence.tokens)) // self.page_size
        for index in range(sequence.published, full):
            self.pool.publish(sequence.pages[index], sequence.key(index, self.page_size))
        if self.windows:
            self.windows.publish(sequence, full)
        sequence.published = full

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._publish(sequence)
        for cache in self._other_caches:
            cache.release(sequence)
        # The tail goes first: a page is of no use without those before it.
        self.pool.release(reversed(sequence.pages))
        sequence.pages, sequence.drafts = array("i"), []
        sequence.computed = sequence.published = 0
        sequence.forked, sequence.resumed = False, True

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
