"""A job's rows, and what each one asks."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from upwell_client import InvalidArgument as ClientError
from upwell_engine.errors import InvalidArgument
from upwell_server.batch import openai_rows
from upwell_server.batch.errors import BatchError
from upwell_server.batch.recipe import Misfit, Recipe, StoredRequest
from upwell_server.batch.records import Record, record_of
from upwell_server.batch.source import Source

IMAGE_DISCOUNT = 8
"""An image read from a path counts for less than text, or a job could keep only a few photos open."""


class Row(NamedTuple):
    kept: Record
    """What the output repeats."""
    id: str
    """Its line, and its place on that line if it is not the first there."""
    size: int
    request: StoredRequest | InvalidArgument
    is_openai: bool


class Rows:
    def __init__(self, source: Source, recipe: Recipe) -> None:
        """Reads the file through, so that a fault of the whole file is found before any work is done."""
        self._source, self._recipe = source, recipe
        self._may_be_openai = recipe.column is None and recipe.template is None
        self._has_openai = False
        self.count = 0
        self.needs_llm = False
        self.names: dict[str, None] = {}
        """Of the fields that the output repeats, in the order in which they first appear."""
        lost, fits = None, False
        for record in source.records():
            self.count += 1
            self.needs_llm |= not record.problem and record.fields.get("url") != openai_rows.EMBEDDINGS
            if self._is_openai(record):
                self._has_openai = fits = True
                self.names["custom_id"] = None
                continue
            self.names.update(dict.fromkeys(record.fields))
            if not (fits or record.problem):
                request = self._row(record, "").request
                fits = not isinstance(request, Misfit)
                lost = lost or f"on line {record.line}, {request}"
        if lost and not fits:
            raise BatchError(f"no row of {source.path} gives a request: {lost}")

    def __iter__(self) -> Iterator[Row]:
        for line, records in itertools.groupby(self._source.records(), lambda record: record.line):
            for place, record in enumerate(records):
                yield self._row(record, f"{line}.{place}" if place else str(line))

    def _is_openai(self, record: Record) -> bool:
        return self._may_be_openai and openai_rows.is_openai(record.fields)

    def _row(self, record: Record, id: str) -> Row:
        fields = record.fields
        is_openai = self._is_openai(record) or (self._has_openai and record.problem is not None)
        request: StoredRequest | InvalidArgument
        try:
            if record.problem:
                raise InvalidArgument(record.problem)
            request = (
                openai_rows.read_request(fields, self._recipe) if is_openai else self._recipe.request(fields)
            )
        except InvalidArgument as error:
            request = error.with_traceback(None)
        except ClientError as error:
            request = InvalidArgument(str(error))
        if not is_openai:
            return Row(
                record, id, len(record.spelled) + _image_size(request) // IMAGE_DISCOUNT, request, False
            )
        kept = record_of(record.line, {"custom_id": fields.get("custom_id")})
        return Row(kept, id, len(record.spelled), request, True)


def _image_size(request: StoredRequest | InvalidArgument) -> int:
    messages = [] if isinstance(request, InvalidArgument) else request.get("messages", [])
    lists = (each.get("images") for each in messages if isinstance(each, dict))
    return sum(len(url) for urls in lists if isinstance(urls, list) for url in urls if isinstance(url, str))
