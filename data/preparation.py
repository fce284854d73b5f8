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

import numpy as np
import xxhash

from data import tokenizing
from data.config import CorpusError, DataConfig
from data.corpus import FORMAT, INDEX, TOKENIZER, Corpus, damaged
from data.drafts import remove_leftovers
from data.durable import exists_now, wait_until_visible, write_atomically
from data.lease import Lease, do_once
from data.readers.files import file_identity
from data.readers.sources import open_source
from data.readers.token_files import find_token_files
from data.shard import BadFileError, Shard
from data.tokenizer import NoTokenizer, make_tokenizer, tokenizer_file

log = logging.getLogger(__name__)

# A larger id means that the file was misread, and an embedding for it would take all memory.
MAX_VOCABULARY = 1 << 24


def prepare(config: DataConfig, outputs: Iterable[Path] = (), rehash: bool = True) -> Corpus:
    """Return the corpus that the config describes, and build it first if it is not in the cache.

    Several processes may call this at once. Raises `CorpusError` if the data cannot be used.

    Args:
        config: The source, the tokenizer and the cache folder.
        outputs: Folders that the caller writes to. A `config.path` that includes one is refused,
            because the run's own logs would become training text. They also take the block
            hashes of a corpus, if neither its own folder nor the cache can be written.
        rehash: Whether to check all the tokens now, if the corpus is small.
    """
    if config.source == "mix":
        raise CorpusError("data=mix has several corpora, and this command takes only one")
    cache = Path(config.cache_dir).expanduser()
    outputs = list(outputs)
    try:
        if config.source == "tokens" and Corpus.is_at(config.path):
            path = Path(str(config.path)).expanduser()
            if config.tokenizer:
                raise CorpusError(f"{path} has its own tokenizer; leave data.tokenizer out")
            return Corpus.open(path, fallbacks=[cache, *outputs], rehash=rehash)
        try:
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CorpusError(f"cannot write to data.cache_dir={cache}: {error}") from error
        if config.source == "tokens":
            folder = _prepare_token_files(config, cache)
        else:
            folder = _prepare_text(config, cache, outputs)
        return Corpus.open(folder, [cache, *outputs], is_in_cache=True, rehash=rehash)
    except OSError as error:
        raise CorpusError(f"cannot prepare the corpus in {config.cache_dir}: {error}") from error


def _prepare_text(config: DataConfig, cache: Path, outputs: list[Path]) -> Path:
    config = dataclasses.replace(config, tokenizer=config.tokenizer or "byte")
    source = open_source(config, cache, [cache, *outputs])
    folder = cache / _cache_key(config, source.identity)
    return _built(folder, lambda lease: tokenizing.write_shards(folder, config, source, lease))


def _prepare_token_files(config: DataConfig, cache: Path) -> Path:
    """Use other tools' token files without copying them.

    The cache gets only an index of the files, so that their ids are checked just once.
    """
    train, held_out = find_token_files(str(config.path), config.format)
    shards = (*train, *held_out)
    files = [[file_identity(Path(shard.path)), shard.dtype] for shard in shards]
    folder = cache / _cache_key(config, [files, len(held_out)])

    def build(_: Lease) -> Corpus:
        if config.tokenizer:
            tokenizer = make_tokenizer(config.tokenizer, ())
            for shard in shards:
                _check_ids(shard, tokenizer.vocab_size, f"data.tokenizer={config.tokenizer}")
        else:
            largest = max(_check_ids(shard, MAX_VOCABULARY, "any vocabulary") for shard in shards)
            tokenizer = NoTokenizer(largest + 1)
        is_unfinished = not exists_now(folder / INDEX)  # another process may have been faster
        write_atomically(folder / TOKENIZER, tokenizer.to_json(), replace=is_unfinished)
        tokens = sum(shard.tokens for shard in shards)
        return Corpus(
            folder,
            tokens,
            shard_tokens=tokens,
            vocab_size=tokenizer.vocab_size,
            fingerprint="",
            in_place=shards,
            held_out=sum(shard.tokens for shard in held_out),
        )

    return _built(folder, build)


def _check_ids(shard: Shard, vocab_size: int, vocabulary_name: str) -> int:
    """Refuse a shard that has an id outside `range(vocab_size)`, and return its largest id."""
    largest = 0
    position = 0
    for chunk in shard.chunks():
        largest = max(largest, int(chunk.max()))
        if largest >= vocab_size or chunk.min() < 0:
            first_bad = int(np.argmax((chunk < 0) | (chunk >= vocab_size)))
            raise CorpusError(
                f"{shard.path}, token {position + first_bad:,}: {chunk[first_bad]} is none of "
                f"the {vocab_size:,} ids of {vocabulary_name}"
            )
        position += len(chunk)
    return largest


def _cache_key(config: DataConfig, source_identity: object) -> str:
    """Return the name of the corpus's folder. If this changes, every corpus is prepared again."""
    file = tokenizer_file(config.tokenizer) if config.tokenizer else None
    tokenizer_identity = file_identity(file) if file else config.tokenizer
    inputs = [FORMAT, source_identity, tokenizer_identity, config.max_tokens]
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
