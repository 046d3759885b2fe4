"""One run of tokens, as the scheduler sees it."""

import itertools
import math
from array import array
from typing import Any, NamedTuple

from upwell_engine.scheduler.pages import page_key

_serial_numbers = itertools.count()


class Rank(NamedTuple):
    """Orders one tenant's sequences. Lower is admitted first and preempted last."""

    extra: bool
    """A choice or beam beyond its request's share. It has only the room that its tenant's others leave."""
    due: float
    serial: int


class Claim(NamedTuple):
    """What a request may ask of others."""

    tenant: str | None = None
    priority: int = 0
    """Against other tenants."""
    preempts_after: float = -math.inf
    """However early it is due, it takes a place only from those due after this."""


class Salt(NamedTuple):
    """Something besides the tokens that K and V depend on, from a position on."""

    position: int
    digest: bytes


class Span(NamedTuple):
    """A run of tokens that stand for rows of an image."""

    start: int
    end: int
    two_way: bool
    """They attend to later ones of the run too, so no step may end among them."""
    shift: int
    """With M-RoPE, what the rope adds to the position of each token after it, up to the next span."""
    rows: Any
    positions: Any
    """The rope's, if it has several axes. Only the runner reads these two."""


_NO_TENANT = Claim()


class Sequence:
    """It owes `known + drafted - computed` tokens, where known = len(tokens) + pending.

    tokens   t0 t1 t2 t3 t4 t5 | pending or drafts
             ^^^^^^^^ computed    ^ first_logit
    """

    __slots__ = (
        "adapter",
        "anchor",
        "branch",
        "cached",
        "claim",
        "computed",
        "drafts",
        "first_logit",
        "forked",
        "keys",
        "latest_snapshot",
        "limit",
        "live",
        "marks",
        "owner",
        "pages",
        "pending",
        "pending_row",
        "published",
        "rank",
        "resumed",
        "salts",
        "spans",
        "states",
        "target",
        "tokens",
        "window_pages",
        "window_start",
    )

    def __init__(
        self,
        tokens: list[int],
        limit: int,
        due: float,
        owner: Any,
        first_logit: int | None = None,
        claim: Claim = _NO_TENANT,
        extra: bool = False,
    ) -> None:
        self.tokens = tokens
        self.limit = limit
        """At this length it wants no further token, and owes nothing."""
        self.rank, self.claim = Rank(extra, due, next(_serial_numbers)), claim
        self.owner = owner
        self.first_logit = len(tokens) - 1 if first_logit is None else first_logit
        """Logits are still wanted from this position on, so the prefix cache cannot stand in for it."""
        self.salts: tuple[Salt, ...] = ()
        self.spans: tuple[Span, ...] = ()
        self.adapter = -1
        """The slot of its LoRA adapter, if any."""
        self.drafts: list[int] = []
        self.computed = 0
        self.target = 0
        """Where its debt ends, as of the latest plan. 0 if it owes nothing."""
        self.pending = 0
        """Tokens that a step in flight is sampling. The newest is that step's logit row `pending_row`."""
        self.pending_row = 0
        self.pages = array("i")
        self.keys: list[bytes] = []
        self.published = 0
        self.forked = False
        """The page that it writes next may be shared."""
        self.resumed = False
        """What it finds in the prefix cache is its own request's work, and counts as no hit."""
        self.cached = 0
        """Its tokens that were hits in the prefix cache."""
        self.live = True
        self.window_pages, self.window_start = array("i"), 0
        self.states: dict[int, int] = {}
        """The slot of its recurrent state after so many tokens."""
        self.anchor = 0
        """A position whose state it keeps, since it will be forked there or later."""
        self.marks: tuple[int, ...] = ()
        self.branch = 0
        """Where it leaves snapshots: near its prompt's end, and where it parts from the cached pages."""
        self.latest_snapshot = b""
        """Of the snapshots that it leaves elsewhere, only the latest stays."""

    def span(self, start: int, end: int) -> list[int]:
        """Of its tokens, followed by its drafts."""
        known, tokens = len(self.tokens), self.tokens[start:end]
        return tokens if end <= known else tokens + self.drafts[max(0, start - known) : end - known]

    def stop(self, start: int, end: int) -> int:
        """Where a step from `start` can end: the nearest place before `end`, or else the first after it."""
        for span in self.spans:
            if span.two_way and span.start < end < span.end:
                return span.start if span.start > start else span.end
        return end

    def longest_step(self) -> int:
        """The most tokens that it may yet have to compute at once, if more than one."""
        return max((x.end - x.start for x in self.spans if x.two_way and x.end > self.computed), default=0)

    def key(self, page_index: int, page_size: int) -> bytes:
        while len(self.keys) <= page_index:
            start = len(self.keys) * page_size
            tokens, previous = self.tokens[start : start + page_size], self.keys[-1] if self.keys else b""
            own = [(at, digest) for at, digest in self.salts if start <= at < start + page_size]
            self.keys.append(page_key(previous, tokens, repr(own).encode() if own else b""))
        return self.keys[page_index]
