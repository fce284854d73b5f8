"""Finds the corpus for a config in the cache, and builds it there if it is missing.

Each corpus has a folder in the cache, named by a hash of everything that decides its tokens. A
lease lets one process build it while the others wait. `corpus.json` is written last, so a corpus is
complete if that file exists.
"""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

from data import token_corpora, tokenizing
from data.config import CorpusError, DataConfig
from data.corpus import FORMAT, INDEX, Corpus, damaged
from data.drafts import remove_leftovers
from data.durable import exists_now, wait_until_visible, write_atomically
from data.lease import Lease, do_once
from data.readers import hub_datasets, saved_datasets, splits, token_files
from data.readers.files import file_identity
from data.readers.sources import Source, open_source
from data.reading import Reading
from data.shard import BadFileError
from data.tokenizer import tokenizer_file

log = logging.getLogger(__name__)


def prepare(
    config: DataConfig,
    outputs: Iterable[Path] = (),
    rehash: bool = True,
    reading: Reading | None = None,
) -> Corpus:
    """Return the corpus that the config describes, and build it first if it is not in the cache.

    Several processes may call this at once. Raises `CorpusError` if the data cannot be used.

    Args:
        config: The source, the tokenizer and the cache folder.
        outputs: Folders that the caller writes to. A `config.path` that includes one is refused,
            because the run's own logs would become training text. They also take the block
            hashes of a corpus, if neither its own folder nor the cache can be written.
        rehash: Whether to check all the tokens now, if the corpus is small.
        reading: The `Corpus.reading` of an earlier call, to get the same tokens as then.
    """
    if config.source == "mix":
        raise CorpusError("data=mix has several corpora, and this command takes only one")
    cache = Path(config.cache_dir).expanduser()
    outputs = list(outputs)
    reading = reading or Reading()
    try:
        if config.source == "tokens" and Corpus.is_at(config.path):
            path = Path(str(config.path)).expanduser()
            if config.tokenizer:
                raise CorpusError(f"{path} has its own tokenizer; leave data.tokenizer out")
            corpus = Corpus.open(path, fallbacks=[cache, *outputs], rehash=rehash)
            return dataclasses.replace(corpus, reading=reading)
        try:
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CorpusError(f"cannot write to data.cache_dir={cache}: {error}") from error
        if config.source == "tokens":
            folder = _prepare_tokens(config, cache, reading)
        else:
            folder, reading = _prepare_text(config, cache, outputs, reading)
        corpus = Corpus.open(folder, [cache, *outputs], is_in_cache=True, rehash=rehash)
        return dataclasses.replace(corpus, reading=reading)
    except OSError as error:
        raise CorpusError(f"cannot prepare the corpus in {config.cache_dir}: {error}") from error


def _prepare_text(
    config: DataConfig, cache: Path, outputs: list[Path], reading: Reading
) -> tuple[Path, Reading]:
    """Return the corpus's folder, and the reading, which then has a Hub dataset's commit."""
    config = dataclasses.replace(config, tokenizer=config.tokenizer or "byte")
    source = open_source(config, cache, [cache, *outputs], reading)
    folder = cache / _cache_key(config, source.identity, version=1)
    commit_file = folder.with_suffix(".commit")
    dataset = hub_datasets.revision_key(config)
    is_pinned_now = False
    if reading.version > 1 and not _is_still_right(folder, source, dataset is not None):
        if dataset and dataset not in reading.revisions:
            reading = reading.with_revision(dataset, _commit_for(config, commit_file))
            source = open_source(config, cache, [cache, *outputs], reading)
            is_pinned_now = True
        folder = cache / _cache_key(config, source.identity, reading.version)
    if dataset:
        commit = reading.revisions.get(dataset, "not known, because an earlier ftgpt read it")
        log.info("the commit of %s is %s", config.path, commit)

    _built(folder, lambda lease: tokenizing.write_shards(folder, config, source, lease))
    if is_pinned_now and not commit_file.exists():
        write_atomically(commit_file, reading.revisions[str(dataset)], replace=False)
    tokenizing.warn_of_skipped_records(folder)
    return folder, reading


def _is_still_right(folder: Path, source: Source, is_on_hub: bool) -> bool:
    """Return whether `folder` has a corpus of reading version 1 that no correction would change.

    Such a corpus is used as it is, because to prepare it again may take hours. One that is
    unfinished is resumed, except from the Hub, where the dataset may have changed since.
    """
    is_there = (folder / INDEX).exists() if is_on_hub else folder.exists()
    return is_there and source.is_as_in_version_1()


def _commit_for(config: DataConfig, commit_file: Path) -> str:
    """Return the commit that this config was prepared at before, or else the Hub's current one.

    So a launch after `ftgpt prepare` needs no network, and does not prepare the corpus again.
    """
    if exists_now(commit_file):
        return commit_file.read_text(encoding="utf-8").strip()
    return hub_datasets.current_commit(config)


def _prepare_tokens(config: DataConfig, cache: Path, reading: Reading) -> Path:
    """Index other tools' token files, or copy the ids of saved datasets.

    The key needs no version, because the files are chosen and checked anew at every launch.
    """
    files = token_files.files_at(str(config.path))
    if datasets := token_files.saved_datasets_in(files, reading):
        return _prepare_saved_ids(config, cache, datasets)
    train, held_out = token_files.shards_of(files, config, reading)
    shards = [[file_identity(Path(shard.path)), shard.dtype] for shard in (*train, *held_out)]
    folder = cache / _cache_key(config, [shards, len(held_out)], version=1)
    return _built(folder, lambda _: token_corpora.index_in_place(folder, config, train, held_out))


def _prepare_saved_ids(config: DataConfig, cache: Path, paths: list[Path]) -> Path:
    train, held_out = splits.split_by_name(paths)
    if not train:
        raise CorpusError(f"data.path: the files at {config.path} hold no tokens to train on")
    splits.log_roles(paths, train, held_out)
    datasets = [saved_datasets.identity(path) for path in (*train, *held_out)]
    folder = cache / _cache_key(config, [datasets, len(held_out), config.field], version=2)
    return _built(
        folder, lambda lease: token_corpora.copy_saved(folder, config, train, held_out, lease)
    )


def _cache_key(config: DataConfig, source_identity: object, version: int) -> str:
    """Return the name of the corpus's folder, for a version of `Reading`.

    For version 1 the result must never change, or runs would not find the corpora that they have.
    """
    file = tokenizer_file(config.tokenizer) if config.tokenizer else None
    tokenizer_identity = file_identity(file) if file else config.tokenizer
    inputs = [FORMAT, source_identity, tokenizer_identity, config.max_tokens]
    if version > 1:
        inputs.append({"reading": version})
    if config.skip_bad_records:
        inputs.append("skip_bad_records")
    return f"{config.source}-{xxhash.xxh3_64_hexdigest(json.dumps(inputs).encode())}"


def _built(folder: Path, build: Callable[[Lease], Corpus]) -> Path:
    """Return `folder`, after building its corpus if no other process has done so.

    `build` writes the tokenizer and any shards. This function adds the hashes and the index.
    """

    def build_and_index(lease: Lease) -> None:
        log.info("preparing the corpus in %s", folder)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
        wait_until_visible(folder)
        try:
            corpus = build(lease).hashed()
        except BadFileError as error:
            raise damaged(folder, str(error), is_in_cache=True) from error
        write_atomically(folder / INDEX, corpus.index(), replace=False)
        remove_leftovers(folder)

    do_once(folder / INDEX, f"prepare {folder}", build_and_index, lock=folder.with_suffix(".lock"))
    return folder
