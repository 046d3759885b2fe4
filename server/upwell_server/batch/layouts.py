"""How the output spells a row and its outcome: as a line of JSON, or as a row of a table."""

import csv
import io
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from upwell_server.apis.common.dialect import on_one_line
from upwell_server.batch import openai_rows
from upwell_server.batch.errors import BatchError, Outcome
from upwell_server.batch.records import to_json
from upwell_server.batch.rows import Row
from upwell_server.batch.source import TSV_SUFFIXES

PREFIX = "upwell_"
OUR_FIELDS = {
    "result": ("text", "finish_reason", "prompt_tokens", "completion_tokens", "model", "choices"),
    "error": ("code", "message", "line"),
}
# What a spreadsheet would run as a formula. A negative number is harmless.
_FORMULA = re.compile(r"[\t\r]|\s*[=+@]|\s*-(?!\d+([.,]\d+)?\Z)")


class Layout(ABC):
    header = b""

    def __init__(self, taken: Iterable[str]) -> None:
        # One choice for the whole file, or a reader could not tell whose field it sees.
        prefixes, names = (PREFIX * count for count in itertools.count()), set(taken)
        self.prefix = next(each for each in prefixes if names.isdisjoint(each + name for name in OUR_FIELDS))

    def spell(self, row: Row, outcome: Outcome) -> bytes:
        if "error" in outcome:
            outcome = {"error": outcome["error"] | {"line": row.kept.line}}
        return self.head(row) + self._tail(row, outcome)

    @abstractmethod
    def head(self, row: Row) -> bytes:
        """The start of a row's record, which the input alone decides. A resumed job checks records by it."""

    @abstractmethod
    def _tail(self, row: Row, outcome: Outcome) -> bytes: ...

    @abstractmethod
    def has_failed(self, row: Row, tail: bytes) -> bool:
        """Whether what follows the head holds an error. Raises ValueError if a job did not write it."""

    def split(self, lines: Iterable[bytes]) -> Iterable[bytes]:
        """The records. Each ends with a line feed, unless it was cut short."""
        return lines


class JsonLines(Layout):
    def head(self, row: Row) -> bytes:
        return _one_line(row.kept.spelled[:-1] + ", " if row.kept.fields else "{")

    def _tail(self, row: Row, outcome: Outcome) -> bytes:
        if not row.is_openai:
            ours = {self.prefix + name: value for name, value in outcome.items()}
        else:
            ours = openai_rows.write_outcome(outcome)
        return _one_line(to_json(ours)[1:]) + b"\n"

    def has_failed(self, row: Row, tail: bytes) -> bool:
        ours = json.loads(b"{" + tail)
        prefix = "" if row.is_openai else self.prefix
        if not any(prefix + name in ours for name in OUR_FIELDS):
            raise ValueError
        return bool(ours.get(prefix + "error"))


class Table(Layout):
    def __init__(self, names: Sequence[str], delimiter: str) -> None:
        super().__init__(name.partition(".")[0] for name in names)
        self._names, self._delimiter = names, delimiter
        self._ours = [(kind, name) for kind, fields in OUR_FIELDS.items() for name in fields]
        # Without the byte order mark, Excel reads UTF-8 as the local code page.
        titles = [*names, *(f"{self.prefix}{kind}.{name}" for kind, name in self._ours)]
        self.header = "\ufeff".encode() + self._join(titles, "\r\n")

    def head(self, row: Row) -> bytes:
        return self._join(map(row.kept.fields.get, self._names), "") + self._delimiter.encode()

    def _tail(self, row: Row, outcome: Outcome) -> bytes:
        if row.is_openai and (result := outcome.get("result")):
            outcome = {"result": result | openai_rows.as_cells(result["response"])}
        return self._join((outcome.get(kind, {}).get(name) for kind, name in self._ours), "\r\n")

    def has_failed(self, row: Row, tail: bytes) -> bool:
        return bool(dict(zip(self._ours, self._cells(tail), strict=True))["error", "line"])

    def split(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        record, quotes = bytearray(), 0
        for line in lines:
            record += line
            quotes += line.count(b'"')
            if quotes % 2 == 0:
                yield bytes(record)
                record.clear()
        if record:
            # A stray quote further up also leaves one open, but closing it would not give one row.
            self._cells(bytes(record) + b'"')
            yield bytes(record.rstrip(b"\n"))

    def _join(self, values: Iterable[Any], end: str) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_NONNUMERIC, lineterminator=end)
        writer.writerow(map(_cell, values))
        return text.getvalue().encode(errors="backslashreplace")

    def _cells(self, record: bytes) -> list[str]:
        csv.field_size_limit(max(csv.field_size_limit(), len(record)))
        text = io.StringIO(record.decode(errors="replace"), newline="")
        try:
            (cells,) = csv.reader(text, delimiter=self._delimiter, strict=True)
        except csv.Error:
            raise ValueError from None
        return cells


def layout_of_suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet"):
        raise BatchError(f"a job cannot write {suffix} files; name the output .csv, .tsv or .jsonl")
    return "csv" if suffix == ".csv" else "tsv" if suffix in TSV_SUFFIXES else "jsonl"


def layout_for(kind: str, names: Sequence[str]) -> Layout:
    """`names` are those of the input's fields."""
    return JsonLines(names) if kind == "jsonl" else Table(names, "," if kind == "csv" else "\t")


def _cell(value: Any) -> str | int | float:
    if type(value) in (int, float):
        return value
    text = value if isinstance(value, str) else "" if value is None else to_json(value)
    return "'" + text if _FORMULA.match(text) else text


def _one_line(spelled: str) -> bytes:
    return on_one_line(spelled.encode(errors="backslashreplace"))
