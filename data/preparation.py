"""Finds the corpus for a config in the cache, and builds it there if it is missing.

Each corpus has a folder in the cache, named by a hash of everything that decides its tokens. A
lease lets one process build it while the others wait. `corpus.json` is written last, so a corpus is
complete if that file exists.
"""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import xxhash

from data import special_text, token_corpora, tokenizer_pins, tokenizing
from data.chat import preparing
from data.chat.template import template_text
from data.config import CorpusError, DataConfig
from data.corpus import FORMAT, INDEX, TOKENIZER, Corpus, damaged
from data.drafts import remove_leftovers
from data.readers import hub_datasets, saved_datasets, splits, token_files
from data.readers.files import file_identity
from data.readers.sources import Source, conversation_files, open_source
from data.reading import Reading
from data.shard import BadFileError
from data.tokenizer import give_the_same_ids, stored_tokenizer, tokenizer_file, tokenizer_from_json
from ft.base import durable
from ft.base.lease import Lease, do_once

log = logging.getLogger(__name__)


def prepare(
    config: DataConfig,
    outputs: Iterable[Path] = (),
    rehash: bool = True,
    reading: Reading | None = None,
    tokenizer_json: str | None = None,
    block_size: int | None = None,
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
        tokenizer_json: The `to_json` of the tokenizer that an earlier call got for this
            `config.tokenizer`. With it, the tokenizer's own files are not needed.
        block_size: The model's context, which conversations are packed to fit.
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
        definition, reading = tokenizer_pins.pin(config.tokenizer, cache, reading, tokenizer_json)
        if config.source == "tokens":
            folder = _prepare_tokens(config, cache, reading, definition, block_size)
        elif config.source == "chat":
            folder = _prepare_chats(config, cache, outputs, reading, definition, block_size)
        else:
            folder, reading = _prepare_text(config, cache, outputs, reading, definition)
        corpus = Corpus.open(folder, [cache, *outputs], is_in_cache=True, rehash=rehash)
        if corpus.is_packed:
            preparing.log_counts(folder, corpus.packed_length)
            tokenizing.warn_of_skipped_records(folder)
        elif config.source == "tokens" and definition and not tokenizer_json:
            token_corpora.warn_if_no_bos(corpus)
        return dataclasses.replace(corpus.with_tokenizer(definition), reading=reading)
    except OSError as error:
        raise CorpusError(f"cannot prepare the corpus in {config.cache_dir}: {error}") from error


def _prepare_text(
    config: DataConfig, cache: Path, outputs: list[Path], reading: Reading, definition: str | None
) -> tuple[Path, Reading]:
    """Return the corpus's folder, and the reading, which then has a Hub dataset's commit."""
    config = dataclasses.replace(config, tokenizer=config.tokenizer or "byte")
    source = open_source(config, cache, [cache, *outputs], reading)
    commit_file = cache / f"{_cache_key(config, source.identity, 1, definition)}.commit"
    dataset = hub_datasets.revision_key(config)
    is_pinned_now = False
    if reading.version == 1:
        folder = cache / _cache_key(config, source.identity, version=1)
    elif reading.version == 2 and (
        earlier := _corpus_of_version_1(config, cache, source, definition)
    ):
        folder = earlier
    else:
        if dataset and dataset not in reading.revisions:
            reading = reading.with_revision(dataset, _commit_for(config, commit_file))
            source = open_source(config, cache, [cache, *outputs], reading)
            is_pinned_now = True
        folder = cache / _cache_key(config, source.identity, reading.version, definition)
    if dataset:
        commit = reading.revisions.get(dataset, "not known, because an earlier ftgpt read it")
        log.info("the commit of %s is %s", config.path, commit)

    _built(
        folder,
        functools.partial(tokenizing.write_shards, folder, config, source, reading, definition),
    )
    if is_pinned_now and not commit_file.exists():
        durable.write_if_absent(commit_file, reading.revisions[str(dataset)])
    tokenizing.warn_of_skipped_records(folder)
    special_text.warn_if_noted(folder)
    return folder, reading


def _corpus_of_version_1(
    config: DataConfig, cache: Path, source: Source, definition: str | None
) -> Path | None:
    """Return the folder in which the first release prepared this corpus, if its tokens are right.

    A run of version 2 may have begun on it. An unfinished corpus is resumed too, but not one from
    the Hub, because that dataset may have changed since.
    """
    try:
        folder = cache / _cache_key(config, source.identity, version=1)
    except CorpusError:  # version 1 cannot read this tokenizer
        return None
    is_on_hub = hub_datasets.revision_key(config) is not None
    is_there = (folder / INDEX).exists() if is_on_hub else folder.exists()
    return folder if is_there and _is_still_right(folder, source, definition) else None


def _is_still_right(folder: Path, source: Source, definition: str | None) -> bool:
    """Return whether version 1 has read this text, and tokenized it, as version 2 would."""
    if not source.is_as_in_version_1():
        return False
    if definition is None:
        return True
    if not (folder / TOKENIZER).exists():
        return False
    old, new = stored_tokenizer(folder / TOKENIZER), tokenizer_from_json(definition)
    if not give_the_same_ids(old, new):
        return False
    # Version 1 gave some tokenizers' special tokens for text that spells them.
    spelled = [f"{token} {token} a{token}a" for token in new.special_tokens]
    return all(map(np.array_equal, old.encode(spelled), new.encode(spelled)))


def _commit_for(config: DataConfig, commit_file: Path) -> str:
    """Return the commit that this config was prepared at before, or else the Hub's current one.

    So a launch after `ftgpt prepare` needs no network, and does not prepare the corpus again.
    """
    if durable.exists_now(commit_file):
        return commit_file.read_text(encoding="utf-8").strip()
    return hub_datasets.current_commit(config)


def _prepare_chats(
    config: DataConfig,
    cache: Path,
    outputs: list[Path],
    reading: Reading,
    definition: str | None,
    block_size: int | None,
) -> Path:
    config = dataclasses.replace(config, tokenizer=config.tokenizer or "byte")
    tokenizer = token_corpora.named_tokenizer(config, reading, definition)
    assert tokenizer
    template = template_text(config.chat_template, tokenizer)
    files = conversation_files(config, [cache, *outputs])
    length = _packed_length(block_size)
    identity = [_identity_of(files), config.format, config.field, template, length]
    folder = cache / _cache_key(config, identity, reading.version, definition)
    write = functools.partial(preparing.write_chats, folder, config, files, tokenizer, template)
    return _built(folder, lambda lease: write(length, lease))


def _packed_length(block_size: int | None) -> int:
    """A sequence has one more token than the model's context, as its last target."""
    if block_size is None:
        raise CorpusError("conversations are packed for a model, and this command has none")
    return block_size + 1


def _identity_of(files: tuple[list[Path], list[Path]]) -> list[object]:
    train, held_out = files
    return [[saved_datasets.identity(path) for path in (*train, *held_out)], len(held_out)]


def _prepare_tokens(
    config: DataConfig,
    cache: Path,
    reading: Reading,
    definition: str | None,
    block_size: int | None,
) -> Path:
    """Index other tools' token files, or copy the ids of saved datasets.

    For token files, the cache key is the same in every version of `Reading`. A version changes only
    the choice of files and the tokenizer, and both are in the key already.
    """
    files = token_files.files_at(str(config.path))
    if datasets := token_files.saved_datasets_in(files, reading):
        return _prepare_saved_ids(config, cache, datasets, reading, definition, block_size)
    train, held_out = token_files.shards_of(files, config, reading)
    shards = [[file_identity(Path(shard.path)), shard.dtype] for shard in (*train, *held_out)]
    folder = cache / _cache_key(config, [shards, len(held_out)], 1, definition)

    def build(_: Lease) -> Corpus:
        named = token_corpora.named_tokenizer(config, reading, definition)
        return token_corpora.index_in_place(folder, config, named, train, held_out)

    return _built(folder, build)


def _prepare_saved_ids(
    config: DataConfig,
    cache: Path,
    paths: list[Path],
    reading: Reading,
    definition: str | None,
    block_size: int | None,
) -> Path:
    train, held_out = splits.split_by_name(paths)
    if not train:
        raise CorpusError(f"data.path: the files at {config.path} hold no tokens to train on")
    splits.log_roles(paths, train, held_out)
    files = train, held_out
    identity = _identity_of(files)
    plain = cache / _cache_key(config, identity, reading.version, definition)
    packed = cache / _cache_key(config, [identity, block_size], reading.version, definition)

    def copy(lease: Lease) -> Corpus:
        named = token_corpora.named_tokenizer(config, reading, definition)
        return token_corpora.copy_saved(plain, config, named, train, held_out, lease)

    def pack(lease: Lease) -> Corpus:
        named = token_corpora.named_tokenizer(config, reading, definition)
        length = _packed_length(block_size)
        return token_corpora.pack_saved(packed, config, named, files, length, lease)

    for folder in plain, packed:  # to tell which it is would mean reading all the masks again
        if (folder / INDEX).exists():
            return folder
    has_mask = reading.reads_loss_masks and any(map(saved_datasets.has_loss_mask, train + held_out))
    return _built(packed, pack) if has_mask else _built(plain, copy)


def _cache_key(
    config: DataConfig, source_identity: object, version: int, definition: str | None = None
) -> str:
    """Return the name of the corpus's folder, for a version of `Reading`.

    For version 1 the result must never change, or runs would not find the corpora that they have.
    """
    tokenizer_identity: object = config.tokenizer
    if definition:
        tokenizer_identity = xxhash.xxh3_128_hexdigest(definition.encode())
    elif config.tokenizer and (file := tokenizer_file(config.tokenizer)):
        tokenizer_identity = file_identity(file)
    inputs = [FORMAT, source_identity, tokenizer_identity, config.max_tokens]
    if version > 1:
        inputs.append({"reading": version})
    if config.skip_bad_records:
        inputs.append("skip_bad_records")
    if config.parse_special_tokens:
        inputs.append("parse_special_tokens")
    return f"{config.source}-{xxhash.xxh3_64_hexdigest(json.dumps(inputs).encode())}"


def _built(folder: Path, build: Callable[[Lease], Corpus]) -> Path:
    """Return `folder`, after building its corpus if no other process has done so.

    `build` writes the tokenizer and any shards. This function adds the hashes and the index.
    """

    def build_and_index(lease: Lease) -> None:
        log.info("preparing the corpus in %s", folder)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
        durable.wait_until_visible(folder)
        try:
            corpus = build(lease).hashed()
        except BadFileError as error:
            raise damaged(folder, str(error), is_in_cache=True) from error
        durable.write_if_absent(folder / INDEX, corpus.index())
        remove_leftovers(folder)

    do_once(folder / INDEX, f"prepare {folder}", build_and_index, lock=folder.with_suffix(".lock"))
    return folder
