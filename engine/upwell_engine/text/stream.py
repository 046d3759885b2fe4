"""Turns tokens into text as they come, holding back half characters and the starts of stop strings."""

import copy
import re
from codecs import utf_8_decode
from collections.abc import Sequence
from typing import Any, Self

from upwell_engine.text.tokenizer import Tokenizer

# A hidden token that is part of a stop string is matched as a lone surrogate, which no text can hold.
_FIRST_STAND_IN = 0xD800
_STAND_INS = re.compile("[\ud800-\udfff]")


class TextStream:
    __slots__ = (
        "_half_character",
        "_held",
        "_hidden",
        "_include_stop",
        "_stand_ins",
        "_stop",
        "_tokenizer",
        "stopped",
    )

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self._tokenizer, self._include_stop = tokenizer, include_stop
        self._stop = {each: each for each in stop}
        """What to look for, and the stop string that it stands for."""
        self._hidden = tokenizer.special_tokens if skip_special_tokens else {}
        self._stand_ins: tuple[int, ...] = ()
        self._half_character = b""
        self._held = ""
        self.stopped: str | None = None
        """The stop string that has matched."""

    def copy(self) -> Self:
        return copy.copy(self)

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that is now safe to show. Sets `stopped` when a stop string is complete."""
        if self.stopped:
            return ""
        text = self._stand_in(token) if token in self._hidden else self._decode(token)
        return self._screen(text, may_stop) if self._stop else text

    def flush(self) -> str:
        """All that was held back. A character that was cut short becomes U+FFFD."""
        rest = "" if self.stopped else self._held + self._half_character.decode(errors="replace")
        self._held, self._half_character = "", b""
        return _STAND_INS.sub("", rest)

    def take_events(self, finish_reason: str | None) -> tuple[Any, str | None]:
        """What a reply has held besides text since the last time, and its finish reason in that light."""
        return None, finish_reason

    def _decode(self, token: int) -> str:
        data = self._half_character + (
            self._tokenizer.known_bytes.get(token) or self._tokenizer.token_bytes(token)
        )
        text, used = utf_8_decode(data, "replace", False)
        self._half_character = data[used:]
        return text

    def _stand_in(self, token: int) -> str:
        spelled = self._hidden[token]
        if token not in self._stand_ins:
            if not any(spelled in each for each in self._stop):
                return ""
            stand_in = chr(_FIRST_STAND_IN + len(self._stand_ins))
            self._stand_ins += (token,)
            self._stop = {stop: stop for stop in self._stop.values()} | {
                each.replace(spelled, stand_in): stop for each, stop in self._stop.items()
            }
        return chr(_FIRST_STAND_IN + self._stand_ins.index(token))

    def _screen(self, new_text: str, may_stop: bool) -> str:
        if not self._stop:
            return new_text
        text, seen = self._held + new_text, len(self._held)
        # A match that lies wholly in the held text was passed over for min_tokens, and stays so.
        found = [(text.find(stop, max(0, seen - len(stop) + 1)), len(stop), stop) for stop in self._stop]
        matches = [match for match in found if match[0] >= 0]
        if matches and may_stop:
            safe, _, stop = min(matches)
            self.stopped = self._stop[stop]
            text = text[:safe] + self.stopped * self._include_stop
        else:
            safe = 0
            while safe < len(text) and not self._starts_a_stop(text[safe:]):
                safe += 1
            text, self._held = text[:safe], text[safe:]
        return _STAND_INS.sub("", text) if self._stand_ins else text

    def _starts_a_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)
