"""Turns tokens into text as they come, holding back half characters and the starts of stop strings."""

from codecs import utf_8_decode
from collections.abc import Sequence

from upwell_engine.text.tokenizer import Tokenizer


class TextStream:
    __slots__ = ("_half_character", "_held", "_hidden", "_include_stop", "_stop", "_tokenizer", "stopped")

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self._tokenizer, self._stop, self._include_stop = tokenizer, stop, include_stop
        self._hidden = tokenizer.special_tokens if skip_special_tokens else {}
        self._half_character = b""
        self._held = ""
        self.stopped = False

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that is now safe to show. Sets `stopped` when a stop string is complete."""
        if token in self._hidden or self.stopped:
            return ""
        data = self._half_character + (
            self._tokenizer.known_bytes.get(token) or self._tokenizer.token_bytes(token)
        )
        text, used = utf_8_decode(data, "replace", False)
        self._half_character = data[used:]
        return self._screen(text, may_stop) if self._stop else text

    def flush(self) -> str:
        """All that was held back. A character that was cut short becomes U+FFFD."""
        rest = "" if self.stopped else self._held + self._half_character.decode(errors="replace")
        self._held, self._half_character = "", b""
        return rest

    def _screen(self, new_text: str, may_stop: bool) -> str:
        text, seen = self._held + new_text, len(self._held)
        # A match that lies wholly in the held text was passed over for min_tokens, and stays so.
        found = [(text.find(stop, max(0, seen - len(stop) + 1)), len(stop)) for stop in self._stop]
        matches = [match for match in found if match[0] >= 0]
        if matches and may_stop:
            self.stopped = True
            start, length = min(matches)
            return text[: start + length * self._include_stop]
        safe = 0
        while safe < len(text) and not self._starts_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _starts_a_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)
