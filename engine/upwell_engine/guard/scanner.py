"""Judges a text as it grows, each byte as soon as nothing that follows could change the verdict."""

from codecs import utf_8_decode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from upwell_engine.errors import EngineError
from upwell_engine.guard.rules import Rule

CLEAR, BLOCKED, OVERLONG = range(3)
"""The verdicts. OVERLONG is blocked, in a match whose end is out of sight."""

LONGEST_MATCH = 512
MAX_HELD = 2 * LONGEST_MATCH
LOOK_BEHIND = 64
SEARCH_SECONDS = 0.1

# A search is far too short to be worth giving up the GIL for.
_LIMITS = {"timeout": SEARCH_SECONDS, "concurrent": False}


class Scanner:
    """A character is blocked if any rule, tried from any position, matches over it."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._half_character = b""
        self._text = ""
        self._judged = 0
        self._blocked = bytearray()
        """A verdict for each character of `_text`. Those from `_judged` on can still change."""

    def feed(self, data: bytes, *, final: bool = False) -> bytes:
        """One verdict for each byte that is newly settled."""
        data = self._half_character + data
        # With these escapes even broken UTF-8 encodes back to the same bytes.
        new_text, used = utf_8_decode(data, "surrogateescape", final)
        self._half_character = data[used:]
        self._text += new_text
        self._blocked += bytes(len(new_text))
        settled = len(self._text) if final else min(map(self._settled, self._rules))
        forced = len(self._text) - settled > MAX_HELD
        if forced:
            settled = len(self._text) - LONGEST_MATCH - 1
        if settled == self._judged:
            return b""
        for rule in self._rules:
            self._mark(rule, settled, forced)
        return self._advance(settled)

    def _settled(self, rule: Rule) -> int:
        with _timed(rule):
            match = rule.unsettled.search(self._text, self._judged, partial=True, **_LIMITS)
        return match.start() if match else len(self._text)

    def _mark(self, rule: Rule, settled: int, forced: bool) -> None:
        with _timed(rule):
            for match in rule.pattern.finditer(self._text, self._judged, overlapped=True, **_LIMITS):
                start, end = match.span()
                if start >= settled:
                    break
                if forced and end == len(self._text):
                    self._blocked[start:] = bytes([OVERLONG]) * (end - start)
                    break
                self._blocked[start:end] = self._blocked[start:end].replace(bytes([CLEAR]), bytes([BLOCKED]))

    def _advance(self, settled: int) -> bytes:
        pairs = zip(self._text[self._judged : settled], self._blocked[self._judged : settled], strict=True)
        verdicts = b"".join(
            bytes([verdict]) * len(character.encode(errors="surrogateescape")) for character, verdict in pairs
        )
        forgotten = max(0, settled - LOOK_BEHIND)
        self._text, self._judged = self._text[forgotten:], settled - forgotten
        del self._blocked[:forgotten]
        return verdicts


@contextmanager
def _timed(rule: Rule) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise EngineError(
            f"the output guard's {rule.name} ran for over {SEARCH_SECONDS:g} s, so the reply is withheld"
        ) from None
