"""Finding and decoding the user's text files, a bounded piece at a time."""

import codecs
import glob
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from data.config import CorpusError

log = logging.getLogger(__name__)

PIECE_CHARS = 1 << 18

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_PLAIN_TEXT = {".jsonl", ".json", ".csv", ".tsv", ".parquet", ".gz", ".zst", ".zip", ".pdf"}
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" leaves


class Piece(NamedTuple):
    text: str
    ends_document: bool


def find_files(pattern: str) -> list[Path]:
    """The files that a path or glob names, in a fixed order. Folders are read recursively."""
    path = Path(pattern).expanduser()
    if path.exists():
        matches = [path]
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    files = sorted({file for match in matches for file in _files_in(match)})
    if not files:
        raise CorpusError(f"data.path: found no files at {pattern}")
    return files


def _files_in(path: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise CorpusError(f"data.path: {path} is neither a regular file nor a folder")
    elif path.resolve() not in ancestors:  # a link may lead back up
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _files_in(child, ancestors | {path.resolve()})


def encoding_of(file: Path) -> str:
    """Tell a file's encoding from its first bytes, and refuse what is not plain text."""
    if file.suffix.lower() in _NOT_PLAIN_TEXT:
        raise CorpusError(
            f"{file} is not plain text. Leave it out with a glob such as data.path='corpus/*.txt', "
            "or read Parquet with data=hub"
        )
    with file.open("rb") as handle:
        head = handle.read(256)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if b"\0" in head:
        raise CorpusError(f"{file} is binary, or UTF-16 without a byte-order mark")
    return "utf-8-sig"


def read_document(file: Path, *, raw_bytes_ok: bool) -> Iterator[Piece]:
    """One file as one document, with no byte-order mark and with every line end as `\\n`."""
    return cut_document(_decode(file, raw_bytes_ok))


def _decode(file: Path, raw_bytes_ok: bool) -> Iterator[str]:
    encoding = encoding_of(file)
    errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
    line, warned = 1, False
    with file.open(encoding=encoding, errors=errors) as handle:
        try:
            while text := handle.read(PIECE_CHARS):
                if not warned and not text.isascii() and (bad := _UNDECODED_BYTE.search(text)):
                    bad_line = line + text.count("\n", 0, bad.start())
                    problem = f"{file}, line {bad_line}: not valid UTF-8"
                    if not raw_bytes_ok:
                        raise CorpusError(
                            f"{problem}. Convert the file, or use data.tokenizer=byte"
                        )
                    log.warning("%s; the byte tokenizer keeps such bytes as they are", problem)
                    warned = True
                line += text.count("\n")
                yield text
        except UnicodeDecodeError as error:
            raise CorpusError(f"{file}, line {line} or later: not valid {encoding}") from error


def cut_document(chunks: Iterable[str]) -> Iterator[Piece]:
    """Cut a document into pieces between words, where a tokenizer would cut it anyway."""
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
