"""Reads documents from JSON Lines or from a JSON array, with one record in memory at a time."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from data.readers import json_stream, records
from data.readers.opening import open_text
from data.readers.records import BadRecord, BadRecords, InvalidText, JsonObject

T = TypeVar("T")
Convert = Callable[[Any], list[T]]  # takes one record, and may raise `BadRecord`

_START_WITHIN_LINES = 1000
_SPACE = " \t\n\ufeff"  # files that were concatenated may each have a byte-order mark
# What `json.loads` calls. Given a hook, that function would build a new decoder for every line.
_decode = json.JSONDecoder(object_pairs_hook=JsonObject).raw_decode


def read_json(file: Path, field: str, bad: BadRecords = records.REFUSE) -> Iterator[str]:
    """Yield the text at `field` in each record of the file."""
    if _has_a_record_on_each_line(file):
        return _read_lines(file, lambda record: _texts_in(record, field), bad)
    return _read_stream(file, lambda each: [*map(json_stream.checked, _texts_in(each, field))], bad)


def read_converted(file: Path, convert: Convert[T], bad: BadRecords) -> Iterator[T]:
    """Yield what `convert` makes of each record. It must pass texts to `json_stream.checked`."""
    read = _read_lines if _has_a_record_on_each_line(file) else _read_stream
    return read(file, convert, bad)


def _has_a_record_on_each_line(file: Path) -> bool:
    """Return whether the file is JSON Lines, by its first line of JSON."""
    with open_text(file) as handle:
        lines = iter(lambda: handle.readline(1 << 16), "")
        starts = (line.lstrip(_SPACE) for line in itertools.islice(lines, _START_WITHIN_LINES))
        first = next((line for line in starts if line.startswith(("{", "[", '"'))), "")
    if first.startswith("["):
        return False
    try:
        _, end = _decode(first)
    except json.JSONDecodeError as error:
        goes_on = first.endswith("\n") and error.pos == len(first)
        return not goes_on
    except (RecursionError, ValueError):  # the reader of lines reports these
        return True
    # A program that writes no line ends puts all its records on one line.
    return first.endswith("\n") or not first[end:].lstrip().startswith("{")


def _read_lines(file: Path, convert: Convert[T], bad: BadRecords) -> Iterator[T]:
    limit = records.MAX_RECORD_CHARS + 1
    number = 0
    with open_text(file) as handle:
        while line := handle.readline(limit):
            number += 1
            try:
                records.check_size(len(line) - line.endswith("\n"))
                yield from _convert_line(line, convert)
            except BadRecord as problem:
                bad.add(f"{file}, line {number}", problem)
                while line and not line.endswith("\n"):  # the rest of a line that is too long
                    line = handle.readline(limit)


def _convert_line(line: str, convert: Convert[T]) -> list[T]:
    results = []
    rest = line
    try:
        # A line has two records where `cat` has joined a file that lacks its last line end.
        while rest := rest.strip(_SPACE):
            record, end = _decode(rest)
            results += convert(record)
            rest = rest[end:]
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise BadRecord(f"not valid JSON: {cause}") from error
    except (RecursionError, ValueError) as error:
        raise BadRecord(f"not valid JSON: {error}") from error
    except InvalidText as problem:
        if problem.character not in line:  # so it came from an escape, and not from a bad byte
            raise BadRecord(json_stream.HALF_A_CHARACTER) from problem
        raise
    return results


def _read_stream(file: Path, convert: Convert[T], bad: BadRecords) -> Iterator[T]:
    for number, record in enumerate(json_stream.read_records(file), start=1):
        try:
            yield from convert(record)
        except BadRecord as problem:
            # Finding a line means parsing the file again, which is too slow for each of many.
            place = f"record {number}" if bad.skips else f"line {json_stream.line_of(file, number)}"
            bad.add(f"{file}, {place}", problem)


def _texts_in(record: Any, field: str) -> list[str]:
    """Return the text at `field` in a record, or the record itself if it is a string.

    The field `a.b` means the key `b` of the object at `a`, or of each object in a list at `a`. But
    if the record has a key that is spelled `a.b`, that key is used.
    """
    if not isinstance(record, JsonObject):
        return [records.checked_text(record)]
    keys = [key for key, _ in record]
    outer_key, _, inner_field = field.partition(".")
    if not inner_field or records.matching_columns(keys, field):
        _, value = record[records.find_column(keys, field)]
        return [records.checked_text(value)]
    _, inner = record[records.find_column(keys, outer_key)]
    texts = []
    for item in inner if isinstance(inner, list) else [inner]:
        if not isinstance(item, JsonObject):
            raise BadRecord(f"data.field={field} leads into {outer_key}, which holds no object")
        texts += _texts_in(item, inner_field)
    return texts
