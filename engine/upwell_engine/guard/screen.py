"""The output guard, applied to a choice's deltas.

It filters tokens, and makes the text from those that pass. So ids, logprobs and text always agree, and
a caller that decodes the ids itself learns nothing more.
"""

import hashlib
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from upwell_engine.errors import LoadError
from upwell_engine.guard.rules import Rule, read_rules
from upwell_engine.guard.scanner import CLEAR, OVERLONG, Scanner
from upwell_engine.request import Delta, Logprob, Logprobs, SamplingParams
from upwell_engine.settings import EngineSettings
from upwell_engine.text.stream import TextStream
from upwell_engine.text.tokenizer import Tokenizer

MASK = b"***"
FINISH_REASON = "content_filter"


def load_guard(settings: EngineSettings, tokenizer: Tokenizer) -> "Guard | None":
    if settings.guard_file is None:
        if settings.guard_action is not None:
            raise LoadError("guard_action needs a guard_file")
        return None
    return Guard(read_rules(Path(settings.guard_file)), settings.guard_action != "stop", tokenizer)


class Guard:
    def __init__(self, rules: list[Rule], masks: bool, tokenizer: Tokenizer) -> None:
        self.rules, self.masks, self.tokenizer = rules, masks, tokenizer
        sources = sorted(rule.pattern.pattern for rule in rules)
        self.fingerprint = hashlib.sha256(ascii((sources, masks)).encode()).hexdigest()
        ordinary = set(tokenizer.vocabulary().values()) - tokenizer.special_tokens.keys()
        self._token_of = {tokenizer.token_bytes(token): token for token in sorted(ordinary)}
        self._clear_tokens: dict[int, bool] = {}

    def spell(self, data: bytes) -> list[int]:
        """Tokens for exactly these bytes. `encode` would add a space, and cannot take half a character."""
        tokens = []
        while data:
            length = next((n for n in range(len(data), 0, -1) if data[:n] in self._token_of), 0)
            if length:
                tokens.append(self._token_of[data[:length]])
            data = data[length or 1 :]
        return tokens

    def without_blocked_rivals(self, position: Logprobs) -> Logprobs:
        return [position[0], *filter(self._is_clear, position[1:])]

    def _is_clear(self, rival: Logprob) -> bool:
        if rival.token_id not in self._clear_tokens:
            verdicts = Scanner(self.rules).feed(rival.token_bytes, final=True)
            self._clear_tokens[rival.token_id] = not any(verdicts)
        return self._clear_tokens[rival.token_id]


@dataclass(slots=True)
class Held:
    token: int
    data: bytes
    logprobs: Logprobs | None
    count: int
    """Its place in the model's output, from 1."""


class Screen:
    """One choice's passage through the guard."""

    def __init__(self, guard: Guard, params: SamplingParams, stop_ids: frozenset[int], stream: TextStream):
        self._guard, self._params, self._stop_ids = guard, params, stop_ids
        self._scanner, self._stream = Scanner(guard.rules), stream
        self._hidden = guard.tokenizer.special_tokens if params.skip_special_tokens else {}
        self._held: deque[Held] = deque()
        self._verdicts = bytearray()
        self._count = 0
        self._in_mask = False
        self._cumulative_logprob = 0.0

    def filter(self, delta: Delta) -> None:
        """Leaves in `delta` what may be sent now. It may also end the choice."""
        self._take(delta)
        delta.text, delta.token_ids = "", []
        delta.logprobs = None if delta.logprobs is None else []
        ended = None
        while not ended and self._held and len(self._held[0].data) <= len(self._verdicts):
            ended = self._release(self._held.popleft(), delta)
        delta.finish_reason = ended or delta.finish_reason
        if delta.finish_reason:
            delta.text += self._stream.flush()
        delta.events, delta.finish_reason = self._stream.take_events(delta.finish_reason)
        delta.stop_reason = self._stream.stopped
        # A beam's total is what ranked it, and stays.
        if delta.logprobs is not None and delta.score is None:
            self._cumulative_logprob += sum(position[0].logprob for position in delta.logprobs)
            delta.cumulative_logprob = self._cumulative_logprob
        if delta.prompt_logprobs:
            screened = self._guard.without_blocked_rivals
            delta.prompt_logprobs = [position and screened(position) for position in delta.prompt_logprobs]

    def _take(self, delta: Delta) -> None:
        new = b""
        for index, token in enumerate(delta.token_ids):
            self._count += 1
            data = b"" if token in self._hidden else self._guard.tokenizer.token_bytes(token)
            self._held.append(
                Held(token, data, delta.logprobs[index] if delta.logprobs else None, self._count)
            )
            new += data
        self._verdicts += self._scanner.feed(new, final=delta.finish_reason is not None)

    def _release(self, held: Held, delta: Delta) -> str | None:
        """Returns the finish reason if this token ends the choice."""
        verdicts = self._verdicts[: len(held.data)]
        del self._verdicts[: len(held.data)]
        shown, filtered = self._masked(held.data, verdicts)
        intact = not any(verdicts)
        params = self._params
        for token in [held.token] if intact else self._guard.spell(shown):
            delta.token_ids.append(token)
            if delta.logprobs is not None and held.logprobs:
                stand_in = [Logprob(token, 0.0, 1, self._guard.tokenizer.token_bytes(token))]
                delta.logprobs.append(
                    self._guard.without_blocked_rivals(held.logprobs) if intact else stand_in
                )
            ends = held.token in self._stop_ids
            if not ends or params.include_stop_str_in_output:
                delta.text += self._stream.push(token, not ends and held.count >= params.min_tokens)
            if self._stream.stopped:
                return "stop"
        return FINISH_REASON if filtered else None

    def _masked(self, data: bytes, verdicts: bytearray) -> tuple[bytes, bool]:
        """What stands for `data`, and whether the choice must end there."""
        shown = bytearray()
        for byte, verdict in zip(data, verdicts, strict=True):
            if verdict == CLEAR:
                shown.append(byte)
            elif verdict == OVERLONG or not self._guard.masks:
                return bytes(shown), True
            elif not self._in_mask:
                shown += MASK
            self._in_mask = verdict != CLEAR
        return bytes(shown), False
