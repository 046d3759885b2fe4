"""The steps of a `NAME_text` ensemble that come before and after the network."""

from pathlib import Path

import numpy as np
import tokenizers

from upwell_engine.errors import InvalidArgument
from upwell_server.artifacts.batching import Answer
from upwell_server.artifacts.inputs import Arrays
from upwell_server.artifacts.manifest import MASK, Classify, Tokenize

MAX_TEXT_BYTES = 2**20
FIRST_WINDOW = 4096  # Characters.


class TokenizeStep:
    def __init__(self, manifest: Tokenize, folder: Path) -> None:
        self._manifest = manifest
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / manifest.file))

    def answer(self, requests: list[Arrays], wanted: set[str]) -> list[Answer]:
        return [self._tokenize(request) for request in requests]

    def _tokenize(self, request: Arrays) -> Answer:
        try:
            encodings = [self._encode(row, text) for row, text in enumerate(request["text"].ravel())]
        except InvalidArgument as error:
            return error
        if not encodings:
            return InvalidArgument("text is empty")
        shape = (len(encodings), max(map(len, encodings)))
        ids = np.full(shape, self._manifest.pad_id, np.int64)
        mask = np.full(shape, self._manifest.pad_mask, np.int64)
        types = np.zeros(shape, np.int64)
        for row, encoding in enumerate(encodings):
            ids[row, : len(encoding)] = encoding.ids
            mask[row, : len(encoding)] = 1
            types[row, : len(encoding)] = encoding.type_ids
        counts = np.array([[len(encoding)] for encoding in encodings], np.int32)
        return {"input_ids": ids, MASK: mask, "token_type_ids": types, "num_tokens": counts}

    def _encode(self, row: int, text: bytes) -> tokenizers.Encoding:
        if len(text) > MAX_TEXT_BYTES:
            raise InvalidArgument(f"text {row} has {len(text)} bytes, over the limit of {MAX_TEXT_BYTES}")
        try:
            encoding = self._encode_kept_end(text.decode())
        except UnicodeDecodeError as error:
            raise InvalidArgument(f"text {row} is not UTF-8: {error}") from error
        except Exception as error:  # The only type that tokenizers raises.
            raise InvalidArgument(f"text {row} cannot be tokenized: {error}") from error
        if not len(encoding):
            raise InvalidArgument(f"text {row} has no tokens")
        return encoding

    def _encode_kept_end(self, text: str) -> tokenizers.Encoding:
        """Reads little more than truncation keeps, since a whole book would hold up every other request."""
        keeps_start = (self._tokenizer.truncation or {}).get("direction") != "left"
        window = FIRST_WINDOW
        while True:
            encoding = self._tokenizer.encode(text[:window] if keeps_start else text[-window:])
            # The cut changes the tokens near it, so it must lie a whole length beyond those that are kept.
            if window >= len(text) or len(encoding.overflowing) >= 2:
                return encoding
            window *= 4


class ClassifyStep:
    def __init__(self, manifest: Classify) -> None:
        self._activation = manifest.activation
        self._labels = np.array([label.encode() for label in manifest.labels], object)

    def answer(self, requests: list[Arrays], wanted: set[str]) -> list[Answer]:
        return [self._classify(request) for request in requests]

    def _classify(self, request: Arrays) -> Answer:
        scores = logits = request["logits"]
        # One that is minus infinity only rules out its label.
        if not np.isfinite(logits.max(axis=1)).all():
            return InvalidArgument("the largest of a row's logits must be finite, and none may be NaN")
        if self._activation == "softmax":
            scores = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        elif self._activation == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -logits))
        return {"label": self._labels[logits.argmax(axis=1)][:, None], "probabilities": scores}
