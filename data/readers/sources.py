"""The sources of text: PyTorch's own source code, the user's files, a URL, or a dataset."""

import functools
import hashlib
import importlib.util
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data.config import CorpusError, DataConfig
from data.readers import csv_files, hub_datasets, saved_datasets, signatures, splits, text_formats
from data.readers.downloads import download
from data.readers.files import file_identity, find_files
from data.readers.json_files import read_json
from data.readers.opening import raw_head
from data.readers.parquet_files import read_parquet
from data.readers.records import BadRecords
from data.readers.text import Piece, cut_records, read_document
from data.reading import Reading

log = logging.getLogger(__name__)

TORCH_SUBPACKAGES = ("autograd", "distributions", "nn", "optim", "utils")

Read = Callable[[BadRecords], Iterator[Piece]]


@dataclass
class Source:
    """Text that can be read more than once.

    Args:
        identity: JSON values for the cache key. They change when the text does, and are known
            without reading it.
        read: Yields the text from its start. Every call must yield the same pieces, because a
            preparation that was killed resumes by counting them.
        read_held_out: The same for the validation files, if there are any.
        is_as_in_version_1: Returns whether `Reading` version 1 gave the same text for this
            identity. It may open the files, and refuses what a preparation would refuse at once.
    """

    identity: Any
    read: Read
    read_held_out: Read | None = None
    is_as_in_version_1: Callable[[], bool] = lambda: True


def open_source(config: DataConfig, cache: Path, outputs: list[Path], reading: Reading) -> Source:
    """Return the source that the config names. Refuses a path that includes any of `outputs`."""
    if config.source == "torch":
        return _torch_source()
    if config.source == "hub":
        identity, read = hub_datasets.open_dataset(config, reading)
        return Source(identity, lambda bad: cut_records(read(bad)))
    if not config.path:
        return _files_source([download(config, cache)], config, reading)
    return _files_source(_own_files(config, outputs), config, reading)


def conversation_files(config: DataConfig, outputs: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the files or saved datasets of `data=chat` to train on, and those to hold out."""
    files = saved_datasets.group(_own_files(config, outputs))
    records = [file for file in files if file.name not in splits.DATASET_CARD_FILES]
    return splits.split_text(records or files, config)


def _own_files(config: DataConfig, outputs: list[Path]) -> list[Path]:
    assert config.path
    files = find_files(config.path)
    for output in outputs:
        if _includes_output(config.path, output, files):
            raise CorpusError(
                f"data.path={config.path} includes {output}, which ftgpt writes to. "
                "Name a narrower folder or glob, or move run.dir and data.cache_dir out of it"
            )
    return files


def _includes_output(pattern: str, output: Path, files: list[Path]) -> bool:
    """Return whether files written to `output` would be read as text, now or at the next launch."""
    source = Path(pattern).expanduser().resolve()
    output = output.resolve()
    if source.is_dir():
        if not output.is_relative_to(source):
            return False
        is_hidden = any(part.startswith(".") for part in output.relative_to(source).parts)
        return not is_hidden
    if source.exists():  # one file, which the user has named on purpose
        return False
    return any(file.resolve().is_relative_to(output) for file in files)  # the matches of a glob


def _files_source(files: list[Path], config: DataConfig, reading: Reading) -> Source:
    if reading.reads_saved_datasets:
        files = saved_datasets.group(files)
    train, held_out = files, list[Path]()
    if reading.keeps_splits_apart:
        train, held_out = splits.split_text(files, config)
    used = [*train, *held_out]

    @functools.cache
    def formats() -> dict[Path, str]:
        return _checked_formats(used, config, reading)

    def reader_of(part: list[Path]) -> Read:
        return lambda bad: _read_files({file: formats()[file] for file in part}, config, bad)

    def is_as_in_version_1() -> bool:
        """Version 1 did not unpack xz and bzip2. It took the compressed bytes for text."""
        kinds = {signatures.kind_of(raw_head(file)) for file in formats()}
        return not kinds & {signatures.XZ, signatures.BZIP2}

    identity: list[Any] = [[saved_datasets.identity(file) for file in used]]
    identity += [config.format, config.field]
    if config.columns:
        identity.append({"columns": config.columns})
    if held_out:
        identity.append({"held_out": len(held_out)})
    read_held_out = reader_of(held_out) if held_out else None
    return Source(identity, reader_of(train), read_held_out, is_as_in_version_1)


def _checked_formats(files: list[Path], config: DataConfig, reading: Reading) -> dict[Path, str]:
    """Read the start of each file, to refuse a bad one now and not after hours on the others."""
    formats = {}
    for file in files:
        if file.is_dir():
            formats[file] = "saved"
        else:
            formats[file] = text_formats.checked_format(file, config, reading.checks_content)
        if formats[file] == "csv" and config.format == "auto" and reading.reads_literal_quotes:
            formats[file] = csv_files.format_of(file, config.field, config.columns)
        if formats[file] != "text":
            bad = BadRecords(config.skip_bad_records, is_quiet=True)
            next(_read_records(file, formats[file], config, bad), None)
    if config.columns and not {"csv", "tsv"} & set(formats.values()):
        raise CorpusError(
            f"data.columns is for tables, and by its name {files[0]} is none. "
            "Add data.format=csv or data.format=tsv"
        )
    plain_files = [file for file in files if formats[file] == "text"]
    if 0 < len(plain_files) < len(files):
        log.warning(
            "%d of %d files are read as plain text, such as %s",
            len(plain_files),
            len(files),
            plain_files[0],
        )
    if plain_files == files and config.field != DataConfig.field:
        raise CorpusError(
            f"data.field={config.field}, but by its name {files[0]} is plain text. "
            "Add data.format=json or data.format=csv"
        )
    return formats


def _read_files(formats: dict[Path, str], config: DataConfig, bad: BadRecords) -> Iterator[Piece]:
    for file, file_format in formats.items():
        if file_format == "text":
            yield from read_document(file, raw_bytes_ok=config.tokenizer == "byte")
        else:
            yield from cut_records(_read_records(file, file_format, config, bad))


def _read_records(
    file: Path, file_format: str, config: DataConfig, bad: BadRecords
) -> Iterator[str]:
    """Yield the text at `data.field` of each record."""
    if file_format in ("csv", "tsv"):
        return csv_files.read_csv(file, config.field, bad, config.columns, file_format == "csv")
    readers = {"json": read_json, "parquet": read_parquet, "saved": saved_datasets.read_texts}
    return readers[file_format](file, config.field, bad)


def _torch_source() -> Source:
    """Return some of PyTorch's Python files. They are the default corpus, and need no download."""
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    root = Path(spec.origin).parent
    names = [
        file.relative_to(root).as_posix()
        for package in TORCH_SUBPACKAGES
        for file in (root / package).rglob("*.py")
    ]
    # Sort by a hash to mix the subpackages. The end of a corpus is held out for validation, and in
    # name order all of it would come from one subpackage.
    names.sort(key=lambda name: hashlib.sha256(name.encode()).digest())
    files = [root / name for name in names]
    identity = [file_identity(file) for file in files]
    formats = dict.fromkeys(files, "text")
    return Source(identity, lambda bad: _read_files(formats, DataConfig(), bad))
