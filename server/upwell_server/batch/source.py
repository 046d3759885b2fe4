"""The input file, as records. It is read as often as the job needs, and a line at a time if it can be."""

import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any

from upwell_server.batch.errors import BatchError
from upwell_server.batch.records import MAX_ROW_CHARACTERS, Record, record_of, unreadable
from upwell_server.batch.tables import Quotes, find_header, read_table


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"
    TEXT = "text"


TSV_SUFFIXES = (".tsv", ".tab")
FORMAT_OF_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], Format.JSONL),
    **dict.fromkeys([".csv", *TSV_SUFFIXES], Format.CSV),
}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_JSON_DOCUMENT = re.compile(r'\s*(\[\s*[{"\]]|\{[ \t]*[\r\n])')
_BETWEEN_ROWS = re.compile(r"[\s,]*")


class Source:
    def __init__(
        self,
        path: Path,
        columns: Sequence[str],
        format: Format | None = None,
        encoding: str | None = None,
        quotes: Quotes | None = None,
    ) -> None:
        """`columns` are the fields that the job reads, which a table's header must name."""
        if not path.is_file():
            raise BatchError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
        self.path, self._columns, self._quotes = path, columns, quotes
        self.notes: dict[str, None] = {}
        """What the user should know of how the file was read."""
        binary = path.open("rb")
        self._encoding_is_given = encoding is not None
        self.encoding = encoding or json.detect_encoding(binary.peek(4)[:4])
        try:
            self._file = io.TextIOWrapper(binary, self.encoding, "surrogateescape", newline="")
        except LookupError:
            binary.close()
            raise BatchError(f"--encoding must be a name such as cp1252, not {encoding!r}") from None
        self._stamp = self._current_stamp()
        self.digest = hashlib.file_digest(binary, "sha256").hexdigest()
        self._format = format or FORMAT_OF_SUFFIX.get(path.suffix.lower())

    def close(self) -> None:
        self._file.close()

    def records(self) -> Iterator[Record]:
        try:
            for record in self._read(self._format or self._format_of_content()):
                if self._current_stamp() != self._stamp:
                    raise BatchError("it changed while the job was reading it")
                yield self._decoded(record)
        except BatchError as error:
            raise BatchError(f"cannot use {self.path}: {error}") from None
        except UnicodeError as error:
            raise BatchError(f"{self.path} is not {self.encoding} ({error}); see --encoding") from None

    def _read(self, format: Format) -> Iterator[Record]:
        if format == Format.CSV:
            is_tsv = self.path.suffix.lower() in TSV_SUFFIXES
            return read_table(self._lines(), self._columns, self._quotes, is_tsv, self.notes.setdefault)
        if format == Format.JSONL and self._is_document():
            return _read_document(self._text(-1))
        filled = ((number, line) for number, line in enumerate(self._lines(), 1) if line.strip())
        if format == Format.TEXT:
            return (record_of(number, {"prompt": line.rstrip("\r\n")}) for number, line in filled)
        return itertools.starmap(_parse, filled)

    def _text(self, length: int) -> str:
        self._file.seek(0)
        return self._file.read(length).removeprefix("\ufeff")

    def _is_document(self) -> bool:
        return bool(_JSON_DOCUMENT.match(self._text(4096)))

    def _lines(self) -> Iterator[str]:
        start = self._text(512)
        if start.count("\0") > 0.05 * len(start):
            raise BatchError("it is not text. Save it as CSV or JSONL, or name its --encoding")
        self._file.seek(0)
        for number in itertools.count(1):
            line = self._file.readline(MAX_ROW_CHARACTERS + 1)
            if not line:
                return
            if len(line) > MAX_ROW_CHARACTERS:
                raise BatchError(f"line {number} has over {MAX_ROW_CHARACTERS} characters")
            # Joined files have a byte order mark at the start of each part.
            yield line.removeprefix("\ufeff")

    def _format_of_content(self) -> Format:
        """Spreadsheets save tables as .txt too, and sending their lines as prompts would waste the job."""
        first = next((line for line in self._lines() if line.strip()), "")
        header = find_header([first], self._columns)
        if header or (first.lstrip().startswith("{") and not _parse(0, first).problem) or self._is_document():
            looks, flag = ("a table's header", Format.CSV) if header else ("JSON", Format.JSONL)
            raise BatchError(f"its first line looks like {looks}; choose --format {flag} or --format text")
        return Format.TEXT

    def _decoded(self, record: Record) -> Record:
        spelled, count = _UNDECODED_BYTE.subn("\ufffd", record.spelled)
        if not count:
            return record
        name = self.encoding.removesuffix("-sig")
        problem = f"line {record.line} is not valid {name}; name the file's --encoding, such as cp1252"
        # JSON is UTF-8 by definition. In other formats, such a byte most likely means another encoding.
        if self._format != Format.JSONL and not self._encoding_is_given:
            raise BatchError(f"{problem}, or give --encoding {name} to report such rows as errors")
        return record._replace(spelled=spelled, problem=problem)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def _read_document(text: str) -> Iterator[Record]:
    """One JSON array, or a series of indented objects. Each row is decoded alone, to keep its spelling."""
    text, decoder = text.rstrip(), json.JSONDecoder()
    is_array = text.lstrip().startswith("[")
    if is_array and not text.endswith("]"):
        raise BatchError("it starts a JSON array, but does not end with ]")
    line, start, end = 1, 0, text.index("[") + 1 if is_array else 0
    while (gap := _BETWEEN_ROWS.match(text, end)) and gap.end() < len(text) - is_array:
        line += text.count("\n", start, start := gap.end())
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BatchError(f"the row on line {line} is not valid JSON: {error}") from None
        if end == len(text) and is_array:
            raise BatchError("it starts a JSON array, but does not end it")
        if isinstance(value, str):
            yield record_of(line, {"prompt": value})
        else:
            yield _record(line, value, re.sub(r"[\r\n]\s*", "", text[start:end]))


def _parse(number: int, line: str) -> Record:
    spelled = line.strip()
    try:
        fields = json.loads(spelled)
    except json.JSONDecodeError as error:
        return unreadable(number, line, f"the line is not valid JSON: {error.msg}, column {error.colno}")
    except (ValueError, RecursionError):
        return unreadable(number, line, "the line nests too deeply, or has a number that is too long")
    return _record(number, fields, spelled)


def _record(number: int, fields: Any, spelled: str) -> Record:
    if not isinstance(fields, dict):
        return unreadable(number, spelled, 'a row must be a JSON object, such as {"prompt": "Hello"}')
    return Record(number, fields, spelled)
