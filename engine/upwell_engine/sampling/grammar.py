"""Structured output, through llguidance."""

import functools
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from itertools import takewhile
from operator import eq
from typing import Any

import llguidance
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from upwell_engine.chat import schemas
from upwell_engine.errors import EngineError, InvalidArgument
from upwell_engine.sampling import grammar_trial
from upwell_engine.sampling.grammar_lark import literal
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 256 * 1024
# In one object. Compiling takes time as their square.
MAX_OPTIONAL_PROPERTIES = 1000
# Ordinary schemas take a few milliseconds.
CHEAP_SECONDS = 0.1
# llguidance's threads are four fifths of the cores, and one alone would only add a hand-over.
PARALLEL_FROM_MASKS = 16 if len(os.sched_getaffinity(0)) > 2 else sys.maxsize
# Free whitespace would let a model fill its whole reply with it. The last two would let it break a schema.
JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": False,
    "lenient": False,
}
_threads = functools.cache(LLExecutor)


class Grammar:
    """Follows whichever output it is asked about, stepping back as far as that differs from the last."""

    field = "structured_outputs"
    """The request's, for errors."""

    def __init__(self, matcher: LLMatcher, mask_bytes: int, eos_token_ids: frozenset[int]) -> None:
        self._matcher, self.mask_bytes, self._eos_token_ids = matcher, mask_bytes, eos_token_ids
        self._consumed: list[int] = []
        # The first `_agreed` came from this list. It only ever grows, so they need no second look.
        self._source: list[int] = []
        self._agreed = 0

    def copy(self) -> "Grammar":
        """Call before first use."""
        return Grammar(self._matcher.deep_copy(), self.mask_bytes, self._eos_token_ids)

    @staticmethod
    def write_masks(rows: list[tuple[Sequence, int, int, "Grammar"]], allowed: NDArray[np.uint8]) -> None:
        """Fills a row of bits for each sequence, position to predict, length of prompt and grammar."""
        ready: dict[LLMatcher, int] = {}
        for index, (sequence, position, start, grammar) in enumerate(rows):
            if grammar._matcher in ready:  # Beams and drafts share one, which is about to move on.
                _compute_masks(ready, allowed)
                ready = {}
            tokens = sequence.tokens
            # Without drafts, `check` has usually just brought it here.
            is_level = (
                tokens is grammar._source
                and position == len(tokens)
                and position - start == grammar._agreed == len(grammar._consumed)
            )
            if not (
                is_level
                or grammar._follow(tokens, start, len(tokens), sequence.drafts[: position - len(tokens)])
            ):
                allowed[index] = 255  # A wrong draft, so this row's draw will be thrown away.
            elif (free := grammar._free_mask()) is not None:
                allowed[index] = free
            else:
                ready[grammar._matcher] = index
        _compute_masks(ready, allowed)

    def check(self, tokens: list[int], start: int, end: int) -> None:
        """Masks make this hold of tokens[start:end], unless the grammar outgrew its limits or bans did it."""
        ended = tokens[end - 1] in self._eos_token_ids
        followed = self._follow(tokens, start, end - ended, []) and not self._matcher.is_error()
        if not followed or (ended and self._free_mask() is None and not self._matcher.is_accepting()):
            reason = _reason(self._matcher) or "the other parameters ban every token it allows"
            raise InvalidArgument(f"{self.field} could not be followed: {reason}")

    def _free_mask(self) -> NDArray[np.uint8] | int | None:
        """The row, or each of its bytes, where the matcher has no say."""
        return None

    def _consume(self, tokens: list[int]) -> int:
        return self._matcher.try_consume_tokens(tokens)

    def _rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def _follow(self, tokens: list[int], start: int, end: int, drafts: list[int]) -> bool:
        consumed = self._consumed
        agreed = self._agreed if tokens is self._source and start + self._agreed <= end else 0
        new = tokens[start + agreed : end] + drafts
        if len(consumed) > agreed:
            common = len(list(takewhile(bool, map(eq, consumed[agreed:], new))))
            if surplus := len(consumed) - agreed - common:
                self._rollback(surplus)
                del consumed[-surplus:]
            del new[:common]
        taken = self._consume(new) if new else 0
        consumed += new[:taken]
        followed = taken == len(new)
        self._source, self._agreed = tokens, end - start if followed else min(end - start, len(consumed))
        return followed


def _compute_masks(rows: dict[LLMatcher, int], allowed: NDArray[np.uint8]) -> None:
    address, (count, width) = allowed.ctypes.data, allowed.shape
    if len(rows) >= PARALLEL_FROM_MASKS:
        _threads().unsafe_compute_mask_ptr(list(rows.items()), address, width, count)
        return
    for matcher, index in rows.items():
        matcher.unsafe_compute_mask_ptr(address + index * width, width)


class GrammarCompiler:
    """Safe on any thread. llguidance releases the GIL while it compiles."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        if not eos_token_ids:
            raise InvalidArgument("structured_outputs needs a model that has an end-of-sequence token")
        known = max(vocab_size, max(tokenizer.vocabulary().values()) + 1)
        self.mask_bytes, self.eos_token_ids = 4 * -(-known // 32), eos_token_ids
        try:
            self._tokenizer = self._library_tokenizer(tokenizer, known)
        except ValueError as error:
            raise InvalidArgument(f"structured_outputs does not support this tokenizer: {error}") from None

    def compile(self, structured_outputs: Mapping[str, Any], copies: int) -> Grammar:
        """`copies` is how many the request will make."""
        return Grammar(
            self.matcher(*checked_source(structured_outputs), copies), self.mask_bytes, self.eos_token_ids
        )

    def matcher(
        self,
        field: str,
        source: str,
        copies: int,
        trials: tuple[float, ...] = (CHEAP_SECONDS, grammar_trial.CPU_SECONDS),
    ) -> LLMatcher:
        """`trials` are the seconds that compiling it may take, in a process of its own, on each try."""
        if not any(_passes_trial(source, copies, seconds) for seconds in trials):
            raise InvalidArgument(
                f"{field} is too complex: it nests too deeply, or compiling it takes over "
                f"{grammar_trial.CPU_SECONDS} s or {grammar_trial.MEMORY_MIB} MiB"
            )
        limits = LLParserLimits(max_items_in_row=grammar_trial.MAX_PARSER_ITEMS, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        # The first mask is the dearest, and shows whether anything can match at all.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidArgument(f"{field} is not supported: {_reason(matcher)}")
        return matcher

    def _library_tokenizer(self, tokenizer: Tokenizer, size: int) -> LLTokenizer:
        return LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=sorted(self.eos_token_ids))


def is_costly(source: str, copies: int) -> bool:
    """Finds out quickly, by starting to compile it."""
    return not _passes_trial(source, copies, CHEAP_SECONDS)


def _passes_trial(source: str, copies: int, seconds: float) -> bool:
    verdicts = _verdicts(hashlib.sha256(source.encode()).digest(), copies)
    if seconds not in verdicts:
        verdicts[seconds] = _try(source, copies, seconds)
    return verdicts[seconds]


@functools.lru_cache(maxsize=256)
def _verdicts(digest: bytes, copies: int) -> dict[float, bool]:
    """By the seconds allowed. Only a digest is kept, since a source may have megabytes."""
    return {}


def _try(source: str, copies: int, seconds: float) -> bool:
    trial = subprocess.run(
        [sys.executable, "-P", "-S", grammar_trial.__file__, str(copies), str(seconds)],
        input=source.encode(),
        env=os.environ | {"PYTHONPATH": llguidance.__path__[0], "RUST_BACKTRACE": "0"},
        capture_output=True,
        check=False,
        # Out of the reach of Ctrl-C, which would be remembered as the grammar's fault.
        start_new_session=True,
    )
    if trial.returncode > 0:
        raise EngineError(f"could not try the grammar: {trial.stderr.decode(errors='replace')[-500:]}")
    return trial.returncode == 0


def checked_source(structured_outputs: Mapping[str, Any]) -> tuple[str, str]:
    """The field's name, and its grammar."""
    ((kind, spec),) = structured_outputs.items()
    field = f"structured_outputs.{kind}"
    if len(str(spec)) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidArgument(f"{field} may have at most {MAX_GRAMMAR_CHARACTERS} characters")
    try:
        if kind == "json":
            spec = json.dumps(schemas.enforceable(json.loads(spec, object_hook=check_optional_properties)))
        return field, _grammar_source(kind, spec)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{field} is not supported: {_first_line(str(error))}") from None


def check_optional_properties(schema: dict[str, Any]) -> dict[str, Any]:
    properties, required = schema.get("properties"), schema.get("required")
    if isinstance(properties, dict):
        optional = len(properties) - (len(required) if isinstance(required, list) else 0)
        if optional > MAX_OPTIONAL_PROPERTIES:
            raise ValueError(
                f"an object may have at most {MAX_OPTIONAL_PROPERTIES} optional properties, not {optional}"
            )
    return schema


def _grammar_source(kind: str, spec: Any) -> str:
    if kind == "regex":
        return LLMatcher.grammar_from_regex(spec)
    if kind == "choice":
        return LLMatcher.grammar_from_lark("start: " + " | ".join(map(literal, spec)))
    return LLMatcher.grammar_from_json_schema(
        spec if kind == "json" else '{"type": "object"}', overrides=JSON_OPTIONS
    )


def _reason(matcher: LLMatcher) -> str:
    error = matcher.get_error().replace("<non-verbose/>", "")
    if "Current row has" in error:
        return f"it has over {grammar_trial.MAX_PARSER_ITEMS} ways to go on from one point"
    return " ".join(error.split())[:500]


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:500]
