"""Reads documents from one column of a table: a CSV or a TSV file.

Spreadsheets use various separators, and often put a title above the header. So the header is the
first line that names `data.field`, and the separator is the one that this line uses. A file in
which two lines could be the header is refused. A table with no header gets one from `data.columns`.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from data.config import CorpusError
from data.readers import quoting, records
from data.readers.opening import open_text
from data.readers.records import BadRecord, BadRecords

HEADER_WITHIN_LINES = 20  # blank lines are not counted
_SEPARATORS = ",;\t|"
# The separator for a file with one column. It is a lone surrogate, which valid text never contains.
_NO_SEPARATOR = "\udfff"
_STARTS_WITH_LETTER = re.compile(r"[^\W\d]")


@dataclass(frozen=True)
class _Header:
    """A line that names `data.field`."""

    index: int  # of the line, from 0. It is -1 if the names are those of `data.columns`.
    separator: str
    names: list[str]
    is_quoted: bool = False


def format_of(file: Path, field: str, columns: Sequence[str] | None) -> str:
    """Return `tsv` for a table with tabs whose quotes are ordinary characters, and else `csv`."""
    with open_text(file) as handle:
        header, lines = _open_table(file, handle, field, columns)
        has_one_column = header and len(header.names) == 1 and ".tsv" in file.name.lower()
        if not header or not (header.separator == "\t" or has_one_column):
            return "csv"
        is_literal = quoting.is_literal(file, lines, len(header.names), header.is_quoted)
    return "tsv" if is_literal else "csv"


def read_csv(
    file: Path,
    field: str,
    bad: BadRecords = records.REFUSE,
    columns: Sequence[str] | None = None,
    has_quoting: bool = True,
) -> Iterator[str]:
    """Yield the text in the column `field` of each row.

    Args:
        file: The table.
        field: The name of the column.
        bad: Where to report a row that cannot be used.
        columns: The columns' names, if the file has no header.
        has_quoting: Whether a cell may be in quotes. If not, each line is one row.
    """
    row_chars = 0

    def with_size_check(lines: Iterable[str]) -> Iterator[str]:
        """Stop a row that grows too long. After an unclosed quote, it would take the whole file."""
        nonlocal row_chars
        for text in lines:
            row_chars += len(text)
            records.check_size(row_chars)
            yield text

    with open_text(file) as handle:
        header, lines = _open_table(file, handle, field, columns)
        if not header:
            return
        line = header_line = header.index + 1  # where the current row begins, for messages
        try:
            column = records.find_column(header.names, field)
            line += 1
            reader = csv.reader(
                with_size_check(lines),
                delimiter=header.separator,
                skipinitialspace=_has_space_after_separators(header),
                quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
                strict=True,
            )
            names = [name.strip() for name in header.names]
            for row in reader:
                if _is_data_row(row, names):
                    try:
                        _check_cells(row, names, header.separator)
                        yield records.checked_text(row[column])
                    except BadRecord as problem:
                        bad.add(f"{file}, line {line}", problem)
                line = header_line + reader.line_num + 1
                row_chars = 0
        except csv.Error as error:
            cause = "a quote is never closed, or one inside quotes is not doubled"
            raise CorpusError(f"{file}, line {line}: {cause}") from error
        except BadRecord as problem:
            raise CorpusError(f"{file}, line {line}: {problem}") from problem


def _open_table(
    file: Path, handle: TextIO, field: str, columns: Sequence[str] | None
) -> tuple[_Header | None, Iterator[str]]:
    """Return a table's header, and the lines after it. An empty file has no header."""
    # Set the csv module's limit above ours, so that the user gets our message.
    csv.field_size_limit(2 * records.MAX_RECORD_CHARS)
    lines = iter(lambda: handle.readline(records.MAX_RECORD_CHARS + 1), "")
    top = _read_top(lines)
    if all(_is_blank(text) for text in top):
        return None, lines
    try:
        header = _given_header(top, columns, field) if columns else _find_header(top, field)
    except BadRecord as problem:
        raise CorpusError(f"{file}, line 1: {problem}") from problem
    return header, itertools.chain(top[header.index + 1 :], lines)


def _given_header(lines: Sequence[str], columns: Sequence[str], field: str) -> _Header:
    """Find the separator with which the first row has one cell for each of `data.columns`."""
    records.find_column(columns, field)
    filled = list(itertools.dropwhile(_is_blank, lines))
    if filled[0].count("\t") + 1 == len(columns) > 1:  # whatever its quotes mean
        return _Header(-1, "\t", list(columns))
    for separator in _SEPARATORS if len(columns) > 1 else _NO_SEPARATOR:
        if len(next(csv.reader(filled, delimiter=separator))) == len(columns):
            return _Header(-1, separator, list(columns))
    raise BadRecord(f"data.columns has {len(columns)} names, but the row is {filled[0]!r:.200}")


def _is_data_row(row: list[str], names: list[str]) -> bool:
    """Return False for an empty row or a repeated header."""
    # Files that were concatenated repeat the header, perhaps with a byte-order mark before it.
    cells = [cell.strip("\ufeff ") for cell in row]
    if cells == names or not any(cells):
        return False
    if sorted(cells) == sorted(names):
        raise BadRecord("a second header, with the columns in another order")
    return True


def _check_cells(row: list[str], names: list[str], separator: str) -> None:
    """Refuse a row that does not fit the header."""
    extra_cells = row[len(names) :]  # allowed if they are empty
    if len(row) < len(names) or any(extra_cells):
        raise BadRecord(
            f"{len(row)} cells under a header of {len(names)}. "
            f"A text with {separator!r} or a line end in it must be in quotes"
        )


def _read_top(lines: Iterator[str]) -> list[str]:
    """Consume and return the lines in which to look for the header."""
    top = []
    filled_lines = 0
    chars = 0
    for text in lines:
        top.append(text)
        chars += len(text)
        if not _is_blank(text):
            filled_lines += 1
        if filled_lines == HEADER_WITHIN_LINES or chars > records.MAX_RECORD_CHARS:
            break
    return top


def _find_header(lines: Sequence[str], field: str) -> _Header:
    """Return the first line that names the field, unless another line could be the header too."""
    candidates = []
    for index, line in enumerate(lines):
        if candidate := _as_header(index, line, field):
            candidates.append(candidate)
    if not candidates:
        first = next(line.strip() for line in lines if line.strip())
        raise BadRecord(
            f"no header names data.field={field}; the file begins with {first!r:.200}. If it has "
            f"no header, name all its columns, as in 'data.columns=[label,{field}]'"
        )
    header, *later = candidates

    alternatives = []
    # Our line may be a data row with a cell that says "text". Then the real header is above it,
    # and has as many columns.
    for index, line in enumerate(lines[: header.index]):
        count = _count_names(_split(line, header.separator))
        if count > 1 and count == len(header.names):
            alternatives.append(index)
    # Or our line may be a title with the word "text" in it. Then the real header is below it.
    if _count_names(header.names) < 2:
        alternatives += [other.index for other in later if _count_names(other.names) >= 2]
    if alternatives:
        upper, lower = sorted([header.index, alternatives[0]])
        raise BadRecord(
            f"lines {upper + 1} and {lower + 1} could each be the header. "
            "Set data.field, or delete the one that is a title"
        )
    return header


def _as_header(index: int, line: str, field: str) -> _Header | None:
    """Read a line as a header, or return None if no separator makes `field` one of its cells.

    If several separators do, the one that gives the most columns is used.
    """
    splits = [_Header(index, separator, _split(line, separator)) for separator in _SEPARATORS]
    matching = [split for split in splits if records.matching_columns(split.names, field)]
    if not matching:
        return None
    widest = max(matching, key=lambda split: len(split.names))
    separator = _NO_SEPARATOR if len(widest.names) == 1 else widest.separator
    return _Header(index, separator, widest.names, is_quoted='"' in line)


def _count_names(cells: Sequence[str]) -> int:
    """Return the number of filled cells if all of them look like column names, and otherwise 0.

    A name starts with a letter or `_`. A number does not, and the words after a comma in a title
    start with a space.
    """
    filled = [cell for cell in cells if cell.strip()]
    if all(_STARTS_WITH_LETTER.match(cell) for cell in filled):
        return len(filled)
    return 0


def _has_space_after_separators(header: _Header) -> bool:
    """Return whether the header is written like `id, text`. If so, we take the rows to be too."""
    return len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:])


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _is_blank(line: str) -> bool:
    return not line.strip(f"{_SEPARATORS} \n")
