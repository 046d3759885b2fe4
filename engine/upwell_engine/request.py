"""What goes into the engine and what comes out, from any API. It imports no torch."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from upwell_engine.chat.messages import Chat, Events, ToolCall
from upwell_engine.errors import InvalidArgument
from upwell_engine.images import Image, read_images
from upwell_engine.options import (
    Options,
    boolean,
    integer,
    json_object,
    number,
    option,
    refusal,
    schema_of,
    several,
    takes,
    text,
)

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_PHRASE_LENGTH = 256
MAX_BIASED_TOKENS = 1024
MAX_GRAMMAR_CHOICES = 1024
GRAMMAR_KINDS = ("json", "json_object", "regex", "choice")
NEUTRAL_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
"""The parameters that a checkpoint may have defaults for, at the values that hold where it has none."""
_bias = number(-100, 100)


@takes(type="string", minLength=1, maxLength=MAX_PHRASE_LENGTH)
def _phrase(name: str, value: Any) -> str:
    if not 0 < len(text(name, value)) <= MAX_PHRASE_LENGTH:
        raise refusal(name, f"made of strings of 1 to {MAX_PHRASE_LENGTH} characters", value)
    return str(value)


@takes(
    type="object",
    maxProperties=MAX_BIASED_TOKENS,
    propertyNames={"pattern": "^[0-9]{1,10}$"},
    additionalProperties=schema_of(_bias),
)
def _logit_bias(name: str, value: Any) -> dict[int, float] | None:
    biases = json_object(name, value)
    if len(biases) > MAX_BIASED_TOKENS:
        raise InvalidArgument(f"{name} may hold at most {MAX_BIASED_TOKENS} tokens, not {len(biases)}")
    token = integer(0)
    return {token(f"a key of {name}", k): _bias(f"a value of {name}", v) for k, v in biases.items()} or None


@takes(type="object")
def _structured_outputs(name: str, value: Any) -> dict[str, Any]:
    # vLLM's clients serialise their whole object, unset fields included.
    given = {key: item for key, item in json_object(name, value).items() if item not in (None, False)}
    if len(given) != 1 or next(iter(given)) not in GRAMMAR_KINDS:
        raise refusal(name, f"an object with exactly one of the keys {', '.join(GRAMMAR_KINDS)}", list(given))
    ((kind, spec),) = given.items()
    place = f"{name}.{kind}"
    if kind == "json":
        # As text, a schema crosses any wire with its key order and its large numbers intact.
        try:
            return {kind: json.dumps(json_object(place, spec), allow_nan=False)}
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidArgument(f"{place} must be a JSON schema: {error}") from None
    if kind == "choice":
        if not spec:
            raise refusal(place, "a list of at least one string", spec)
        return {kind: several(text, MAX_GRAMMAR_CHOICES)(place, spec)}
    if kind == "json_object" and not boolean(place, spec):
        raise refusal(place, "true", spec)
    return {kind: text(place, spec) if kind == "regex" else True}


@takes(enum=[True, False, "never"])
def _early_stopping(name: str, value: Any) -> bool | str:
    return "never" if value == "never" else boolean(name, value)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Options):
    """How to generate. Names and defaults are vLLM's. In NEUTRAL_SAMPLING, None is the checkpoint's."""

    max_tokens: int | None = option(16, integer(0), "Most tokens for each choice.", nullable=True)
    min_tokens: int = option(0, integer(0), "No end token or stop string counts before this many.")
    n: int = option(1, integer(1, MAX_CHOICES), "Choices to return.")
    temperature: float | None = option(None, number(0, 1000), "0 is greedy.")
    top_k: int | None = option(None, integer(-1), "Keep this many tokens. 0 and -1 keep all.")
    top_p: float | None = option(
        None, number(0, 1, above=True), "Keep the likeliest tokens up to this total."
    )
    min_p: float | None = option(None, number(0, 1), "Drop tokens under this share of the likeliest one.")
    typical_p: float = option(1.0, number(0, 1, above=True), "Keep the most typical tokens up to this total.")
    repetition_penalty: float | None = option(None, number(0.01, 100), "Scales down tokens seen so far.")
    presence_penalty: float = option(0.0, number(-2, 2), "Subtracted from tokens in the output.")
    frequency_penalty: float = option(0.0, number(-2, 2), "Subtracted for each use in the output.")
    seed: int | None = option(None, integer(-(2**63), 2**64 - 1), "Makes sampling repeatable.")
    stop: str | Sequence[str] = option((), several(_phrase, 64), "Ends at the first match in the text.")
    stop_token_ids: Sequence[int] = option((), several(integer(0), 256), "More end tokens.")
    ignore_eos: bool = option(False, boolean, "Run past the checkpoint's end tokens.")
    include_stop_str_in_output: bool = option(False, boolean, "Keep the stop string in the text.")
    skip_special_tokens: bool = option(True, boolean, "Leave special tokens out of the text.")
    logprobs: int | None = option(None, integer(0, MAX_LOGPROBS), "Score each token, and this many rivals.")
    prompt_logprobs: int | None = option(None, integer(0, MAX_LOGPROBS), "Logprobs for the prompt.")
    logit_bias: Mapping[int, float] | None = option(None, _logit_bias, "Added to logits, by token id.")
    bad_words: str | Sequence[str] = option((), several(_phrase, 256), "Never generated.")
    structured_outputs: Mapping[str, Any] | None = option(
        None, _structured_outputs, f"A grammar to follow: one of the keys {', '.join(GRAMMAR_KINDS)}."
    )
    truncate_prompt_tokens: int | None = option(
        None, integer(-1), "Keep this many of the prompt's last tokens. -1 keeps what fits."
    )
    add_special_tokens: bool = option(True, boolean, "Let the tokenizer add its own to a text prompt.")
    num_beams: int = option(1, integer(1, MAX_CHOICES), "The width of beam search.")
    length_penalty: float = option(1.0, number(-10, 10), "The power of a beam's length in its score.")
    early_stopping: bool | str = option(False, _early_stopping, "When beam search ends, as in transformers.")
    lora_name: str | None = option(None, _phrase, "The LoRA adapter that answers.")
    priority: int = option(0, integer(-1000, 1000), "Lower goes first.")
    tenant: str | None = option(None, _phrase, "Whose request it is, for fair sharing.")
    global_priority: bool = option(False, boolean, "Counts priority against other tenants too.")
    timeout: float | None = option(None, number(0, 86400, above=True), "Seconds until it fails.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise InvalidArgument("max_tokens must be at least 1, unless prompt_logprobs is set")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.truncate_prompt_tokens == 0:
            raise refusal("truncate_prompt_tokens", "-1, or at least 1", 0)
        if 1 < self.num_beams < self.n:
            raise refusal("n", f"at most num_beams ({self.num_beams})", self.n)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset) if unset else self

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


Prompt = str | list[int] | Chat


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass(slots=True)
class Request:
    """Its parts check themselves when they are built, and it checks that they go together."""

    id: str
    prompt: Prompt
    params: SamplingParams
    echo: bool = False
    """Each choice's answer will repeat the prompt."""
    tokenize_only: bool = False
    """The answer's token ids are the prompt's, and nothing is generated."""
    images: Sequence[Image] = ()
    """Of a text prompt, which holds the model's placeholders for them."""

    def __post_init__(self) -> None:
        if isinstance(self.prompt, Chat) and self.prompt.must_call and self.params.stop_token_ids:
            problem = "cannot go with a forced tool call, which it could cut short"
            raise InvalidArgument(f"stop_token_ids {problem}", "stop_token_ids")
        if self.images:
            if isinstance(self.prompt, Chat):
                raise InvalidArgument("a chat's images go in its messages, as image_url parts", "images")
            self.images = read_images("images", self.images)
        if self.tokenize_only and self.params.n > 1:
            raise refusal("n", "1 with tokenize_only", self.params.n)


@dataclass(slots=True)
class Logprob:
    """One token's log-probability under the model, before any penalty, temperature or filter."""

    token_id: int
    logprob: float
    rank: int
    token_bytes: bytes

    @property
    def decoded_token(self) -> str:
        return self.token_bytes.decode(errors="replace")


Logprobs = list[Logprob]
"""One position: the token that stands there, then the most likely others in rank order."""


@dataclass(slots=True)
class Delta:
    """What one choice of a request gained since its previous delta."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    """Set on a choice's last delta: `stop`, `length`, `tool_calls` or `content_filter`."""
    last: bool = False
    """No delta of this request follows."""
    logprobs: list[Logprobs] | None = None
    cumulative_logprob: float | None = None
    score: float | None = None
    """A beam's cumulative logprob after the length penalty."""
    prompt_logprobs: list[Logprobs | None] | None = None
    """On the request's first delta only. The prompt's first token has none."""
    num_cached_tokens: int = 0
    """Of the prompt, on the request's first delta only."""
    events: Events | None = None
    stop_reason: str | None = None
    """The stop string that ended the choice."""


@dataclass(slots=True)
class Failure:
    """Ends a request that the engine had accepted. `code` is an EngineError's."""

    request_id: str
    code: str
    message: str


@dataclass
class Completion:
    """What one choice's deltas add up to."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[Logprobs] | None = None
    cumulative_logprob: float | None = None
    score: float | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str = ""
    num_reasoning_tokens: int = 0
    stop_reason: str | None = None

    def add(self, delta: Delta) -> None:
        self.finish_reason, self.stop_reason, self.score = delta.finish_reason, delta.stop_reason, delta.score
        self.text += delta.text
        if events := delta.events:
            self.reasoning += events.reasoning
            self.num_reasoning_tokens += events.num_reasoning_tokens
            for piece in events.tool_calls:
                if piece.name is None and self.tool_calls:
                    self.tool_calls[-1].arguments += piece.arguments
                else:
                    self.tool_calls.append(replace(piece))
        self.token_ids += delta.token_ids
        if delta.cumulative_logprob is not None:
            self.cumulative_logprob = delta.cumulative_logprob
        if delta.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += delta.logprobs


@dataclass
class Result:
    """What a request's deltas add up to."""

    prompt: Prompt
    outputs: list[Completion]
    """One for each of the `n` choices. Beams come best first."""
    num_prompt_tokens: int = 0
    prompt_logprobs: list[Logprobs | None] | None = None
    num_cached_tokens: int = field(default=0, compare=False)
    done: bool = field(default=False, repr=False)

    @staticmethod
    def of(request: Request) -> "Result":
        return Result(request.prompt, [Completion() for _ in range(request.params.n)])

    @property
    def text(self) -> str:
        return self.outputs[0].text

    def add(self, delta: Delta) -> None:
        self.outputs[delta.index].add(delta)
        self.prompt_logprobs = self.prompt_logprobs or delta.prompt_logprobs
        self.num_cached_tokens += delta.num_cached_tokens
        self.done = delta.last
