"""Parses JSON that is not one record on each line, such as an array, with `ijson`.

This module adds what ijson lacks:

- Line numbers for messages, and a limit on a record's size.
- An error for half of a surrogate pair, which ijson turns into `?`.
- The `NaN` that Python's `json` writes for a missing value, which ijson refuses.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ijson

from data.config import CorpusError
from data.readers import records
from data.readers.opening import open_text
from data.readers.records import BadRecord, JsonObject
from data.readers.text import first_invalid

HALF_A_CHARACTER = (
    r"the text is not valid Unicode: an escape from \ud800 to \udfff lacks its other half, "
    "as when an emoji is cut in two"
)
_CHUNK_CHARS = 1 << 14  # more events at once would keep the garbage collector busy
_CONTAINERS = ("start_map", "start_array")
# These stand for invalid text while it is parsed. U+FDD0 is reserved for such private use.
_HALF_MARK = "\ufdd0half\ufdd0"
_BYTE_MARK = "\ufdd0byte\ufdd0"
_ESCAPES = re.compile(r"\\(?:(\\|u[dD][89abAB]..\\u[dD][c-fC-F])|u[dD][89a-fA-F]\w\w)")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD]")
# NaN as a key's value. The quote is neither escaped nor where a string can begin, so it ends a key.
_NOT_A_NUMBER = re.compile(r'":(?<=[^\\\s\[{,:"]":) *(?:NaN|-?Infinity)')

Event = tuple[str, Any]


def read_records(file: Path) -> Iterator[Any]:
    """Yield each top-level value, or for an array each of its items. Pass texts to `checked`."""
    with open_text(file) as handle:
        try:
            yield from _Parser(handle.read).records()
        except BadRecord as problem:
            raise CorpusError(f"{file}, line {line_of(file, None)}: {problem}") from problem


def checked(text: str) -> str:
    """Return a text from `read_records`. Refuses it if it was not valid Unicode in the file."""
    if _HALF_MARK in text:
        raise BadRecord(HALF_A_CHARACTER)
    if _BYTE_MARK in text:
        raise BadRecord(records.NOT_UTF8)
    return text


def line_of(file: Path, number: int | None) -> int:
    """Return the line on which a record begins, or with None, the line at which parsing fails."""
    with open_text(file) as handle:
        parser = _Parser(handle.readline)
        with contextlib.suppress(BadRecord):
            for count, _ in enumerate(parser.records(), start=1):
                if count == number:
                    return parser.record_line
        return parser.line


class _Parser:
    """Builds records from ijson's events. The lines are right only if `read` reads by line."""

    def __init__(self, read: Callable[[int], str]) -> None:
        self.line = 1
        self.record_line = 1
        self._read = read
        self._record_chars = 0  # read since the last record ended

    def records(self) -> Iterator[Any]:
        events = itertools.chain.from_iterable(self._event_lists())
        arrays = 0
        try:
            for event in events:
                if event[0] != "start_array":
                    yield self._record(event, events)
                    continue
                arrays += 1
                for index, item in enumerate(_until("end_array", events)):
                    # In rows like ["doc-1", "some text"], the id would be taken for a document too.
                    if arrays > 1 and index == 0 and item[0] != "start_map":
                        raise BadRecord(
                            "rows that are arrays do not say which item is the text; use objects"
                        )
                    yield self._record(item, events)
        except (ijson.JSONError, RecursionError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            if "invalid char" in cause and re.search("NaN|Infinity", str(error)):
                cause += ". If it is a NaN or an Infinity, save the file as JSON Lines"
            raise BadRecord(f"not valid JSON: {cause}") from error

    def _record(self, first: Event, events: Iterator[Event]) -> Any:
        self.record_line = self.line
        record = _value(first, events)
        self._record_chars = 0
        return record

    def _event_lists(self) -> Iterator[list[Event]]:
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        for chunk in filter(None, self._chunks()):
            parser.send(_for_ijson(chunk))
            yield events
            events.clear()
        parser.close()
        yield events

    def _chunks(self) -> Iterator[str]:
        """Yield the text. It is cut after a comma, a brace or a line end, so no escape is split."""
        rest = ""
        # ijson scans an unfinished string again after each read. Doubling keeps that time linear.
        while more := self._read(max(_CHUNK_CHARS, self._record_chars)):
            self._record_chars += len(more)
            text = rest + more
            end = max(text.rfind(character) for character in ",}\n") + 1
            rest = text[end:]
            yield text[:end]
            records.check_size(self._record_chars)
            self.line += more.endswith("\n")
        yield rest


def _value(first: Event, events: Iterator[Event]) -> Any:
    """Build the value that begins with an event. ijson's builder hides a repeated key."""
    kind, value = first
    if kind == "start_array":
        items = _until("end_array", events)
        return [_value(item, events) if item[0] in _CONTAINERS else item[1] for item in items]
    if kind != "start_map":
        return value
    pairs = []
    for kind, key in events:
        if kind == "end_map":
            break
        event = next(events)
        pairs.append((key, _value(event, events) if event[0] in _CONTAINERS else event[1]))
    return JsonObject(pairs)


def _until(kind: str, events: Iterator[Event]) -> Iterator[Event]:
    return iter(events.__next__, (kind, None))


def _for_ijson(text: str) -> bytes:
    """Encode a chunk, with a mark for each invalid character, and with null for NaN."""
    if _SURROGATE_ESCAPE.search(text):
        text = _ESCAPES.sub(lambda escape: escape[0] if escape[1] else _HALF_MARK, text)
    if first_invalid(text) is not None:
        text = re.sub("[\ud800-\udfff]", _BYTE_MARK, text)
    if "NaN" in text or "Infinity" in text:
        text = _NOT_A_NUMBER.sub('":null', text)
    return text.encode()
