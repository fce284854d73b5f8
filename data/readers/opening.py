"""Opens a file as bytes or as text. `xopen` decompresses it, and Python's codecs decode it."""

import codecs
import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO, cast

from xopen import xopen

from data.config import CorpusError
from data.readers.files import LEAVE_OUT

HEAD_BYTES = 4096
# pzstd begins a file with a skippable frame, so xopen does not recognise the file as zstd.
PZSTD_MAGIC = b"\x50\x2a\x4d\x18"
# UTF-32 is tried first, because its little-endian mark begins with the bytes of UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextlib.contextmanager
def open_bytes(file: Path) -> Iterator[io.BufferedReader]:
    """Open a file and decompress it if needed. A read error becomes a `CorpusError` naming it."""
    try:
        # Given a file with no name, xopen goes by the content. A suffix is often wrong.
        with open(os.open(file, os.O_RDONLY), "rb") as raw:  # noqa: PTH123
            compression = "zst" if raw.peek().startswith(PZSTD_MAGIC) else None
            with xopen(raw, "rb", threads=0, format=compression) as handle:
                yield cast(io.BufferedReader, handle)  # each of its readers can peek
                # If a later stream in the file is damaged, bz2 and lzma stop with no error.
                if not handle.read(1) and raw.read(1):
                    raise OSError("its compressed data is damaged")
    except CorpusError:
        raise
    except Exception as error:  # the decompressors' errors share no base class
        raise CorpusError(f"cannot read {file}: {error}") from error


@contextlib.contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """Open a file as text, without its byte-order mark and with every line end as `\\n`.

    Invalid UTF-8 raises nothing here. It is read as lone surrogates, so that the caller can find
    it with `text.first_invalid` and name the line.
    """
    with open_bytes(file) as handle:
        encoding = encoding_of(file, handle.peek(HEAD_BYTES))
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        text = io.TextIOWrapper(handle, encoding, errors)
        try:
            yield text
        except UnicodeDecodeError as error:
            raise CorpusError(f"{file} is not valid {encoding}: {error.reason}") from error


def encoding_of(file: Path, head: bytes) -> str:
    """Return the encoding that the byte-order mark names, or else UTF-8. Refuses a binary file."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if b"\0" in head[:256]:
        raise CorpusError(
            f"{file} has a NUL byte near its start. If it is UTF-16 without a byte-order mark, or "
            "text with stray NULs, save it as UTF-8 without them. If it holds tokens, use "
            f"data=tokens. Otherwise it is binary. {LEAVE_OUT}"
        )
    return "utf-8-sig"


def raw_head(file: Path) -> bytes:
    """Return a file's first bytes as they are stored."""
    try:
        with file.open("rb") as handle:
            return handle.read(HEAD_BYTES)
    except OSError as error:
        raise CorpusError(f"cannot read {file}: {error}") from error


def unpacked_head(file: Path) -> bytes:
    """Return a file's first bytes after decompression."""
    with open_bytes(file) as handle:
        return handle.read(HEAD_BYTES)
