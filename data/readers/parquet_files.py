"""Reads documents from one column of a Parquet file."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from data.config import CorpusError
from data.readers import records
from data.readers.opening import open_bytes, raw_head, unpacked_head
from data.readers.records import BadRecord, BadRecords, InvalidText


def read_parquet(file: Path, field: str, bad: BadRecords) -> Iterator[str]:
    """Yield the text in the column `field` of each row."""
    with _open_table(file) as table:
        names = table.schema_arrow.names
        column = names[records.find_column(names, field)]
        batches = table.iter_batches(batch_size=64, columns=[column], use_threads=False)
        yield from texts_in_batches(file, batches, bad)


def read_rows(file: Path) -> Iterator[dict[str, Any]]:
    """Yield each row, with all its columns."""
    with _open_table(file) as table:
        for batch in table.iter_batches(batch_size=64, use_threads=False):
            yield from batch.to_pylist()


@contextlib.contextmanager
def _open_table(file: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with _open_seekable(file) as handle:
        try:
            # With a buffer size, pyarrow holds one page in memory, and not a whole row group.
            yield pyarrow.parquet.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False)
        except (BadRecord, pyarrow.ArrowException, OSError, UnicodeDecodeError) as problem:
            raise CorpusError(f"{file}: {problem}") from problem


def texts_in_batches(place: Path, batches: Iterable[Any], bad: BadRecords) -> Iterator[str]:
    """Yield the texts of Arrow batches that have one column."""
    values = (value for batch in batches for value in batch.column(0).to_pylist())
    for row, value in enumerate(values, start=1):
        if isinstance(value, bytes):  # some writers store text as a binary column
            value = value.decode(errors="surrogateescape")
        try:
            yield records.checked_text(value)
        except InvalidText:
            bad.add(f"{place}, row {row}", BadRecord("the bytes there are not valid UTF-8"))
        except BadRecord as problem:
            bad.add(f"{place}, row {row}", problem)


@contextlib.contextmanager
def _open_seekable(file: Path) -> Iterator[IO[bytes]]:
    """Open the file. If it is compressed, unpack it first, because Parquet is read from its end."""
    if raw_head(file) == unpacked_head(file):
        with file.open("rb") as plain:
            yield plain
        return
    with tempfile.TemporaryFile() as unpacked:
        with open_bytes(file) as handle:
            shutil.copyfileobj(handle, unpacked)
        yield unpacked
