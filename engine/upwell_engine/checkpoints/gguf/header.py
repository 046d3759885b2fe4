"""Reads a GGUF file's metadata and its list of tensors.

The `gguf` library's reader makes two arrays for each string, which takes seconds for a vocabulary.
"""

import math
import mmap
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from upwell_engine.checkpoints.gguf.names import parts
from upwell_engine.errors import LoadError

VERSIONS = (2, 3)
# By GGUF's number for the type of a value.
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
REQUIRED: Any = object()


@dataclass(frozen=True)
class Entry:
    """Where a tensor's bytes are."""

    path: Path
    start: int
    size: int
    type: str
    shape: tuple[int, ...]
    """In PyTorch's order."""


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Entry]

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        value = self.metadata.get(key, default)
        if value is REQUIRED:
            raise LoadError(f"{self.path} lacks {key}")
        if value is not default and not isinstance(value, (int, float) if kind is float else kind):
            raise LoadError(f"{key} in {self.path} must be of type {kind.__name__}, not {value!r:.60}")
        return value


def read_header(path: Path) -> Header:
    """Of a whole model. If it was split into several files, `path` is any of them."""
    header = _read_file(path)
    if (count := header.get("split.count", int, 1)) == 1:
        return header
    if len(files := parts(path.name)) != count:
        raise LoadError(
            f"{path} is one of {count} parts, which must be named *-00001-of-{count:05}.gguf and so on"
        )
    first, *others = (header if file == path.name else _read_file(path.with_name(file)) for file in files)
    for other in others:
        first.tensors.update(other.tensors)
    return first


def _read_file(path: Path) -> Header:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _Parser(path, content).header()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, ValueError, OverflowError, RecursionError) as error:
        reason = "it ends inside its header" if isinstance(error, struct.error) else error
        raise LoadError(f"{path} is cut short or damaged: {reason}") from None


class _Parser:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._path, self._content, self._at = path, content, 0

    def header(self) -> Header:
        magic, version = self._take("4sI")
        if magic != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if version not in VERSIONS:
            variant = "a big-endian GGUF file" if version >> 24 in VERSIONS else f"GGUF version {version}"
            raise LoadError(f"{self._path} is {variant}; Upwell reads little-endian versions 2 and 3")
        tensor_count, key_count = self._count(), self._count()
        metadata = {self._string(): self._value(*self._take("I")) for _ in range(key_count)}
        header = Header(self._path, metadata, {})
        entries = [self._entry() for _ in range(tensor_count)]
        if (alignment := header.get("general.alignment", int, 32)) < 1:
            raise ValueError(f"general.alignment is {alignment}")
        data = self._at + -self._at % alignment
        header.tensors.update((name, replace(entry, start=data + entry.start)) for name, entry in entries)
        needed = max((entry.start + entry.size for entry in header.tensors.values()), default=0)
        if needed > len(self._content):
            raise ValueError(f"its tensors need {needed:,} bytes, and it has {len(self._content):,}")
        return header

    def _entry(self) -> tuple[str, Entry]:
        name, (dimensions,) = self._string(), self._take("I")
        shape, (number, start) = self._take(f"{dimensions}Q")[::-1], self._take("IQ")
        if number not in TYPE_NAMES:
            raise LoadError(f"the tensor {name} in {self._path} is of the unknown type {number}")
        block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(number)]
        if not shape or shape[-1] % block:
            raise ValueError(f"{name} is {list(shape)}, which is not whole {TYPE_NAMES[number]} blocks")
        size = math.prod(shape) // block * block_bytes
        return name, Entry(self._path, start, size, TYPE_NAMES[number], shape)

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self._string()
        if kind in NUMBERS:
            return self._take(NUMBERS[kind])[0]
        if kind != ARRAY:
            raise ValueError(f"a value is of the unknown type {kind}")
        (kind,), count = self._take("I"), self._count()
        if kind in NUMBERS:
            return list(self._take(f"{count}{NUMBERS[kind]}"))
        return [self._value(kind) for _ in range(count)]

    def _string(self) -> str:
        length = self._count()
        self._at += length
        return self._content[self._at - length : self._at].decode(errors="replace")

    def _count(self) -> int:
        """Of things that follow, and that take at least a byte each."""
        (count,) = self._take("Q")
        if count > len(self._content) - self._at:
            raise struct.error
        return count

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._content, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values
