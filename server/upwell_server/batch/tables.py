"""CSV and TSV. The names that a job needs tell which line is the header, and what separates its cells."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from upwell_server.batch.errors import BatchError
from upwell_server.batch.records import MAX_ROW_CHARACTERS, Record, record_of, unreadable

HEADER_WITHIN_LINES = 50
DELIMITERS = ",;\t|"
# A table of one column has nothing to separate, so a comma in it is text.
NO_DELIMITER = "\x1f"

Split = Iterator[tuple[int, str, list[str] | None]]
"""Each row's first line number, its text, and its cells if they can be told."""


class Quotes(StrEnum):
    CSV = "csv"
    """A cell that starts with a quote runs to the closing one, over delimiters and lines."""
    TEXT = "text"


class Header(NamedTuple):
    line: int
    last_line: int
    delimiter: str
    padded: bool
    """Whether a space follows each delimiter."""
    names: list[str]


def find_header(top: Sequence[str], wanted: Sequence[str]) -> Header | None:
    """`top` is the file's first lines."""
    needed = {name.strip().casefold() for name in wanted}
    found = []
    for index, delimiter in itertools.product(range(len(top)), NO_DELIMITER + DELIMITERS):
        with suppress(csv.Error):
            reader = csv.reader(top[index:], delimiter=delimiter, skipinitialspace=True, strict=True)
            names = [name.strip() for name in next(reader)]
            if needed <= {name.casefold() for name in names}:
                padded = 0 < top[index].count(delimiter) == top[index].count(delimiter + " ")
                found.append(Header(index + 1, index + reader.line_num, delimiter, padded, names))
    if not found:
        return None
    first = min(found, key=lambda header: (header.line, -len(header.names)))
    wider = next((header for header in found if len(header.names) > 1), None)
    if len(first.names) == 1 and wider:
        raise BatchError(f"line {first.line} and line {wider.line} could both be the header; remove one")
    return first


def read_table(
    lines: Iterator[str],
    wanted: Sequence[str],
    quotes: Quotes | None,
    is_tsv: bool,
    note: Callable[[str], None],
) -> Iterator[Record]:
    """`note` is told of lines that are not rows of their own."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    header = find_header(top, wanted)
    if header is None:
        if first := next((line.strip() for line in top if line.strip()), None):
            raise BatchError(
                f"none of the first {HEADER_WITHIN_LINES} lines is a header with the column "
                f"{' and '.join(map(repr, wanted))}; the file starts with {first[:100]!r}. "
                "Name a column with --column, or read each line as a prompt with --format text"
            )
        return
    names = [name or f"column {index + 1}" for index, name in enumerate(header.names)]
    name, uses = Counter(names).most_common(1)[0]
    if uses > 1:
        raise BatchError(f"the header on line {header.line} has {uses} columns named {name!r}; rename one")
    if skipped := sum(bool(line.strip()) for line in top[: header.line - 1]):
        note(f"The header is on line {header.line}. Lines above it are not rows, and {skipped} are skipped.")
    rows = _split(itertools.chain(top[header.last_line :], lines), header, quotes)
    if quotes is None:
        rows = _unambiguous(rows, header, is_tsv, note)
    for line, text, cells in rows:
        if cells is None:
            yield unreadable(line, text, 'a cell has a stray quote; inside quotes, write one as ""')
        elif any(map(str.strip, cells[len(names) :])):
            problem = f"the row has {len(cells)} cells, but the header has {len(names)}"
            yield unreadable(line, text, f"{problem}; quote any cell that holds {header.delimiter!r}")
        elif any(map(str.strip, cells)):
            columns = zip(names, header.names, itertools.chain(cells, itertools.repeat("")), strict=False)
            yield record_of(line, {name: cell for name, titled, cell in columns if titled or cell})


def _unambiguous(rows: Split, header: Header, is_tsv: bool, note: Callable[[str], None]) -> Split:
    """Two stray quotes make one cell of all the rows between them, and that is valid CSV."""
    doubtful, spanning, is_quoted = 0, [], False
    for line, text, cells in rows:
        yield line, text, cells
        if not cells or '"' not in text:
            continue
        widths = [each.count(header.delimiter) + 1 for each in re.split("[\r\n]+", text.strip("\r\n"))]
        if header.delimiter == "\t":
            could_be_rows = any("\t" in cell for cell in cells)
        elif header.delimiter == NO_DELIMITER:
            could_be_rows = is_tsv
        else:
            could_be_rows = set(widths) == {len(header.names)}
        if len(widths) > 1:
            spanning.append(line)
        if len(widths) > 1 and could_be_rows:
            doubtful = doubtful or line
        # Only a writer that quotes cells would double a quote, or enclose a delimiter or a line break.
        is_quoted |= text.count('""') > "\n".join(cells).count('""')
        is_quoted |= not could_be_rows and widths != [len(cells)]
    if doubtful and not is_quoted:
        raise BatchError(
            f"the quote on line {doubtful} may be text, or may make one cell of the lines that follow. "
            "Choose --quotes text for a row on each line, or --quotes csv"
        )
    if spanning:
        note(
            f"Quoted cells span several lines in {len(spanning):,} of the rows, first on line {spanning[0]}. "
            "If each line is a row, give --quotes text."
        )


def _split(lines: Iterable[str], header: Header, quotes: Quotes | None) -> Split:
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(
        remembered(),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        strict=True,
        quoting=csv.QUOTE_NONE if quotes == Quotes.TEXT else csv.QUOTE_MINIMAL,
    )
    while True:
        number = header.last_line + reader.line_num + 1
        try:
            cells = next(reader, None)
            if cells is None:
                return
        except csv.Error:
            if len(taken) > 1:
                raise BatchError(
                    f"a quote in the row on line {number} is not closed properly, so the rows after it "
                    'cannot be told apart; inside quotes, write one as "", or give --quotes text'
                ) from None
            # Where commas need no quoting, many writers quote nothing, and a quote is text.
            is_plain = header.delimiter in ("\t", NO_DELIMITER)
            cells = taken[0].rstrip("\r\n").split(header.delimiter) if is_plain else None
        yield number, "".join(taken), cells
        taken.clear()
