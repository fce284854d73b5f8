"""What the readers of records share: finding `data.field`, and what to do with a bad record.

In JSON, CSV and Parquet, each record (an object or a row) holds one document.

The `datasets` library reads them too, but it guesses types: it turns `NA` into null, `007` into 7
and a date into a timestamp. Its errors also name no line. Our readers keep a text as it is written.
"""

import json
import logging
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from data.config import CorpusError
from data.readers.text import first_invalid

log = logging.getLogger(__name__)

MAX_RECORD_CHARS = 1 << 24
NOT_UTF8 = "the text is not valid UTF-8. Save the file as UTF-8"
_MAX_SKIPS_NAMED = 5


class BadRecord(Exception):
    """Says what is wrong with a record. The reader catches it, and adds the file and the line."""


class MissingField(BadRecord):
    """The record lacks `data.field`."""


class InvalidText(BadRecord):
    """The text has a lone surrogate, which is `character`. The reader knows where it came from."""

    def __init__(self, character: str) -> None:
        super().__init__(NOT_UTF8)
        self.character = character


class BadRecords:
    """Refuses the first bad record, or with `skips`, counts them all and names the first few."""

    def __init__(self, skips: bool = False, is_quiet: bool = False) -> None:
        self.skips = skips
        self.count = 0
        self.first: list[str] = []
        self._is_quiet = is_quiet

    def add(self, place: str, problem: BadRecord) -> None:
        """Report a record after which the reader can go on. `place` is its file and its line."""
        if not self.skips:
            advice = "To leave such records out, add data.skip_bad_records=true"
            if isinstance(problem, MissingField):
                advice = "Set data.field, or if only some lack it, add data.skip_bad_records=true"
            raise CorpusError(f"{place}: {problem}. {advice}") from problem
        self.count += 1
        if self.count <= _MAX_SKIPS_NAMED:
            self.first.append(f"{place}: {problem}")
            if not self._is_quiet:
                log.warning("skipping %s", self.first[-1])


REFUSE = BadRecords()  # it never counts, so all callers can share it


class JsonObject(tuple[tuple[str, Any], ...]):
    """The key-value pairs of a JSON object. A dict would hide a key that appears twice."""


def check_size(chars: int) -> None:
    """Refuse a record of `chars` characters if that is over the limit."""
    if chars > MAX_RECORD_CHARS:
        raise BadRecord(
            f"a record is over the limit of {MAX_RECORD_CHARS:,} characters, or its quote is never "
            "closed. Put one document on each line, or in a plain text file, which may have any "
            "size"
        )


def checked_text(value: object) -> str:
    """Return a field's value without a byte-order mark. Refuses a value that is not valid text."""
    if not isinstance(value, str):
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, JsonObject) for item in items):
            raise BadRecord(
                "found an object, or a list of objects, in place of text. To read the key b of "
                "each object at a, set data.field=a.b"
            )
        raise BadRecord(f"found {_describe(value):.40} in place of text")
    check_size(len(value))
    invalid_at = first_invalid(value)
    if invalid_at is not None:
        raise InvalidText(value[invalid_at])
    return value.removeprefix("\ufeff")


def _describe(value: object) -> str:
    return str(value) if isinstance(value, Decimal) else json.dumps(value, default=str)


def matching_columns(names: Sequence[str], field: str) -> list[int]:
    """Return the indices of the names that equal `field`.

    If none is exactly equal, letter case and the spaces around a name are ignored.
    """
    exact = [index for index, name in enumerate(names) if name == field]
    if exact:
        return exact
    wanted = field.casefold()
    return [index for index, name in enumerate(names) if name.strip().casefold() == wanted]


def find_column(names: Sequence[str], field: str) -> int:
    """Return the index of the one name that matches `field`. Refuses none, or more than one."""
    matches = matching_columns(names, field)
    if len(matches) > 1:
        raise BadRecord(f"data.field={field} is there {len(matches)} times")
    if not matches:
        listed = ", ".join(repr(name) for name in names)
        raise MissingField(f"data.field={field} is none of {listed:.200}")
    return matches[0]
