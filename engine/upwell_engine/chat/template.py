"""A checkpoint's tokenizer together with its chat template."""

import functools
import inspect
import json
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from upwell_engine.chat.messages import Chat, Message, Tool, image_urls, text_of, to_json
from upwell_engine.chat.placeholders import ImageTexts
from upwell_engine.chat.prompts import IMAGE, Prompts
from upwell_engine.errors import InvalidArgument, LoadError
from upwell_engine.options import text
from upwell_engine.text.pretrained import load_tokenizer
from upwell_engine.text.tokenizer import FAR, MAX_BYTES_PER_TOKEN, Tokenizer

# Given to the template as a variable, any of these would steer transformers instead, or replace the template.
# Half a token as `eos_token` would join the end of a message, and make a whole one.
_RESERVED = {"messages", "conversations", "self"}.union(
    inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
) - {"documents"}


class ChatTokenizer(Tokenizer):
    def __init__(
        self,
        folder: Path,
        chat_template: str | None = None,
        loaded: Any = None,
        trust_remote_code: bool = False,
    ) -> None:
        """`loaded` is a tokenizer of transformers, to use in place of the folder's."""
        try:
            self._full = load_tokenizer(folder, trust_remote_code) if loaded is None else loaded
            backend = self._full.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise many kinds.
            raise LoadError(
                f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}"
            ) from None
        super().__init__(backend)
        # Given no files at all, transformers builds a tokenizer that knows only the special tokens.
        if backend.get_vocab_size() <= len(self.special_tokens):
            raise LoadError(f"{folder} has no tokenizer files, such as tokenizer.json")
        if chat_template is not None:
            self._full.chat_template = _read_template(chat_template)
        self.chat_template = self._full.chat_template
        self.eos_token_ids: set[int] = {self._full.eos_token_id} - {None}
        self.images = ImageTexts()

    @functools.cached_property
    def prompts(self) -> Prompts:
        return Prompts(
            functools.partial(self._full.apply_chat_template, tokenize=False),
            str(self.chat_template or ""),
            getattr(self._full, "response_template", None),
            self._full.get_added_vocab(),
            [self.special_tokens[token] for token in self.eos_token_ids & self.special_tokens.keys()],
        )

    def render(self, chat: Chat, context: int) -> list[int] | None:
        """None if it is too large to be worth tokenising."""
        if taken := sorted(_RESERVED.intersection(chat.chat_template_kwargs)):
            raise InvalidArgument(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
        texts: list[str] | None = []
        if any(image_urls(chat.messages)):
            if (texts := self._image_texts(chat, context)) is None:
                return None
            chat = chat.with_messages([each | {"content": text_of(each, IMAGE)} for each in chat.messages])
        # Bytes also bound what a conversation stores in fields that the template skips.
        spelled = to_json([chat.messages, chat.tools, chat.chat_template_kwargs])
        if len(spelled.encode()) > context * MAX_BYTES_PER_TOKEN or self.is_far_too_long(spelled, context):
            return None
        refusals = []
        for attempt in self.prompts.attempts(chat):
            try:
                return self.encode_chat(*attempt, texts or ())
            except InvalidArgument as error:
                refusals.append(error)
        raise refusals[0]

    def _image_texts(self, chat: Chat, context: int) -> list[str] | None:
        try:
            images = chat.images()
        except InvalidArgument:  # Each turn of a conversation has passed, but together they are too many.
            return None
        return self.images.texts(images, FAR * context)

    def encode_chat(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        options: dict[str, Any] | None = None,
        image_texts: Sequence[str] = (),
    ) -> list[int]:
        """The prompt for the assistant's next turn.

        Only the template can write special tokens and turn markers. In a message, one stays text, so
        a user cannot end their own turn and speak as the system. transformers' `sanitize_control_tokens`
        does not do for this: it passes over keys, such as the names of a tool's parameters, and encodes
        the text in pieces.
        """
        if not self.chat_template:
            raise InvalidArgument("this model has no chat template; start the server with --chat-template")
        marker = secrets.token_hex(8)
        try:
            prompt = self._full.apply_chat_template(
                self._mark_special(messages, marker),
                tools=self._mark_special(tools, marker) or None,
                tokenize=False,
                **{"add_generation_prompt": True} | self._mark_special(options or {}, marker),
            )
        except Exception as error:  # A template can fail in any way, and some do so on purpose.
            reason = str(error).replace(IMAGE, "[image]")
            raise InvalidArgument(f"the chat template rejects these messages: {reason}") from None
        parts = text("messages", prompt).split(marker)
        parts[1::2] = (bytes.fromhex(part).decode() for part in parts[1::2])
        if image_texts:
            own = marker.join(parts[::2]).replace(IMAGE, self.images.placeholder().spelling)
            parts[::2] = self.images.written_out(own, image_texts, "the chat template writes").split(marker)
        return (self._with_special_turns if len(parts) > 1 else self).encode_parts(parts)

    @functools.cached_property
    def _markers(self) -> set[str]:
        """What only the template may write, besides special tokens."""
        added = self._full.get_added_vocab()
        return {*self.prompts.turn_markers, *(token for token in added if added[token] == self.images.token)}

    @functools.cached_property
    def _control_spelling(self) -> re.Pattern[str]:
        markers = map(re.escape, self._markers)
        return re.compile("|".join([self.special_spelling.pattern, *markers]))

    @functools.cached_property
    def _with_special_turns(self) -> Tokenizer:
        """A copy, if need be, so that these tokens still decode as the checkpoint says."""
        if not (markers := self._markers.difference(self.special_tokens.values())):
            return self
        spec = json.loads(self.to_json())
        for token in spec["added_tokens"]:
            token["special"] |= token["content"] in markers
        return Tokenizer.from_json(json.dumps(spec))

    def _mark_special(self, value: Any, marker: str) -> Any:
        if isinstance(value, str):
            return self._control_spelling.sub(lambda found: marker + found[0].encode().hex() + marker, value)
        if isinstance(value, dict):
            return {self._mark_special(k, marker): self._mark_special(v, marker) for k, v in value.items()}
        if isinstance(value, list):
            return [self._mark_special(item, marker) for item in value]
        return value


def _read_template(template_or_path: str) -> str:
    template = template_or_path
    try:
        if os.path.isfile(template_or_path):
            template = Path(template_or_path).read_text(encoding="utf-8-sig")
        if "{{" not in template and "{%" not in template:
            raise ValueError("it is neither a Jinja template nor a file that holds one")
        render_jinja_template([], chat_template=template)
    except Exception as error:  # Jinja's errors share no base with ours.
        raise LoadError(f"cannot use chat_template {template_or_path[:80]!r}: {error}") from None
    return template
