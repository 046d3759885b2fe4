"""The step of a `NAME_text` or `NAME_pair` ensemble that comes before the network."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from upwell_engine.errors import InvalidArgument
from upwell_server.artifacts.batching import Answer
from upwell_server.artifacts.inputs import Arrays
from upwell_server.artifacts.manifest import MASK, POOLING_MASK, Prompt, Tokenize

MAX_TEXT_BYTES = 2**20
FIRST_WINDOW = 4096  # Characters.


class _Row(NamedTuple):
    ids: list[int]
    types: list[int]
    unpooled: int


class TokenizeStep:
    def __init__(self, manifest: Tokenize, folder: Path) -> None:
        self._manifest = manifest
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / manifest.file))
        truncation = self._tokenizer.truncation or {}
        self._limit, self._direction = truncation.get("max_length", 0), truncation.get("direction", "right")

    def answer(self, requests: list[Arrays], wanted: set[str]) -> list[Answer]:
        return [self._tokenize(request) for request in requests]

    def _tokenize(self, request: Arrays) -> Answer:
        first = self._manifest.inputs[0]
        try:
            rows = [self._row(request, index) for index in range(request[first].size)]
        except InvalidArgument as error:
            return error
        if not rows:
            return InvalidArgument(f"{first} is empty")
        counts = np.array([[len(row.ids)] for row in rows], np.int32)
        shape = (len(rows), counts.max())
        ids = np.full(shape, self._manifest.pad_id, np.int64)
        mask = np.full(shape, self._manifest.pad_mask, np.int64)
        types, pooled = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for index, row in enumerate(rows):
            length = len(row.ids)
            ids[index, :length], mask[index, :length] = row.ids, 1
            pooled[index, row.unpooled : length] = 1
            if self._manifest.type_ids:
                types[index, :length] = row.types
        return {
            "input_ids": ids,
            MASK: mask,
            "token_type_ids": types,
            POOLING_MASK: pooled,
            "num_tokens": counts,
        }

    def _row(self, request: Arrays, index: int) -> _Row:
        prompt = self._prompt(_read(request, "prompt_name", index) if "prompt_name" in request else "")
        texts = [_read(request, name, index) for name in self._manifest.inputs]
        texts = [
            before + (text.strip() if self._manifest.strip else text)
            for before, text in zip(prompt.parts, texts, strict=False)
        ]
        name = f"{self._manifest.inputs[-1]} {index}"
        try:
            if self._manifest.templated:
                encoding, _ = self._encode("".join(texts) + prompt.parts[-1], add_special_tokens=False)
            elif len(texts) == 1:
                encoding, _ = self._encode(texts[0], add_special_tokens=True)
            else:
                encoding = self._encode_pair(*texts)
        except Exception as error:  # The only type that tokenizers raises.
            raise InvalidArgument(f"{name} cannot be tokenized: {error}") from error
        if not (ids := encoding.ids):
            raise InvalidArgument(f"{name} has no tokens")
        if prompt.ending and len(ids) == self._limit:
            ids = (ids[: -len(prompt.ending)] + prompt.ending)[-self._limit :]
        return _Row(ids, encoding.type_ids, prompt.unpooled)

    def _prompt(self, name: str) -> Prompt:
        if name not in self._manifest.prompts:
            known = ", ".join(filter(None, self._manifest.prompts))
            raise InvalidArgument(f"prompt_name is one of {known}, not {name[:100]!r}")
        return self._manifest.prompts[name]

    def _encode(self, text: str, add_special_tokens: bool) -> tuple[tokenizers.Encoding, float]:
        """The tokens that truncation keeps, and the share of the text that was read to find them.

        That is little more than is kept, since a whole book would hold up every other request.
        """
        window = FIRST_WINDOW
        while True:
            part = text[:window] if self._direction == "right" else text[-window:]
            encoding = self._tokenizer.encode(part, add_special_tokens=add_special_tokens)
            # The cut changes the tokens near it, so it must lie a whole length beyond those that are kept.
            if window >= len(text) or len(encoding.overflowing) >= 2:
                return encoding, min(1, window / max(1, len(text)))
            window *= 4

    def _encode_pair(self, *texts: str) -> tokenizers.Encoding:
        (query, query_read), (document, document_read) = (self._encode(text, False) for text in texts)
        if len(query) == len(document) == self._limit:
            # The tokenizer would pair each piece that one text loses with each of the other's, for minutes.
            # Truncating again drops those pieces. The longer text stays so, as it gets any odd token.
            is_query_longer = _count(query) / query_read > _count(document) / document_read
            query.truncate(max(0, self._limit - 2 + is_query_longer), direction=self._direction)
            document.truncate(max(0, self._limit - 1 - is_query_longer), direction=self._direction)
        return self._tokenizer.post_process(query, document)


def _count(encoding: tokenizers.Encoding) -> int:
    return len(encoding) + sum(map(len, encoding.overflowing))


def _read(request: Arrays, name: str, index: int) -> str:
    text = request[name].flat[index]
    if len(text) > MAX_TEXT_BYTES:
        raise InvalidArgument(f"{name} {index} has {len(text)} bytes, over the limit of {MAX_TEXT_BYTES}")
    try:
        return text.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{name} {index} is not UTF-8: {error}") from error
