"""CSV and TSV. The names that a job needs tell which line is the header, and what separates its cells."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from upwell_server.batch.errors import BatchError
from upwell_server.batch.records import MAX_ROW_CHARACTERS, Record, record_of, unreadable

HEADER_WITHIN_LINES = 50
DELIMITERS = ",;\t|"
# A table of one column has nothing to separate, so a comma in it is text.
NO_DELIMITER = "\x1f"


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


def read_table(lines: Iterator[str], wanted: Sequence[str]) -> Iterator[Record]:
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
    for line, text, cells in _split(itertools.chain(top[header.last_line :], lines), header):
        if cells is None:
            yield unreadable(line, text, 'a cell has a stray quote; inside quotes, write one as ""')
        elif any(map(str.strip, cells[len(names) :])):
            problem = f"the row has {len(cells)} cells, but the header has {len(names)}"
            yield unreadable(line, text, f"{problem}; quote any cell that holds {header.delimiter!r}")
        elif any(map(str.strip, cells)):
            columns = zip(names, header.names, itertools.chain(cells, itertools.repeat("")), strict=False)
            yield record_of(line, {name: cell for name, titled, cell in columns if titled or cell})


def _split(lines: Iterable[str], header: Header) -> Iterator[tuple[int, str, list[str] | None]]:
    """Each row's first line number, its text, and its cells if they can be told."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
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
                    'cannot be told apart; inside quotes, write one as ""'
                ) from None
            # Where commas need no quoting, many writers quote nothing, and a quote is text.
            is_plain = header.delimiter in ("\t", NO_DELIMITER)
            cells = taken[0].rstrip("\r\n").split(header.delimiter) if is_plain else None
        yield number, "".join(taken), cells
        taken.clear()
