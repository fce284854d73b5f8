"""Chooses the reader for a file of text, and refuses a file that is something else.

The file's name decides the format, because plain text may well begin like JSON or CSV. The content
can get a file refused, but it chooses no reader. The one exception is Parquet, which is known by
its first bytes.
"""

import re
from pathlib import Path

from data.config import CorpusError, DataConfig
from data.readers import signatures
from data.readers.files import LEAVE_OUT
from data.readers.opening import HEAD_BYTES, encoding_of, open_text, raw_head, unpacked_head
from data.readers.records import MAX_RECORD_CHARS

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_UNSUPPORTED_SUFFIXES = (".zip", ".tar", ".tgz", ".7z", ".pdf", ".docx", ".xlsx")
_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
_FORMATS[".parquet"] = "parquet"
# Unlike `.html` or `.ipynb`, these suffixes say nothing about what the text is.
_NEUTRAL_SUFFIX = re.compile(
    r"(\.(txt|text|raw|tokens|bin|data?|out|log|part|tmp|bak|jl|jsonlines|[\d_-]+"
    r"|train|val|valid|validation|dev|test))?"
)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*",\s*"')
_JSON_LINE_START = re.compile(r'\s*\{ ?"')
_TWO_JSON_LINES = re.compile(r'\s*\{ ?".*\}\s*\n\{ ?"')
_CONTROL_CHARACTERS = re.compile("[\0-\x06\x0e-\x1a\x1c-\x1f]")
# A tenth of random bytes are those control characters, and text has almost none.
_BINARY_SHARE = 0.04


def format_by_name(file: Path) -> str:
    """Return `text`, `json`, `csv` or `parquet`."""
    return _FORMATS.get(_suffix(file), "text")


def has_neutral_name(file: Path) -> bool:
    """Return whether the name is that of a dump of text, and not of source code or a web page."""
    return bool(_NEUTRAL_SUFFIX.fullmatch(_suffix(file)))


def _suffix(file: Path) -> str:
    """Return the suffix that the file would have if it were unpacked."""
    suffix = file.suffix.lower()
    return file.with_suffix("").suffix.lower() if suffix in _COMPRESSED_SUFFIXES else suffix


def checked_format(file: Path, config: DataConfig, checks_content: bool) -> str:
    """Return the format in which to read a file. Refuses a file that cannot be text of it."""
    head = unpacked_head(file)
    kind = signatures.kind_of(head)
    is_auto = config.format == "auto"
    file_format = config.format
    if is_auto:
        file_format = "parquet" if kind is signatures.PARQUET else format_by_name(file)
    if checks_content and kind and (kind, file_format) != (signatures.PARQUET, "parquet"):
        raise signatures.refusal(file, kind, "text")
    if is_auto and _suffix(file) in _UNSUPPORTED_SUFFIXES:
        raise CorpusError(
            f"{file}: ftgpt reads no {_suffix(file)} files. {LEAVE_OUT}, or convert it"
        )
    if file_format != "text":
        signatures.refuse_web_page(file, head.decode("utf-8-sig", "replace"))
        return file_format

    # A browser may unpack a download and keep its name. The other readers can check such a file,
    # but as plain text, even a server's error message would be accepted.
    if is_auto and file.suffix.lower() in _COMPRESSED_SUFFIXES and head == raw_head(file):
        raise CorpusError(f"{file} is not compressed. Is it a failed download? If not, rename it")
    start = head.decode(encoding_of(file, head), "replace")
    if checks_content:
        _refuse_binary(file, start)
        if is_auto:
            _refuse_other_text(file, start, config.field)
    return file_format


def _refuse_binary(file: Path, start: str) -> None:
    is_undecodable = "\ufffd" in start[:-1] or "\0" in start  # the last one may be cut in half
    if is_undecodable and len(_CONTROL_CHARACTERS.findall(start)) > _BINARY_SHARE * len(start):
        raise CorpusError(f"{file} is binary. {LEAVE_OUT}; if it holds tokens, use data=tokens")


def _refuse_other_text(file: Path, start: str, field: str) -> None:
    """Refuse records or a web page under a name that makes them plain text."""
    is_neutral = has_neutral_name(file)
    as_it_is = "To train on it as it is, add data.format=text"
    if is_neutral:
        signatures.refuse_web_page(file, start, f". {as_it_is}")
    suffixes = {suffix.lower() for suffix in file.suffixes}  # all of them, as in `a.csv.old`
    may_be_dump = is_neutral or not suffixes.isdisjoint([*_COMPRESSED_SUFFIXES, *_FORMATS])
    if (may_be_dump and _JSON_START.match(start)) or _has_two_json_lines(file, start):
        content, file_format = "JSON Lines or other JSON", "json"
    elif may_be_dump and _is_csv_header(start.partition("\n")[0], field):
        content, file_format = "CSV", "csv"
    else:
        return
    raise CorpusError(
        f"{file} begins like {content}, but by its name it is plain text. To read data.field of "
        f"each record, add data.format={file_format}, or give it the suffix .{file_format}. "
        f"{as_it_is}"
    )


def _has_two_json_lines(file: Path, start: str) -> bool:
    if not _JSON_LINE_START.match(start):
        return False
    with open_text(file) as handle:  # the first record may be longer than `start`
        text = handle.readline(MAX_RECORD_CHARS) + handle.read(HEAD_BYTES)
    return bool(_TWO_JSON_LINES.match(text))


def _is_csv_header(line: str, field: str) -> bool:
    if field.casefold() not in line.casefold():
        return False
    names = [cell.strip('"').casefold() for cell in re.split("[,;\t|]", line.rstrip())]
    return len(names) > 1 and field.casefold() in names and not any(" " in name for name in names)
