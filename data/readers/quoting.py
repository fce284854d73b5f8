"""Decides what the quotation marks in a table with tabs mean.

There are two kinds of such tables. Spreadsheets and pandas put a cell in quotes as they do in CSV.
Most published text has one row on each line, and its quotes are ordinary characters. One pass over
the file looks for what only one kind can have. A file that shows neither, or both, is refused.
"""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

from data.config import CorpusError
from data.readers.records import MAX_RECORD_CHARS


def is_literal(file: Path, lines: Iterable[str], columns: int, has_quoted_header: bool) -> bool:
    """Return whether the quotes in `lines`, the rows of a table, are ordinary characters."""
    shows_quoting = has_quoted_header
    shows_literal = False
    first_doubt = None
    try:
        for row_lines, row in _quoted_rows(lines):
            literal_rows = [line.removesuffix("\n").split("\t") for line in row_lines]
            if literal_rows == [row] or not row:
                # A writer that quotes would have quoted a cell that has a quote inside.
                shows_literal |= '"' in row_lines[0]
                continue
            first_doubt = first_doubt or row_lines[0]
            fits_as_lines = all(len(cells) == columns or cells == [""] for cells in literal_rows)
            has_doubled_quote = any('"' in cell and cell not in literal_rows[0] for cell in row)
            shows_quoting |= len(row) == columns and (has_doubled_quote or not fits_as_lines)
            shows_literal |= len(row) != columns and fits_as_lines
    except csv.Error:
        if not shows_quoting:
            return True
        shows_literal = True
    else:
        if first_doubt is None:
            return False  # both readings give the same rows
    if shows_quoting == shows_literal:
        example = f", as in {first_doubt!r:.80}" if first_doubt else ""
        raise CorpusError(
            f"{file}: cannot tell what its quotes mean{example}. If they are ordinary characters, "
            "add data.format=tsv. If they enclose cells, add data.format=csv"
        )
    return shows_literal


def _quoted_rows(lines: Iterable[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Read the table as CSV with tabs. Yield the lines of each row, and its cells."""
    row_lines: list[str] = []

    def noting_each(lines: Iterable[str]) -> Iterator[str]:
        chars = 0
        for line in lines:
            chars = len(line) + (chars if row_lines else 0)
            if chars > MAX_RECORD_CHARS:
                raise csv.Error("a quote is never closed")
            row_lines.append(line)
            yield line

    for row in csv.reader(noting_each(lines), delimiter="\t", strict=True):
        yield list(row_lines), row
        row_lines.clear()
