"""Text to ids, and ids to bytes. Needs only the `tokenizers` library, so Triton models can use it."""

import functools
import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Self

import tokenizers

MAX_BYTES_PER_TOKEN = 64
"""A text with more than this for each token of the context is refused unread."""
PIECE_LENGTH = 16_384
FAR = 4
"""Times the context. It leaves room for a count that is only rough."""

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell visible bytes as themselves, and number the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF_CHARACTER = {chr(b): b for b in _VISIBLE} | {chr(0x100 + i): b for i, b in enumerate(_HIDDEN)}


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_padding()
        backend.no_truncation()
        # BPE and Unigram would remember 10,000 words on each thread, about 10 MB, to gain 20% in speed.
        if resize_cache := getattr(backend.model, "_resize_cache", None):
            resize_cache(0)
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {
            i: token.content for i, token in added.items() if token.special
        }
        longest_first = sorted(self.special_tokens.values(), key=len, reverse=True)
        self.special_spelling = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.known_bytes: dict[int, bytes] = {}
        """What `token_bytes` has worked out so far."""
        # Decoders treat a text's first token specially, so each token is decoded after this one.
        self._anchor: list[int] = backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(backend.decode(self._anchor, skip_special_tokens=False))

    @classmethod
    def from_json(cls, serialized: str) -> Self:
        return cls(tokenizers.Tokenizer.from_str(serialized))

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """One text, in which only every other part, from the first, can spell a special token.

        It is encoded whole, because a cut would split words, and give SentencePiece a leading space.
        """
        if len(parts) == 1:
            return self.encode(parts[0], add_special_tokens=False)
        backend, secret, own_ids = self._with_aliases
        text = "".join(
            part if index % 2 else self.special_spelling.sub(rf"<{secret}\g<0>", part)
            for index, part in enumerate(parts)
        )
        (encoded,) = backend.encode_batch([text], add_special_tokens=False)
        ids: list[int] = []
        for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            if (spelling := self.special_tokens.get(token)) and text[start:end] == spelling:
                # The vocabulary itself can make it from plain text.
                ids += (
                    each.id for part in (spelling[0], spelling[1:]) for each in backend.model.tokenize(part)
                )
            else:
                ids.append(own_ids.get(token, token))
        return ids

    @functools.cached_property
    def _with_aliases(self) -> tuple[tokenizers.Tokenizer, str, dict[int | None, int]]:
        """One that knows special tokens only after a secret, and our ids for its added tokens."""
        own, secret, ids = self._backend, secrets.token_hex(8), {}
        # It shares the model, which takes seconds to copy.
        backend = tokenizers.Tokenizer(own.model)
        backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer
        for index, token in own.get_added_tokens_decoder().items():
            if token.special:
                spaces = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                token = tokenizers.AddedToken(f"<{secret}{token.content}", normalized=False, **spaces)
            ids[index] = token
        backend.add_tokens(list(ids.values()))
        return backend, secret, {backend.token_to_id(token.content): index for index, token in ids.items()}

    def is_far_too_long(self, text: str, context: int) -> bool:
        """Counts piece by piece, because tokenising a whole text takes a hundred times its size in memory."""
        room = FAR * context
        if len(text) <= max(room, PIECE_LENGTH):
            return False
        for start in range(0, len(text), PIECE_LENGTH):
            room -= len(self.encode(text[start : start + PIECE_LENGTH], add_special_tokens=False))
            if room < 0:
                return True
        return False

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of a whole sequence. Use `TextStream` for one that continues a prompt."""
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text. It need not be whole characters."""
        if token not in self.known_bytes:
            self.known_bytes[token] = self._spell(token)
        return self.known_bytes[token]

    def _spell(self, token: int) -> bytes:
        piece = self._backend.id_to_token(token)
        if piece is None:  # Models often have more rows than their tokenizer has tokens.
            return b""
        text = self.decode([*self._anchor, token], skip_special_tokens=False)[self._anchor_length :]
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
