"""Chooses how much of a conversation goes into the next prompt."""

import functools
import itertools
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from upwell_engine.chat.messages import Message
from upwell_engine.errors import InvalidArgument

KEPT_SHARE = 2 / 3
"""Any drop changes the prompt's start and so misses the prefix cache. One long stride buys many hits."""
LONGEST_USUAL_REPLY = 1024


@dataclass(frozen=True)
class Window:
    messages: list[Message]
    prompt: list[int]
    dropped_turns: int


def system_messages(messages: list[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] == "system", messages))


def extended(history: list[Message], new: list[Message]) -> list[Message]:
    """System messages at the start of `new` replace the conversation's."""
    old_system, new_system = system_messages(history), system_messages(new)
    return [*(new_system or old_system), *history[len(old_system) :], *new[len(new_system) :]]


@dataclass(frozen=True)
class WindowManager:
    max_tokens: int
    """Of the prompt and the reply together."""
    max_turns: int | None = None

    def fit(
        self,
        messages: list[Message],
        encode: Callable[[list[Message]], list[int] | None],
        reply_tokens: int | None,
    ) -> Window:
        """Drops the oldest turns, and never the last. `encode` gives None for what is far too long."""
        system = system_messages(messages)
        starts = _turn_starts(messages, len(system))
        most = len(starts) - 1

        @functools.cache
        def prompt(dropped: int) -> list[int] | None:
            return encode(system + messages[starts[dropped] :])

        def fits(dropped: int, limit: float) -> bool:
            return (ids := prompt(dropped)) is not None and len(ids) <= limit

        shortest = prompt(most)
        if shortest is None or len(shortest) >= self.max_tokens:
            size = "far more" if shortest is None else len(shortest)
            raise InvalidArgument(
                f"a conversation's window holds {self.max_tokens} tokens, at least one of them for the "
                f"reply, but this turn with its system message and tools takes {size}"
            )
        budget = self.max_tokens - self._reserve(reply_tokens, self.max_tokens - len(shortest))
        dropped = 0
        if self.max_turns is not None and len(starts) > self.max_turns:
            dropped = len(starts) - min(self.max_turns, max(2, int(self.max_turns * KEPT_SHARE)))
        if not fits(dropped, budget):
            target = len(shortest) + (budget - len(shortest)) * KEPT_SHARE
            dropped = bisect_left(range(most), True, lo=dropped, key=lambda count: fits(count, target))
            # The stride is not worth losing the very turn that the new one follows.
            if dropped == most > 0 and fits(most - 1, budget):
                dropped -= 1
        return Window(system + messages[starts[dropped] :], prompt(dropped) or shortest, dropped)

    def _reserve(self, reply_tokens: int | None, room: int) -> int:
        """A max_tokens that could not be met even with no history means "no limit", and costs none."""
        if reply_tokens is not None and reply_tokens <= room:
            return max(1, reply_tokens)
        return max(1, min(room, LONGEST_USUAL_REPLY, self.max_tokens // 4))


def _turn_starts(messages: list[Message], first: int) -> list[int]:
    """A turn runs from what the user says to the last reply to it, so a tool's result stays with its call."""
    starts, answered = [first], False
    for index, message in enumerate(messages[first:], first):
        if answered and message["role"] == "user":
            starts.append(index)
        if message["role"] != "system":
            answered = message["role"] != "user"
    return starts
