"""What a chat template can do, learnt by rendering samples, and how any request is put to it."""

import functools
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from upwell_engine.chat import formats, history
from upwell_engine.chat.formats import SAMPLE_ARGUMENTS, SAMPLE_ID, SAMPLE_NAME, Calls, Format
from upwell_engine.chat.messages import ROLES, Chat, Message, Tool, text_of, to_json
from upwell_engine.chat.outline import Phase
from upwell_engine.errors import InvalidArgument

IMAGE = secrets.token_hex(12)
"""Stands for an image in a content, so that a history is reshaped as text. No caller can know it."""
_QUESTION = {"role": "user", "content": "sample_question"}
_ANSWER = {"role": "assistant", "content": "sample_answer"}
_PARAMETERS = {"type": "object", "properties": {"key_a": {"type": "string", "description": "A key."}}}
_TOOL = {
    "type": "function",
    "function": {"name": "sample_tool", "description": "f", "parameters": _PARAMETERS},
}

Attempt = tuple[list[Message], list[Tool], dict[str, Any]]
"""Messages, tools and the template's other arguments."""


class Prompts:
    def __init__(
        self,
        render: Callable[..., str],
        template: str,
        response_template: Mapping[str, Any] | None,
        added_tokens: Collection[str],
        end_tokens: Collection[str],
    ) -> None:
        """`render` is transformers' `apply_chat_template`, for text."""
        self._render = render
        # Some templates of vision models skip a content that is not a list of parts.
        self._wants_parts = False
        self._wants_parts = _QUESTION["content"] not in (self._sample([], [], whole=True) or "")
        self._wants_parts &= _QUESTION["content"] in (self._sample([], [], whole=True) or "")
        self._shows_role = functools.lru_cache(maxsize=32)(self._renders_role)
        self._shows_tools = "sample_tool" in (self._sample([], [_TOOL], whole=True) or "")
        # DeepSeek's templates join the arguments to their own text.
        self._text_arguments = False
        self._text_arguments = self._sample_calls(1) is None
        one = self._sample_calls(1)
        self._shows_calls = SAMPLE_NAME in (one or "")
        self._short_ids = self._shows_calls and self._sample_calls(1, "call_with_a_long_id") is None

        shown = [pair for pair in formats.REASONING if any(marker in template for marker in pair)]
        known = shown or [pair for pair in formats.REASONING if pair[1] in added_tokens]
        format = Format(reasoning=known[0], thinks=bool(shown)) if known else Format()
        calls: Calls | None
        if "<|channel|>" in template and "<|message|>" in template:
            format, calls = formats.HARMONY, formats.HARMONY.calls
        else:
            calls = self._own_calls(format) if self._shows_calls else None
            format = replace(format, calls=calls or format.calls)
        declared = formats.with_response_template(format, response_template or {})
        self._knows_calls = not self._shows_calls or calls is not None or declared.calls != format.calls
        self.format = formats.for_vocabulary(declared, added_tokens, end_tokens)
        tags = formats.tags_in(self._sample([_ANSWER, _QUESTION], [], whole=True) or "")
        self.turn_markers = tags.intersection(added_tokens) - formats.tags_in("".join(self.format.literals()))
        """The tokens that set turns apart. DeepSeek's are not special."""
        has_tools = self._shows_tools or self._shows_calls
        self.capabilities = ["tools"] * has_tools + ["thinking"] * self.format.thinks

    def attempts(self, chat: Chat) -> Iterator[Attempt]:
        """Many templates pass over tools, calls or a role in silence. Those get them as text."""
        calls, tools = self.format.calls, chat.tools
        messages = history.with_calls_completed(chat.messages, self._short_ids, self._text_arguments)
        for role in {message["role"] for message in messages}.difference(ROLES):
            if not self._shows_role(role):
                raise InvalidArgument(
                    f"the chat template has no role {role[:40]!r}; use one of {', '.join(ROLES)}"
                )
        # A syntax that no grammar can be written for gives way to Hermes'.
        is_native = self._knows_calls or not chat.functions
        if not (self._shows_calls and is_native):
            messages = history.with_calls_as_text(messages, calls)
        elif not calls.between:
            messages = history.with_single_calls(messages)
        for role, start in (("system", 1), ("tool", 0)):
            is_used = any(each["role"] == role for each in messages[start:])
            if is_used and not (self._shows_role(role) and (is_native or role != "tool")):
                messages = history.as_users(history.merged(messages), role, start)
        if tools and not (self._shows_tools and is_native):
            messages, tools = history.with_instructions(messages, tools, calls), []
        options = chat.template_arguments()
        # A template may know other levels of effort than OpenAI's, and refuse the rest.
        effortless = {key: value for key, value in options.items() if key != "reasoning_effort"}
        has_images = any(IMAGE in message["content"] for message in messages)
        for plainer, shown in history.fallbacks(messages, tools, calls):
            # Where a template has no place for an image, such as in a tool's result, it goes in as text.
            for as_part in (True, False) if has_images else (False,):
                yield self._with_parts(plainer, as_part), shown, options
                if chat.reasoning_effort:
                    yield self._with_parts(plainer, as_part), shown, effortless

    def first_phase(self, chat: Chat, prompt_end: str, forced: bool) -> Phase:
        """A template may open the reasoning itself, or close it. `forced` is for a grammar from the start."""
        format, (opening, closing) = self.format, self.format.reasoning
        begun = text_of(chat.messages[-1]) if chat.continue_final_message else ""
        if format.thinks and (
            prompt_end.rstrip().endswith(opening) or begun.rfind(opening) > begun.rfind(closing)
        ):
            return Phase.REASONING
        may_think = format.thinks and chat.template_arguments().get("enable_thinking") is not False
        is_over = prompt_end.rstrip().endswith(closing) or (forced and not may_think)
        return Phase.TEXT if begun or (is_over and not format.answer_opens) else Phase.OPENING

    def _with_parts(self, messages: list[Message], images: bool = False) -> list[Message]:
        def shown(content: str) -> Any:
            if images and IMAGE in content:
                pieces = filter(None, re.split(f"({IMAGE})", content))
                return [{"type": "image"} if x == IMAGE else {"type": "text", "text": x} for x in pieces]
            return [{"type": "text", "text": content}] if self._wants_parts else content

        if not (images or self._wants_parts):
            return messages
        return [each | {"content": shown(each["content"])} for each in messages]

    def _own_calls(self, format: Format) -> Calls | None:
        answer = self._sample([_ANSWER], [_TOOL]) or ""
        spelled = [formats.difference(self._sample_calls(count) or "", answer) for count in (1, 2)]
        return formats.read_calls(*(each.rpartition(format.reasoning[1])[2] for each in spelled))

    def _sample_calls(self, count: int, id: str = SAMPLE_ID) -> str | None:
        return self._sample([self._calling(count, id)], [_TOOL])

    def _calling(self, count: int, id: str = SAMPLE_ID) -> Message:
        arguments = to_json(SAMPLE_ARGUMENTS) if self._text_arguments else SAMPLE_ARGUMENTS
        call = {"id": id, "type": "function", "function": {"name": SAMPLE_NAME, "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call] * count}

    def _renders_role(self, role: str) -> bool:
        before = self._calling(1) if self._shows_calls and role != "system" else _ANSWER
        message = {"role": role, "content": "sample_text", "name": SAMPLE_NAME, "tool_call_id": SAMPLE_ID}
        return "sample_text" in (self._sample([before, message], [_TOOL], whole=True) or "")

    def _sample(self, messages: list[Message], tools: list[Tool], whole: bool = False) -> str | None:
        """What the template writes after a question. None if it refuses."""
        try:
            text = self._render(self._with_parts([_QUESTION, *messages]), tools=tools)
        except Exception:  # A template can fail in any way, and some do so on purpose.
            return None
        return text if whole else text.rpartition(_QUESTION["content"])[2]
