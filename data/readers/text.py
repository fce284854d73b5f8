"""Reads plain text, and cuts documents into pieces so that a huge file needs little memory."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from data.config import CorpusError
from data.readers.opening import open_text

log = logging.getLogger(__name__)

PIECE_CHARS = 1 << 18

# Matches everything before the last single space between two words.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


class Piece(NamedTuple):
    """A document, or a part of one, of at most `PIECE_CHARS` characters."""

    text: str
    ends_document: bool


def first_invalid(text: str) -> int | None:
    """Return the index of the first character that `open_text` could not decode, or None."""
    if text.isascii():
        return None
    try:
        text.encode()  # fails on a lone surrogate, which is how such characters are read
    except UnicodeEncodeError as error:
        return error.start
    return None


def read_document(file: Path, *, raw_bytes_ok: bool) -> Iterator[Piece]:
    """Read a whole file as one document. With `raw_bytes_ok`, invalid UTF-8 is only a warning."""
    return cut_document(_read_chunks(file, raw_bytes_ok))


def _read_chunks(file: Path, raw_bytes_ok: bool) -> Iterator[str]:
    line = 1
    warned = False
    with open_text(file) as handle:
        encoding = handle.encoding.removesuffix("-sig").upper()
        while text := handle.read(PIECE_CHARS):
            invalid_at = None if warned else first_invalid(text)
            if invalid_at is not None:
                invalid_line = line + text.count("\n", 0, invalid_at)
                problem = f"{file}, line {invalid_line}: not valid {encoding}"
                if encoding != "UTF-8":
                    raise CorpusError(problem)
                if not raw_bytes_ok:
                    raise CorpusError(f"{problem}. Convert the file, or use data.tokenizer=byte")
                log.warning("%s; the byte tokenizer keeps such bytes as they are", problem)
                warned = True
            line += text.count("\n")
            yield text


def cut_records(texts: Iterable[str]) -> Iterator[Piece]:
    """Cut each text, as a document of its own."""
    for text in texts:
        if len(text) > PIECE_CHARS:
            yield from cut_document([text])
        elif text:
            yield Piece(text, True)


def cut_document(chunks: Iterable[str]) -> Iterator[Piece]:
    """Join the chunks of one document, and cut it into pieces. An empty document gives none.

    Where possible, a cut is made between two words. A tokenizer splits the text there anyway, so
    the cut does not change the tokens.
    """
    rest = ""
    for chunk in chunks:
        rest += chunk
        start = 0
        while len(rest) - start > PIECE_CHARS:
            words = _UP_TO_LAST_WORD.match(rest, start, start + PIECE_CHARS)
            end = words.end() if words else start + PIECE_CHARS
            yield Piece(rest[start:end], ends_document=False)
            start = end
        rest = rest[start:]
    if rest:
        yield Piece(rest, ends_document=True)
