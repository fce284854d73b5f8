"""Turning a source into a corpus: once, in parallel, and picking up where a killed attempt stopped.

`corpus.json` is written last, so a corpus exists once that file does. Until then `progress.json`
says how much of the source is safely in the shards.
"""

import dataclasses
import itertools
import json
import logging
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock, Timeout
from tqdm import tqdm

from data.config import CorpusError, DataConfig
from data.corpus import FORMAT, INDEX, TOKENIZER, Corpus, shard_path, token_dtype
from data.sources import Source, open_source, stamp
from data.text import PIECE_CHARS, Piece
from data.tokenizer import Ids, Tokenizer, make_tokenizer, tokenizer_file, tokenizer_from_json

log = logging.getLogger(__name__)

SHARD_TOKENS = 1 << 30
PROGRESS_EVERY_S = 5.0


def prepare(config: DataConfig, outputs: Iterable[Path] = ()) -> Corpus:
    """Return the corpus that the config describes, preparing it if the cache lacks it.

    `outputs` are folders that the caller writes to, which must not end up in the corpus.
    """
    try:
        if config.source == "tokens":
            folder = Path(config.path or "").expanduser()
            if not (folder / INDEX).is_file():
                raise CorpusError(f"data.path: {folder} is not a prepared corpus (no {INDEX})")
            return Corpus.open(folder)
        cache = Path(config.cache_dir).expanduser()
        try:
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CorpusError(f"cannot write to data.cache_dir={cache}: {error}") from error
        source = open_source(config, cache, [cache, *outputs])
        folder = cache / f"{config.source}-{_cache_key(config, source)}"
        if not (folder / INDEX).exists():
            _build_unless_another_does(folder, config, source)
        return Corpus.open(folder)
    except OSError as error:
        raise CorpusError(f"cannot prepare the corpus in {config.cache_dir}: {error}") from error


def _cache_key(config: DataConfig, source: Source) -> str:
    file = tokenizer_file(config.tokenizer)
    tokenizer = stamp(file) if file else config.tokenizer
    recipe = [FORMAT, source.identity, tokenizer, config.max_tokens]
    return xxhash.xxh3_64_hexdigest(json.dumps(recipe).encode())


def _build_unless_another_does(folder: Path, config: DataConfig, source: Source) -> None:
    # The kernel frees the lock when its holder dies, and the next in line carries on.
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("waiting for another process to prepare %s", folder)
        lock.acquire()
    try:
        if not (folder / INDEX).exists():
            log.info("preparing the corpus in %s", folder)
            _build(folder, config, source)
    finally:
        lock.release()


def _build(folder: Path, config: DataConfig, source: Source) -> None:
    folder.mkdir(exist_ok=True)
    if not (folder / TOKENIZER).exists():
        made = make_tokenizer(config.tokenizer, _texts(source, config.max_tokens))
        _write_atomically(folder / TOKENIZER, made.to_json())
    tokenizer = tokenizer_from_json((folder / TOKENIZER).read_text(encoding="utf-8"))

    progress = folder / "progress.json"
    done, tokens = json.loads(progress.read_bytes()) if progress.exists() else (0, 0)
    batches = itertools.islice(_batches(source.read()), done, None)
    cap, recorded_at = config.max_tokens, time.monotonic()
    with tqdm(total=cap, initial=tokens, unit="tok", unit_scale=True, disable=None, delay=1) as bar:
        for ids in _encode_in_order(batches, tokenizer):
            ids = ids[: cap - tokens] if cap else ids
            _write_tokens(folder, tokens, ids)
            done, tokens = done + 1, tokens + len(ids)
            bar.update(len(ids))
            if tokens == cap:
                break
            if time.monotonic() - recorded_at >= PROGRESS_EVERY_S:
                _sync(shard_path(folder, max(tokens - 1, 0) // SHARD_TOKENS))
                _write_atomically(progress, json.dumps([done, tokens]))
                recorded_at = time.monotonic()
    if not tokens:
        raise CorpusError(f"the corpus at {config.path or config.url} holds no text")

    corpus = Corpus(folder, tokens, SHARD_TOKENS, tokenizer.vocab_size, fingerprint="")
    _sync(corpus.shards[-1])
    corpus = dataclasses.replace(corpus, fingerprint=corpus.hash_tokens())
    _write_atomically(folder / INDEX, corpus.index())
    progress.unlink(missing_ok=True)


def _texts(source: Source, max_chars: int | None) -> Iterator[str]:
    chars = 0
    for batch in _batches(source.read()):  # whole batches, since those are what gets encoded
        for piece in batch:
            yield piece.text
            chars += len(piece.text)
        if max_chars and chars >= max_chars:
            return


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, chars = [], 0
    for piece in pieces:
        batch.append(piece)
        chars += len(piece.text)
        if chars >= PIECE_CHARS // 2:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _encode_in_order(batches: Iterable[list[Piece]], tokenizer: Tokenizer) -> Iterator[Ids]:
    def encode(batch: list[Piece]) -> Ids:
        parts: list[Ids] = []
        for piece, ids in zip(batch, tokenizer.encode([p.text for p in batch]), strict=True):
            parts += [ids, np.array([tokenizer.end_of_text])] if piece.ends_document else [ids]
        return np.concatenate(parts).astype(token_dtype(tokenizer.vocab_size))

    # Threads, because the tokenizers release the GIL and a killed parent leaves no thread behind.
    # The window is ours, because Executor.map would read the whole source into memory first.
    threads = min(os.cpu_count() or 1, 32)
    with ThreadPoolExecutor(threads) as pool:
        window: deque[Future[Ids]] = deque()
        for batch in batches:
            window.append(pool.submit(encode, batch))
            if len(window) > threads:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()


def _write_tokens(folder: Path, position: int, ids: Ids) -> None:
    while len(ids):
        index, offset = divmod(position, SHARD_TOKENS)
        part, ids = ids[: SHARD_TOKENS - offset], ids[SHARD_TOKENS - offset :]
        with shard_path(folder, index).open("ab") as file:
            file.truncate(offset * part.itemsize)  # drops what a killed attempt never recorded
            file.write(part.tobytes())
        position += len(part)
        if position % SHARD_TOKENS == 0:
            _sync(shard_path(folder, index))


def _write_atomically(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    _sync(partial)
    partial.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
