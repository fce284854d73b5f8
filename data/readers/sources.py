"""The sources of text: PyTorch's own source code, the user's files, a URL, or a dataset."""

import glob
import hashlib
import http.client
import importlib.util
import logging
import os
import re
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data import remote
from data.config import CorpusError, DataConfig
from data.durable import new_draft, publish, remove_drafts
from data.lease import Lease, do_once
from data.readers.csv_files import read_csv
from data.readers.files import encoding_of, file_identity, find_files, format_of
from data.readers.json_files import read_json
from data.readers.parquet_files import read_parquet
from data.readers.text import Piece, cut_document, read_document

log = logging.getLogger(__name__)

TORCH_SUBPACKAGES = ("autograd", "distributions", "nn", "optim", "utils")
# Each reader takes a file and `data.field`, and yields the text of each record.
RECORD_READERS: dict[str, Callable[[Path, str], Iterator[str]]] = {
    "json": read_json,
    "csv": read_csv,
    "parquet": read_parquet,
}
_SPLIT_NAMES = ("train", "validation", "valid", "val", "dev", "test")


@dataclass
class Source:
    """Text that can be read more than once.

    Args:
        identity: JSON values for the cache key. They change when the text does, and are known
            without reading it.
        read: Yields the text from its start. Every call must yield the same pieces, because a
            preparation that was killed resumes by counting them.
    """

    identity: Any
    read: Callable[[], Iterator[Piece]]


def open_source(config: DataConfig, cache: Path, outputs: list[Path]) -> Source:
    """Return the source that the config names. Refuses a path that includes any of `outputs`."""
    if config.source == "torch":
        return _torch_source()
    if config.source == "hub":
        return _hub_source(config)
    if config.path:
        files = find_files(config.path)
        for output in outputs:
            if _includes_output(config.path, output, files):
                raise CorpusError(
                    f"data.path={config.path} includes {output}, which ftgpt writes to. "
                    "Name a narrower folder or glob, or move run.dir and data.cache_dir out of it"
                )
    else:
        files = [_download(config, cache)]
    identity = [[file_identity(file) for file in files], config.format, config.field]
    return Source(identity, lambda: _read_files(files, config))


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


def _read_files(files: list[Path], config: DataConfig) -> Iterator[Piece]:
    formats = [format_of(file) if config.format == "auto" else config.format for file in files]
    _check_files(files, formats, config.field)
    for file, file_format in zip(files, formats, strict=True):
        if file_format == "text":
            yield from read_document(file, raw_bytes_ok=config.tokenizer == "byte")
        else:
            for text in RECORD_READERS[file_format](file, config.field):
                yield from cut_document([text])


def _check_files(files: list[Path], formats: list[str], field: str) -> None:
    """Read the start of each file, to refuse a bad one now and not after hours on the others."""
    plain_files = []
    for file, file_format in zip(files, formats, strict=True):
        if file_format == "text":
            encoding_of(file)  # refuses a binary file
            plain_files.append(file)
        else:
            next(RECORD_READERS[file_format](file, field), None)
    if 0 < len(plain_files) < len(files):
        log.warning(
            "%d of %d files are read as plain text, such as %s",
            len(plain_files),
            len(files),
            plain_files[0],
        )
    if plain_files == files and field != DataConfig.field:
        raise CorpusError(
            f"data.field={field}, but by its name {files[0]} is plain text. "
            "Add data.format=json or data.format=csv"
        )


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
    return Source(identity, lambda: _read_files(files, DataConfig()))


def _download(config: DataConfig, cache: Path) -> Path:
    """Download `config.url` into the cache unless it is there, and return the file."""
    url = config.url
    assert url and config.sha256
    target = cache / f"download-{config.sha256}.txt"

    def download(_: Lease) -> None:
        draft = new_draft(target)
        try:
            checksum = remote.retrying(lambda: _fetch(url, draft))
            if checksum != config.sha256:
                raise ValueError(f"its sha256 is {checksum}, not {config.sha256}")
            # A second copy must not replace the first, whose times are in its corpus's cache key.
            publish(draft, target)
        except (OSError, ValueError, http.client.HTTPException) as error:
            remote.raise_if_outage(error, url)
            raise CorpusError(
                f"cannot fetch {url}: {error}. Pass a copy of it as data.path=FILE"
            ) from error
        finally:
            draft.unlink(missing_ok=True)
        remove_drafts(target)

    do_once(target, f"download {url}", download, lock=target.with_suffix(".lock"))
    return target


def _fetch(url: str, file: Path) -> str:
    """Copy `url` to `file`, and return the SHA-256 of its bytes."""
    checksum = hashlib.sha256()
    with urllib.request.urlopen(url, timeout=30) as reply, file.open("wb") as out:
        while chunk := reply.read(1 << 20):
            checksum.update(chunk)
            out.write(chunk)
        # urllib takes a broken connection for the file's end. `length` is what was still to come.
        if getattr(reply, "length", None):
            raise ConnectionError(f"the connection broke, with {reply.length:,} bytes to go")
    return checksum.hexdigest()


def _hub_source(config: DataConfig) -> Source:
    """Return a dataset that is on the Hugging Face Hub, or in local Parquet files."""
    path = config.path
    assert path
    # A dataset's name is `name` or `owner/name`. We take anything that looks like a path for one.
    is_local = Path(path).exists() or path.startswith(("/", ".", "~")) or "*" in path
    if is_local:
        files = _local_dataset_files(path, config.split)
        identity = [file_identity(file) for file in files]
    else:
        files = []
        identity = [[path, config.subset, config.split]]
    return Source([identity, config.field], lambda: _read_dataset(config, files))


def _local_dataset_files(path: str, split: str) -> list[Path]:
    """Return the Parquet files at `path`. If they are named for splits, only those of `split`."""
    files = [file for file in find_files(path) if file.suffix.lower() == ".parquet"]
    if not files:
        raise CorpusError(f"data.path: found no .parquet files at {path}")
    folder = Path(path).expanduser()
    if not folder.is_dir():
        return files

    def words_in(file: Path) -> set[str]:
        return set(re.split(r"[^a-z]+", str(file.relative_to(folder)).lower()))

    # A downloaded dataset has its test split in the same folder, and we must not train on that.
    if any(words_in(file) & {*_SPLIT_NAMES, split} for file in files):
        files = [file for file in files if split in words_in(file)]
        if not files:
            raise CorpusError(f"no file in {path} is named for data.split={split}")
    return files


def _read_dataset(config: DataConfig, files: list[Path]) -> Iterator[Piece]:
    """Stream rows with `datasets`: from `files` if there are any, and otherwise from the Hub."""
    # Without this, `datasets` reports even the loading of local files to the Hub.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets  # imported only here, because it takes seconds

    try:
        if files:
            paths = [glob.escape(str(file.resolve())) for file in files]
            rows = datasets.load_dataset("parquet", data_files=paths, split="train", streaming=True)
        else:
            # Once the rows flow, `datasets` retries a failed read by itself.
            rows = remote.retrying(
                lambda: datasets.load_dataset(
                    config.path, config.subset, split=config.split, streaming=True
                )
            )
        for number, row in enumerate(rows, start=1):
            if config.field not in row:
                raise ValueError(f"data.field={config.field} is none of {', '.join(row)}")
            text = row[config.field]
            if not isinstance(text, str):
                raise ValueError(f"row {number} holds {text!r:.40} in place of text")
            yield from cut_document([text.removeprefix("\ufeff")])
    except Exception as error:  # the errors of datasets, pyarrow and HTTP share no base class
        remote.raise_if_outage(error, f"the dataset {config.path}")
        raise CorpusError(f"cannot read the dataset {config.path}: {error}") from error
