"""A job's rows: what each one asks, and how its line of output is spelled."""

import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

from upwell_engine.errors import InvalidArgument
from upwell_server.batch import openai_rows
from upwell_server.batch.errors import BatchError, Outcome
from upwell_server.batch.recipe import NoPrompt, Recipe, Request
from upwell_server.batch.records import Record, to_json
from upwell_server.batch.source import Source

OUR_FIELDS = ("result", "error")
PREFIX = "upwell_"


class Row(NamedTuple):
    line: int
    size: int
    request: Request | InvalidArgument
    head: bytes
    """The start of its output line, which the input alone decides. A resumed job checks lines by it."""
    openai_url: str | None


class Rows:
    def __init__(self, source: Source, recipe: Recipe) -> None:
        """Reads the file through, so that a fault of the whole file is found before any work is done."""
        self._source, self._recipe = source, recipe
        self._may_be_openai = recipe.column is None and recipe.template is None
        self._has_openai = False
        self.count = 0
        taken: set[str] = set()
        lost, fits = None, False
        for record in source.records():
            self.count += 1
            if self._is_openai(record):
                self._has_openai = fits = True
                continue
            taken.update(name for name in record.fields if name.rpartition(PREFIX)[2] in OUR_FIELDS)
            if not (fits or record.problem):
                request = self._row(record).request
                fits = not isinstance(request, NoPrompt)
                lost = lost or f"on line {record.line}, {request}"
        if lost and not fits:
            raise BatchError(f"no row of {source.path} gives a prompt: {lost}. See --column and --template")
        prefixes = (PREFIX * count for count in itertools.count())
        # One choice for the whole file, or a reader could not tell whose field it sees.
        self.prefix = next(each for each in prefixes if taken.isdisjoint(each + name for name in OUR_FIELDS))

    def __iter__(self) -> Iterator[Row]:
        return map(self._row, self._source.records())

    def spell(self, row: Row, outcome: Outcome) -> bytes:
        if "error" in outcome:
            outcome = {"error": outcome["error"] | {"line": row.line}}
        if row.openai_url is None:
            ours = {self.prefix + name: value for name, value in outcome.items()}
        else:
            ours = openai_rows.write_outcome(row.openai_url, outcome)
        return row.head + _encode(to_json(ours)[1:]) + b"\n"

    def has_failed(self, row: Row, line: bytes) -> bool:
        """Whether `row`'s line of output holds an error. Raises ValueError if it is not that row's."""
        if not line.startswith(row.head):
            raise ValueError
        ours = json.loads(b"{" + line[len(row.head) :])
        prefix = self.prefix if row.openai_url is None else ""
        if not any(prefix + name in ours for name in OUR_FIELDS):
            raise ValueError
        return bool(ours.get(prefix + "error"))

    def _is_openai(self, record: Record) -> bool:
        return self._may_be_openai and openai_rows.is_openai(record.fields)

    def _row(self, record: Record) -> Row:
        fields = record.fields
        is_openai = self._is_openai(record) or (self._has_openai and record.problem is not None)
        request: Request | InvalidArgument
        try:
            if record.problem:
                raise InvalidArgument(record.problem)
            request = (
                openai_rows.read_request(fields, self._recipe) if is_openai else self._recipe.request(fields)
            )
        except InvalidArgument as error:
            request = error.with_traceback(None)
        kept = to_json({"custom_id": fields.get("custom_id")}) if is_openai else record.spelled
        head = _encode(kept[:-1] + ", " if fields else "{")
        return Row(
            record.line, len(record.spelled), request, head, str(fields.get("url")) if is_openai else None
        )


def _encode(spelled: str) -> bytes:
    # JSON leaves these as they are, but Python's splitlines and some editors end a line at each.
    for character in "\x85\u2028\u2029":
        spelled = spelled.replace(character, f"\\u{ord(character):04x}")
    return spelled.encode(errors="backslashreplace")
