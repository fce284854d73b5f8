"""Reads whole records, with all their keys, from JSON, Parquet or a saved dataset."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from data.config import CorpusError, DataConfig
from data.readers import json_files, json_stream, parquet_files, saved_datasets, text_formats
from data.readers.records import BadRecord, BadRecords, JsonObject, checked_text

T = TypeVar("T")


def read(
    file: Path, config: DataConfig, convert: Callable[[Any], T], bad: BadRecords
) -> Iterator[T]:
    """Yield `convert` of each record. If that raises `BadRecord`, the record's place is added."""
    file_format = "saved" if file.is_dir() else text_formats.checked_format(file, config, True)
    if file_format == "json":
        yield from json_files.read_converted(file, lambda record: [convert(_plain(record))], bad)
        return
    if file_format not in ("saved", "parquet"):
        raise CorpusError(
            f"by its name, {file} is neither JSON nor Parquet. If it is JSON, add "
            "data.format=json. If not, convert it, or give a data.path that leaves it out"
        )
    rows = saved_datasets.read_rows(file) if file.is_dir() else parquet_files.read_rows(file)
    for number, row in enumerate(rows, start=1):
        try:
            yield convert(_without_gaps(row))
        except BadRecord as problem:
            bad.add(f"{file}, row {number}", problem)


def _without_gaps(value: Any) -> Any:
    """In a table, each object has the keys of all rows, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return [_without_gaps(item) for item in value] if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    """Return what `json.loads` would have made of a value. Refuses text that is not valid."""
    if isinstance(value, JsonObject):
        fields = {key: _plain(item) for key, item in value}
        if len(fields) < len(value):
            raise BadRecord("an object has the same key twice")
        return fields
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        checked_text(json_stream.checked(value))
    return float(value) if isinstance(value, Decimal) else value
