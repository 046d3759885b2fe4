"""A request, checked against the model and tokenised."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from upwell_engine.chat.messages import Chat, to_json
from upwell_engine.chat.outline import Outline
from upwell_engine.chat.reply import ReplyStream
from upwell_engine.errors import ContextLengthExceeded, InvalidArgument
from upwell_engine.generation.prompt_images import PlacedImage, place, written_out
from upwell_engine.guard.screen import Guard, Screen
from upwell_engine.images import Image
from upwell_engine.options import integer, refusal, text
from upwell_engine.request import Delta, Prompt, Request, SamplingParams
from upwell_engine.runtime.adapters import Adapter
from upwell_engine.sampling.logits_processor import LogitsProcessor
from upwell_engine.sampling.policy import Policy, draw_record
from upwell_engine.scheduler.sequence import Claim, Salt, Span
from upwell_engine.text.stream import TextStream
from upwell_engine.text.tokenizer import FAR, Tokenizer

if TYPE_CHECKING:
    from upwell_engine.chat.template import ChatTokenizer
    from upwell_engine.sampling.grammar import Grammar, GrammarCompiler
    from upwell_engine.sampling.grammar_reply import ReplyCompiler

# A priority is a head start in the queue, not a class, so whoever has waited long enough goes first.
SECONDS_PER_PRIORITY = 5.0
# A prompt that is only counted, or will be truncated, is read as if the context were at least this long.
LEAST_READING_CONTEXT = 65_536
# Enough for any marker that ends a generation prompt, in tokens of one byte.
PROMPT_END_TOKENS = 48


@dataclass(frozen=True)
class Job:
    id: str
    params: SamplingParams
    tokenizer: Tokenizer
    prompt: list[int]
    max_tokens: int
    stop_ids: frozenset[int]
    bad_phrases: list[list[int]]
    grammar: "Grammar | None"
    arrival: float
    guard: Guard | None = None
    outline: Outline | None = None
    """For a chat, whose replies are parsed."""
    adapter: Adapter | None = None
    images: tuple[PlacedImage, ...] = ()
    files: Sequence[Image] = ()
    """Of the images, until they are queued."""
    spans: tuple[Span, ...] = ()
    """Of the images, once they are encoded."""

    @property
    def salts(self) -> tuple[Salt, ...]:
        images = tuple(Salt(run.start, image.digest) for image in self.images for run in image.runs)
        return (Salt(0, self.adapter.digest.encode()), *images) if self.adapter else images

    @property
    def due(self) -> float:
        return self.arrival + self.params.priority * SECONDS_PER_PRIORITY

    @property
    def claim(self) -> Claim:
        if self.params.tenant is None or self.params.global_priority:
            return Claim(self.params.tenant, self.params.priority)
        # Several people may share a tenant, so its priorities order its queue and stop no running stream.
        return Claim(self.params.tenant, preempts_after=self.arrival)

    def policy(self, choice: int, candidates: int = 0) -> Policy:
        params, length = self.params, len(self.prompt)
        logits_processor = LogitsProcessor(
            params, length, self.stop_ids, self.bad_phrases, self.grammar and self.grammar.copy()
        )
        return Policy(
            draw=draw_record(params, choice),
            prompt_length=length,
            logits_processor=logits_processor or None,
            prompt_logprobs=params.prompt_logprobs,
            logprobs=params.logprobs,
            candidates=candidates,
        )

    def screen(self) -> Screen | None:
        return (
            None if self.guard is None else Screen(self.guard, self.params, self.stop_ids, self.text_stream())
        )

    def text_stream(self) -> TextStream:
        params = self.params
        options = self.tokenizer, params.stop, params.include_stop_str_in_output, params.skip_special_tokens
        return ReplyStream(self.outline, *options) if self.outline else TextStream(*options)


class RequestProcessor:
    """Makes jobs, on any thread."""

    def __init__(
        self,
        tokenizer: "ChatTokenizer",
        vocab_size: int,
        eos_token_ids: frozenset[int],
        context: int,
        limited_by: str,
        guard: Guard | None = None,
        sampling_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`limited_by` tells the user what sets `context`."""
        self.tokenizer, self._guard = tokenizer, guard
        self._sampling_defaults = sampling_defaults or {}
        self._vocab_size, self._context, self._limited_by = vocab_size, context, limited_by
        self._eos_token_ids = frozenset(token for token in eos_token_ids if 0 <= token < vocab_size)
        self._longest_token = max(map(len, tokenizer.vocabulary()))
        self._reply_grammars: ReplyCompiler | None = None
        self._grammars: GrammarCompiler | None = None
        self._grammars_lock = threading.Lock()

    def prepare(self, request: Request) -> Job:
        arrival, params = time.monotonic(), request.params.with_defaults(self._sampling_defaults)
        prompt = self.prompt_ids(request.prompt, params, request.images)
        files = request.prompt.images() if isinstance(request.prompt, Chat) else request.images
        room = self._context - len(prompt)
        self._check_ids("stop_token_ids", list(params.stop_token_ids))
        self._check_ids("logit_bias", list(params.logit_bias or ()))
        spellings = {spelling for word in params.bad_words for spelling in (word, " " + word.lstrip())}
        phrases = [
            self.tokenizer.encode(spelling, add_special_tokens=False) for spelling in sorted(spellings)
        ]
        outline = self._outline(request.prompt, prompt, params) if isinstance(request.prompt, Chat) else None
        return Job(
            id=request.id,
            params=params,
            tokenizer=self.tokenizer,
            prompt=prompt,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            stop_ids=frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos_token_ids),
            bad_phrases=[phrase for phrase in phrases if phrase and max(phrase) < self._vocab_size],
            grammar=self._grammar(request.prompt, params, outline),
            arrival=arrival,
            guard=self._guard,
            outline=outline,
            images=place(prompt, files, self.tokenizer.images) if files else (),
            files=files,
        )

    def tokenized(self, request: Request) -> Delta:
        """The whole answer to a request that is `tokenize_only`."""
        ids = self._encode(
            request.prompt, request.params, max(self._context, LEAST_READING_CONTEXT), request.images
        )
        return Delta(request.id, 0, "", self._check_ids("the prompt", ids), "length", last=True)

    def prompt_ids(self, prompt: Prompt, params: SamplingParams, images: Sequence[Image] = ()) -> list[int]:
        context = self._context
        reading = max(context, LEAST_READING_CONTEXT) if params.truncate_prompt_tokens else context
        ids = self._encode(prompt, params, reading, images)
        if not ids:
            problem = "empty once tokenised" if prompt else "empty"
            raise InvalidArgument(f"the prompt is {problem}; it must have at least 1 token")
        if len(ids) + (params.max_tokens != 0) > context:
            raise self._too_long(f"{len(ids)} tokens")
        return self._check_ids("the prompt", ids)

    def has_costly_grammar(self, request: Request) -> bool:
        # Imported late, here and below: the rest of the engine runs without llguidance.
        from upwell_engine.sampling import grammar, grammar_reply

        chat, params = request.prompt, request.params
        if isinstance(chat, Chat) and chat.functions:
            demands = grammar_reply.Demands.of(chat, params.structured_outputs)
            return demands.is_costly(self.tokenizer.prompts.format, params.n)
        return grammar.is_costly(grammar.checked_source(params.structured_outputs or {})[1], params.n)

    def _encode(
        self, prompt: Prompt, params: SamplingParams, context: int, images: Sequence[Image]
    ) -> list[int]:
        """Refuses what is far too long for `context`."""
        if isinstance(prompt, Chat):
            if (ids := prompt.token_ids or self.tokenizer.render(prompt, context)) is None:
                if prompt.images():
                    raise self._too_long(f"over {FAR * context} tokens with its images")
                size = len(to_json([*prompt.messages, *prompt.tools]).encode())
                limit = f"max_model_len ({self._context})"
                raise ContextLengthExceeded(f"messages and tools take {size} bytes, too many for {limit}")
            prompt = ids
        if not isinstance(prompt, str | list | tuple):
            raise refusal("the prompt", "a string or a list of token ids", prompt)
        if images:
            if (texts := self.tokenizer.images.texts(images, FAR * context)) is None:
                raise self._too_long(f"over {FAR * context} tokens with its images")
            prompt = written_out(prompt, images, texts, self.tokenizer, self.tokenizer.images)
        if isinstance(prompt, str):
            if len(prompt) > context * self._longest_token:
                raise self._too_long(f"{len(prompt)} characters")
            if self.tokenizer.is_far_too_long(text("the prompt", prompt), context):
                raise self._too_long(f"over {FAR * context} tokens")
            prompt = self.tokenizer.encode(prompt, params.add_special_tokens) if prompt else []
        if (kept := params.truncate_prompt_tokens) == -1:
            has_limit = params.max_tokens is not None and params.max_tokens < self._context
            kept = self._context - (params.max_tokens or 0 if has_limit else 1)
        return list(prompt[-kept:] if kept else prompt)

    def _outline(self, chat: Chat, prompt: list[int], params: SamplingParams) -> Outline:
        prompts = self.tokenizer.prompts
        ending = self.tokenizer.decode(prompt[-PROMPT_END_TOKENS:], skip_special_tokens=False)
        start = prompts.first_phase(chat, ending, chat.must_call or bool(params.structured_outputs))
        return Outline(prompts.format, chat.functions, start)

    def _too_long(self, size: str) -> InvalidArgument:
        return ContextLengthExceeded(
            f"the prompt has {size}, but the limit is {self._context} tokens ({self._limited_by}), "
            "and that includes at least one token of reply"
        )

    def _check_ids(self, field: str, ids: list[int]) -> list[int]:
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self._vocab_size:
            return ids
        check = integer(0, self._vocab_size - 1)
        return [check(f"each token id in {field}", token) for token in ids]

    def _grammar(self, chat: Prompt, params: SamplingParams, outline: Outline | None) -> "Grammar | None":
        is_forced = params.structured_outputs or (isinstance(chat, Chat) and chat.must_call)
        if is_forced and params.ignore_eos:
            other = "structured_outputs" if params.structured_outputs else "a forced tool call"
            raise InvalidArgument(f"ignore_eos cannot go with {other}, which ends at that token")
        if not is_forced and (
            params.ignore_eos or not (outline and outline.functions and self._eos_token_ids)
        ):
            return None
        from upwell_engine.sampling import grammar, grammar_reply

        model = self.tokenizer, self._vocab_size, self._eos_token_ids
        if isinstance(chat, Chat) and outline and (outline.functions or outline.format.thinks):
            with self._grammars_lock:
                self._reply_grammars = self._reply_grammars or grammar_reply.ReplyCompiler(
                    *model, outline.format
                )
            demands = grammar_reply.Demands.of(chat, params.structured_outputs)
            return self._reply_grammars.compile_reply(outline, demands, params.n)
        with self._grammars_lock:
            self._grammars = self._grammars or grammar.GrammarCompiler(*model)
        return self._grammars.compile(params.structured_outputs or {}, params.n)
