"""Finds where a reply's reasoning, text and calls begin. The parser and the grammar both go by it."""

import re
from collections.abc import Iterable
from enum import Enum, auto

from upwell_engine.chat.formats import Format
from upwell_engine.chat.messages import Tool


class Phase(Enum):
    OPENING = auto()
    """Nothing has been said, so reasoning may open."""
    REASONING = auto()
    CLOSED = auto()
    """Right after reasoning, where line breaks are only layout."""
    TEXT = auto()
    CALLS = auto()


class Markers:
    """Searches text that comes in pieces."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(sorted(set(markers)))
        starts = {re.escape(marker[0]) for marker in self._markers}
        self._starts = re.compile("|".join(sorted(starts)) or "(?!)")

    def split(self, text: str) -> tuple[str, str, str]:
        """Like `str.partition`. Without a marker, the last part is what may yet become one."""
        for found in self._starts.finditer(text):
            at = found.start()
            for marker in self._markers:
                if text.startswith(marker, at):
                    return text[:at], marker, text[at + len(marker) :]
            if any(len(text) - at < len(each) and each.startswith(text[at:]) for each in self._markers):
                return text[:at], "", text[at:]
        return text, "", ""


class Outline:
    """What one request's replies may hold, and the phase in which they start."""

    def __init__(self, format: Format, functions: list[Tool], start: Phase) -> None:
        self.format, self.start = format, start
        self.functions = {format.calls.spell_name(each["name"]): each for each in functions}
        """By their names, as the format spells them."""
        self._triggers = format.calls.triggers([each["name"] for each in functions]) if functions else []
        headers = [*format.answer_opens, *format.reasoning] if format.answer_opens else []
        self.is_plain = not (self._triggers or headers)
        """Once its text begins, all is text."""
        self._in_text, self._in_reasoning = Markers(self._triggers + headers), Markers(format.reasoning[1:])

    def step(self, phase: Phase, text: str) -> tuple[Phase, str, str]:
        """The next phase, the text that belongs to this one, and the rest. Repeat until nothing changes.

        The rest keeps the trigger of a call.
        """
        opening, closing = self.format.reasoning
        if phase is Phase.OPENING:
            bare = text.lstrip()
            for marker, following in ((opening, Phase.REASONING), (closing, Phase.CLOSED)):
                if bare.startswith(marker):
                    return following, "", bare[len(marker) :]
            return phase if opening.startswith(bare) or closing.startswith(bare) else Phase.TEXT, "", text
        if phase is Phase.CLOSED:
            rest = text.lstrip("\n")
            return Phase.OPENING if rest else phase, "", rest
        if phase is Phase.REASONING:
            before, marker, rest = self._in_reasoning.split(text)
            return Phase.CLOSED if marker else phase, before, rest
        before, marker, rest = self._in_text.split(text)
        if marker in self._triggers:
            return Phase.CALLS, before, marker + rest
        return Phase.REASONING if marker == opening else phase, before, rest
