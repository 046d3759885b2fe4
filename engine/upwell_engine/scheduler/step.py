"""What the scheduler hands to the model."""

from dataclasses import dataclass, field

from upwell_engine.scheduler.sequence import Sequence


@dataclass(frozen=True)
class Step:
    """Sequence i computes positions [starts[i], ends[i]). The last logit_counts[i] of them give logits."""

    sequences: tuple[Sequence, ...]
    starts: tuple[int, ...]
    ends: tuple[int, ...]
    logit_counts: tuple[int, ...]
    ids: list[int]
    """Flat. A negative id stands for the token that the previous step samples at row -1 - id."""
    page_table: list[bytes]
    """Each sequence's pages, as int32."""
    copies: list[tuple[int, int]]
    """Pages to copy first, as (from, to). Read them all before writing any."""
    window_table: list[bytes] = field(default_factory=list)
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    """The same for layers with a window, if they have a pool of their own."""
    state_reads: list[int] = field(default_factory=list)
    state_writes: list[int] = field(default_factory=list)
    """As in `Batch`, if the model has a recurrent state."""
