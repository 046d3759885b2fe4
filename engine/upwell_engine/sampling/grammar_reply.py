"""The grammar of a chat reply. It leaves reasoning and plain text free, and holds calls and typed answers."""

import functools
import json
from codecs import utf_8_decode
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from upwell_engine.chat import schemas
from upwell_engine.chat.formats import Format
from upwell_engine.chat.messages import Chat
from upwell_engine.chat.outline import Outline, Phase
from upwell_engine.chat.reply import marker_tokens
from upwell_engine.errors import InvalidArgument
from upwell_engine.sampling import grammar
from upwell_engine.sampling.grammar import Grammar, GrammarCompiler
from upwell_engine.sampling.grammar_calls import MOST_SPACE, reply_grammar
from upwell_engine.text.tokenizer import Tokenizer

MAX_TOOLS_CHARACTERS = 4 * grammar.MAX_GRAMMAR_CHARACTERS
"""Of all the tools' schemas, without their descriptions."""
MOST_TRIALS = 256
"""To find the schemas that cannot be compiled. It is enough for any 128 tools."""


@dataclass(frozen=True)
class Demands:
    """What a request asks of its replies. An agent asks the same on every turn, so it is a cache's key."""

    tools: str
    """JSON: each one's parameters, by name."""
    several: bool
    must_call: bool
    answer: str | None
    """The typed answer's grammar."""

    @classmethod
    def of(cls, chat: Chat, structured_outputs: Mapping[str, Any] | None) -> "Demands":
        tools = json.dumps({each["name"]: each.get("parameters") for each in chat.functions})
        answer = grammar.checked_source(structured_outputs)[1] if structured_outputs else None
        several = chat.parallel_tool_calls and chat.tool_choice in ("auto", "required")
        return cls(tools, several, chat.must_call, None if chat.must_call else answer)

    @property
    def forced(self) -> bool:
        """Plain text will not do."""
        return self.must_call or self.answer is not None

    def parameters(self) -> dict[str, schemas.Schema]:
        return {name: schemas.for_arguments(each) for name, each in json.loads(self.tools).items()}

    def is_costly(self, format: Format, copies: int) -> bool:
        try:
            return grammar.is_costly(self.source(format, self.parameters()), copies)
        except InvalidArgument:
            return True  # Each tool will then be tried alone.

    def source(self, format: Format, tools: dict[str, schemas.Schema]) -> str:
        try:
            if len(spelled := json.dumps(tools)) > MAX_TOOLS_CHARACTERS:
                raise ValueError(f"their schemas may have at most {MAX_TOOLS_CHARACTERS} characters")
            json.loads(spelled, object_hook=grammar.check_optional_properties)
            lark = reply_grammar(format, tools, self.several, self.answer is not None, self.forced)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:  # A schema can be any JSON.
            raise InvalidArgument(f"tools is not supported: {error}", "tools") from None
        listed = [{"lark_grammar": lark}]
        if self.answer is not None:
            answer = (
                json.loads(self.answer)["grammars"][0]
                if self.answer[0] == "{"
                else {"lark_grammar": self.answer}
            )
            listed.append(answer | {"name": "answer"})
        return json.dumps({"grammars": listed})


class _State(NamedTuple):
    phase: Phase
    unread: str = ""
    half_character: bytes = b""
    fed: bytes | None = None
    """What the matcher has been given. None while the model is free."""


class ReplyGrammar(Grammar):
    """Follows the outline until the matcher takes over for good, which `Phase.CALLS` stands for."""

    def __init__(
        self, compiler: "ReplyCompiler", matcher: LLMatcher, outline: Outline, demands: Demands
    ) -> None:
        super().__init__(matcher, compiler.mask_bytes, compiler.eos_token_ids)
        self._compiler, self._outline, self._demands = compiler, outline, demands
        self.field = "tools" if demands.answer is None else self.field
        format, first = outline.format, _State(outline.start)
        if demands.forced and first.phase is Phase.OPENING:
            first = _State(Phase.OPENING, fed=b"")
        elif demands.forced and first.phase is not Phase.REASONING:
            header = format.answer_opens[0] if format.answer_opens and not demands.must_call else ""
            behind = format.reasoning[1] + "\n" * MOST_SPACE + header if format.thinks else ""
            first = _State(Phase.CALLS, fed=behind.encode())
        self._states = [first]
        """Before each token, up to the first that only the matcher reads."""
        self._load(first)

    def copy(self) -> "ReplyGrammar":
        return ReplyGrammar(self._compiler, self._matcher.deep_copy(), self._outline, self._demands)

    def _free_mask(self) -> NDArray[np.uint8] | int | None:
        if self._states[-1].fed is not None:
            return None
        return self._compiler.all_but_the_end if self._demands.forced else 255

    def _consume(self, tokens: list[int]) -> int:
        for taken, token in enumerate(tokens):
            if (last := self._states[-1]).phase is Phase.CALLS:
                return taken + super()._consume(tokens[taken:])
            state = self._after(last, self._compiler.tokenizer.token_bytes(token))
            if not self._load(state):
                if self._demands.forced:
                    self._load(last)
                    return taken
                # The trigger's last token ran on as no call does, so the model is only speaking of it.
                state = _State(Phase.TEXT, "", state.half_character)
            self._states.append(state)
        return len(tokens)

    def _rollback(self, count: int) -> None:
        kept = len(self._consumed) - count
        if kept >= len(self._states) - 1:
            super()._rollback(count)
        else:
            del self._states[kept + 1 :]
            self._load(self._states[-1])

    def _after(self, state: _State, data: bytes) -> _State:
        fed = None if state.fed is None else state.fed + data
        data = state.half_character + data
        text, used = utf_8_decode(data, "replace", False)
        phase, unread, half, before = state.phase, state.unread + text, data[used:], None
        while unread and before != (before := (phase, unread)):
            phase, _, unread = self._outline.step(phase, unread)
            if phase is Phase.REASONING:
                fed = None
            elif self._demands.forced and phase is not Phase.OPENING:
                closing = self._outline.format.reasoning[1]
                return _State(Phase.CALLS, fed=fed or (closing + unread).encode() + half)
            elif phase is Phase.CALLS:
                return _State(phase, "", half, unread.encode() + half)
        return _State(phase, unread, half, fed)

    def _load(self, state: _State) -> bool:
        """Whether the matcher takes what the state has for it."""
        if state.fed is None:
            return True
        self._matcher.reset()
        tokens = self._compiler.spell(state.fed)
        return not tokens or self._matcher.try_consume_tokens(tokens) == len(tokens)


class ReplyCompiler(GrammarCompiler):
    """To its grammars, a format's markers and the tokens that are not special are all just text."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int], format: Format
    ) -> None:
        self.tokenizer, self._format = tokenizer, format
        super().__init__(tokenizer, vocab_size, eos_token_ids)
        allowed = np.ones(8 * self.mask_bytes, bool)
        allowed[list(eos_token_ids)] = False
        self.all_but_the_end = np.packbits(allowed, bitorder="little")
        self._compiled = functools.lru_cache(maxsize=16)(self._compile)

    def compile_reply(self, outline: Outline, demands: Demands, copies: int) -> ReplyGrammar:
        return ReplyGrammar(self, self._compiled(demands, copies).deep_copy(), outline, demands)

    def spell(self, data: bytes) -> list[int]:
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]

    def _library_tokenizer(self, tokenizer: Tokenizer, size: int) -> LLTokenizer:
        special = (
            tokenizer.special_tokens.keys() - marker_tokens(tokenizer, self._format) | self.eos_token_ids
        )
        pieces = [tokenizer.token_bytes(token) for token in range(size)]
        self._byte_tokens = {
            each[0]: token for token, each in enumerate(pieces) if len(each) == 1 and token not in special
        }
        ends = sorted(self.eos_token_ids)
        vocabulary = _Vocabulary(tokens=pieces, special_token_ids=sorted(special), eos_token_id=ends[0])
        vocabulary.bos_token_id, vocabulary.spell = None, self.spell
        return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)

    def _compile(self, demands: Demands, copies: int) -> LLMatcher:
        tools = demands.parameters()
        field = "tools" if tools else "structured_outputs"
        try:
            return self.matcher(field, demands.source(self._format, tools), copies)
        except InvalidArgument:
            if not tools or demands.must_call:
                raise
        if demands.answer is not None:
            self.matcher("structured_outputs", demands.answer, copies)
        # An agent offers dozens of tools that it has not written. One odd schema must not cost it the rest.
        odd = {name: schemas.shallow(tools[name]) for name in self._uncompilable(tools)}
        return self.matcher(field, demands.source(self._format, tools | odd), copies)

    def _uncompilable(self, tools: dict[str, schemas.Schema]) -> list[str]:
        """By halves, since each trial starts a process."""
        odd, pending = list[str](), [list(tools)]
        for _ in range(MOST_TRIALS):
            names = pending.pop()
            try:
                source = Demands("", False, True, None).source(self._format, {n: tools[n] for n in names})
                self.matcher("tools", source, 1, (grammar.CHEAP_SECONDS,))
            except InvalidArgument:
                if half := len(names) // 2:
                    pending += names[:half], names[half:]
                else:
                    odd += names
            if not pending:
                return odd
        raise InvalidArgument(
            f"tools has too many schemas that cannot be compiled: {', '.join(odd[:3])}", "tools"
        )


class _Vocabulary(SimpleNamespace):
    def __call__(self, data: bytes) -> Any:
        return self.spell(data)
