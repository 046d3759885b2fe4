"""What one request asks of the decoder. Names and defaults are vLLM's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from upwell_engine.errors import InvalidArgument
from upwell_engine.options import Options, boolean, integer, number, option, refusal, several, text

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_PHRASE_LENGTH = 256
MAX_BIASED_TOKENS = 1024
MAX_GRAMMAR_CHOICES = 1024
GRAMMAR_KINDS = ("json", "json_object", "regex", "choice")


def _phrase(name: str, value: Any) -> str:
    if not 0 < len(text(name, value)) <= MAX_PHRASE_LENGTH:
        raise refusal(name, f"made of strings of 1 to {MAX_PHRASE_LENGTH} characters", value)
    return str(value)


def _json_object(name: str, value: Any) -> Mapping[Any, Any]:
    """An object, or a string that holds one: Triton's request parameters cannot nest."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{name} is not valid JSON: {error}") from None
    if not isinstance(parsed, Mapping):
        raise refusal(name, "a JSON object", value)
    return parsed


def _logit_bias(name: str, value: Any) -> dict[int, float] | None:
    biases = _json_object(name, value)
    if len(biases) > MAX_BIASED_TOKENS:
        raise InvalidArgument(f"{name} may hold at most {MAX_BIASED_TOKENS} tokens, not {len(biases)}")
    token, bias = integer(0), number(-100, 100)
    return {token(f"a key of {name}", k): bias(f"a value of {name}", v) for k, v in biases.items()} or None


def _structured_outputs(name: str, value: Any) -> dict[str, Any]:
    # vLLM's clients serialise their whole object, unset fields included.
    given = {key: item for key, item in _json_object(name, value).items() if item not in (None, False)}
    if len(given) != 1 or next(iter(given)) not in GRAMMAR_KINDS:
        raise refusal(name, f"an object with exactly one of the keys {', '.join(GRAMMAR_KINDS)}", list(given))
    ((kind, spec),) = given.items()
    field = f"{name}.{kind}"
    if kind == "json":
        # As text, a schema crosses any wire with its key order and its large numbers intact.
        try:
            return {kind: json.dumps(dict(_json_object(field, spec)), allow_nan=False)}
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidArgument(f"{field} must be a JSON schema: {error}") from None
    if kind == "choice":
        if not spec:
            raise refusal(field, "a list of at least one string", spec)
        return {kind: several(text, MAX_GRAMMAR_CHOICES)(field, spec)}
    if kind == "json_object" and not boolean(field, spec):
        raise refusal(field, "true", spec)
    return {kind: text(field, spec) if kind == "regex" else True}


def _early_stopping(name: str, value: Any) -> bool | str:
    return "never" if value == "never" else boolean(name, value)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Options):
    """How to generate. docs/models.md describes each field."""

    max_tokens: int | None = option(16, integer(0), nullable=True)
    min_tokens: int = option(0, integer(0))
    n: int = option(1, integer(1, MAX_CHOICES))
    temperature: float = option(1.0, number(0, 1000))
    top_k: int = option(0, integer(-1))
    top_p: float = option(1.0, number(0, 1, above=True))
    min_p: float = option(0.0, number(0, 1))
    repetition_penalty: float = option(1.0, number(0.01, 100))
    presence_penalty: float = option(0.0, number(-2, 2))
    frequency_penalty: float = option(0.0, number(-2, 2))
    seed: int | None = option(None, integer(-(2**63), 2**64 - 1))
    stop: str | Sequence[str] = option((), several(_phrase, 64))
    stop_token_ids: Sequence[int] = option((), several(integer(0), 256))
    ignore_eos: bool = option(False, boolean)
    include_stop_str_in_output: bool = option(False, boolean)
    skip_special_tokens: bool = option(True, boolean)
    logprobs: int | None = option(None, integer(0, MAX_LOGPROBS))
    prompt_logprobs: int | None = option(None, integer(0, MAX_LOGPROBS))
    logit_bias: Mapping[int, float] | None = option(None, _logit_bias)
    bad_words: str | Sequence[str] = option((), several(_phrase, 256))
    structured_outputs: Mapping[str, Any] | None = option(None, _structured_outputs)
    num_beams: int = option(1, integer(1, MAX_CHOICES))
    length_penalty: float = option(1.0, number(-10, 10))
    early_stopping: bool | str = option(False, _early_stopping)
    priority: int = option(0, integer(-1000, 1000))
    tenant: str | None = option(None, _phrase)
    global_priority: bool = option(False, boolean)
    timeout: float | None = option(None, number(0, 86400, above=True))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise InvalidArgument("max_tokens must be at least 1, unless prompt_logprobs is set")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if 1 < self.num_beams < self.n:
            raise refusal("n", f"at most num_beams ({self.num_beams})", self.n)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Also takes `best_of` and `use_beam_search`, which older vLLM clients send."""
        current = dict(values)
        best_of, use_beams = current.pop("best_of", None), current.pop("use_beam_search", None)
        choices = integer(1, MAX_CHOICES)
        n = 1 if current.get("n") is None else choices("n", current["n"])
        width = n if best_of is None else choices("best_of", best_of)
        if use_beams is not None and boolean("use_beam_search", use_beams):
            current.setdefault("num_beams", width)
        elif width != n:
            raise refusal("best_of", f"equal to n ({n}) unless use_beam_search is set", best_of)
        return super().from_dict(current)
