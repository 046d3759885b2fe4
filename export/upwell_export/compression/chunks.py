"""Cuts the start of a text file into chunks of tokens, as llama.cpp's perplexity tool does."""

import io
from pathlib import Path
from typing import TextIO

import tokenizers

from upwell_engine.text.tokenizer import Tokenizer
from upwell_export.calibration import read_texts
from upwell_export.errors import ExportError

Chunks = list[list[int]]
# Stopping in the middle of a file changes the last few tokens, so this many more are read.
SPARE_TOKENS = 64


def read_chunks(path: Path, tokenizer: Tokenizer, count: int, length: int) -> Chunks:
    """Up to `count` chunks. Only about as much of a plain file is read as they need."""
    literal = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    literal.encode_special_tokens = True
    wanted, text = count * length + SPARE_TOKENS, ""
    try:
        with _open(path) as file:
            while True:
                text += (more := file.read(max(len(text), min(5 * wanted, 2**24))))
                if "\0" in more:  # UTF-16 without a byte order mark decodes as UTF-8.
                    raise UnicodeError
                encoding = literal.encode(text)
                if not more or len(encoding) >= wanted:
                    break
    except OSError as error:
        raise ExportError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ExportError(f"{path} is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise ExportError(f"cannot read {path}: {error}") from None
    ids = encoding.ids
    if len(ids) < length:
        raise ExportError(f"{path} has {len(ids)} tokens, too few for one chunk of {length}")
    # Where a tokenizer starts a text with BOS, it replaces the first token of every chunk.
    start = ids[:1] if encoding.special_tokens_mask[0] else []
    starts = range(0, min(count, len(ids) // length) * length, length)
    return [start + ids[at + len(start) : at + length] for at in starts]


def _open(path: Path) -> TextIO:
    """A .jsonl file gives its texts, as it does for calibration and training."""
    if path.suffix.lower() == ".jsonl":
        return io.StringIO("\n\n".join(read_texts(path)))
    return path.open(encoding="utf-8-sig")
