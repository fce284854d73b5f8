"""`data=hub`: streams a dataset from the Hugging Face Hub at one commit, or from a local copy."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from data.config import CorpusError, DataConfig
from data.readers import saved_datasets, signatures
from data.readers.files import find_files
from data.readers.records import BadRecord, BadRecords
from data.reading import Reading
from ft.base import remote

_SPLIT_NAMES = ("train", "validation", "valid", "val", "dev", "test")


def open_dataset(
    config: DataConfig, reading: Reading
) -> tuple[Any, Callable[[BadRecords], Iterator[str]]]:
    """Return the dataset's identity for the cache key, and a function that yields its texts."""
    if _is_local(config):
        files = _local_files(str(config.path), config.split)
        identity = [saved_datasets.identity(file) for file in files]
        return [identity, config.field], lambda bad: _read_local(config, files, bad)
    revision = reading.revisions.get(revision_key(config) or "", config.revision)
    name = [config.path, config.subset, config.split]
    if revision:
        name.append(revision)

    def load(datasets: Any) -> Any:
        # Once the rows flow, `datasets` retries a failed read by itself.
        return remote.retrying(
            lambda: datasets.load_dataset(
                config.path, config.subset, split=config.split, revision=revision, streaming=True
            )
        )

    return [[name], config.field], lambda bad: _read_rows(config, load, bad)


def revision_key(config: DataConfig) -> str | None:
    """Return the dataset's key in `Reading.revisions`, or None for a source with no revisions."""
    if config.source != "hub" or _is_local(config):
        return None
    name = str(config.path).removeprefix("hf://datasets/")
    is_repository = name.count("/") <= 1  # a bucket's path is longer
    return f"datasets/{name}@{config.revision or 'main'}" if is_repository else None


def current_commit(config: DataConfig) -> str:
    """Ask the Hub which commit `data.revision` means now."""
    if re.fullmatch("[0-9a-f]{40}", config.revision or ""):
        return str(config.revision)
    import huggingface_hub

    name = str(config.path).removeprefix("hf://datasets/")
    try:
        info = remote.retrying(
            lambda: huggingface_hub.dataset_info(name, revision=config.revision, timeout=30)
        )
    except Exception as error:  # the errors of the Hub and of HTTP share no base class
        remote.raise_if_outage(error, f"the dataset {config.path}")
        raise CorpusError(f"cannot read the dataset {config.path}: {error}") from error
    return str(info.sha)


def _is_local(config: DataConfig) -> bool:
    """A dataset's name is `name` or `owner/name`. Anything that looks like a path is local."""
    path = str(config.path)
    return Path(path).exists() or path.startswith(("/", ".", "~")) or "*" in path


def _local_files(path: str, split: str) -> list[Path]:
    """Return the Parquet files or else the saved datasets. Of named splits, only `split`."""
    found = find_files(path)
    files = [file for file in found if file.suffix.lower() == ".parquet"]
    files = files or [folder for folder in saved_datasets.group(found) if folder.is_dir()]
    if not files:
        raise CorpusError(
            f"data.path: found no .parquet files and no saved dataset at {path}. "
            "For other files, use data=text"
        )
    folder = Path(path).expanduser()
    if not folder.is_dir():
        return files
    if folder / split in files:  # a split of a saved `DatasetDict`
        return [folder / split]

    def words_in(file: Path) -> set[str]:
        return set(re.split(r"[^a-z]+", str(file.relative_to(folder)).lower()))

    # A downloaded dataset has its test split in the same folder, and we must not train on that.
    if any(words_in(file) & {*_SPLIT_NAMES, split} for file in files):
        files = [file for file in files if split in words_in(file)]
        if not files:
            raise CorpusError(f"no file in {path} is named for data.split={split}")
    return files


def _read_local(config: DataConfig, files: list[Path], bad: BadRecords) -> Iterator[str]:
    if files[0].is_dir():
        for folder in files:
            yield from saved_datasets.read_texts(folder, config.field, bad)
        return
    for file in files:
        signatures.refuse_placeholder(file)
    paths = [glob.escape(str(file.resolve())) for file in files]

    def load(datasets: Any) -> Any:
        return datasets.load_dataset("parquet", data_files=paths, split="train", streaming=True)

    yield from _read_rows(config, load, bad)


def _read_rows(config: DataConfig, load: Callable[[Any], Any], bad: BadRecords) -> Iterator[str]:
    """Yield the text of each row. `load` takes the `datasets` module, and returns the rows."""
    # Without this, `datasets` reports even the loading of local files to the Hub.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets  # imported only here, because it takes seconds

    try:
        for number, row in enumerate(load(datasets), start=1):
            if config.field not in row:
                raise ValueError(f"data.field={config.field} is none of {', '.join(row)}")
            text = row[config.field]
            if isinstance(text, str):
                yield text.removeprefix("\ufeff")
            else:
                problem = BadRecord(f"row {number} holds {text!r:.40} in place of text")
                bad.add(f"the dataset {config.path}", problem)
    except CorpusError:
        raise
    except Exception as error:  # the errors of datasets, pyarrow and HTTP share no base class
        remote.raise_if_outage(error, f"the dataset {config.path}")
        raise CorpusError(f"cannot read the dataset {config.path}: {error}") from error
