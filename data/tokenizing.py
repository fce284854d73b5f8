"""Tokenizes a source of text into shards, on all cores and in a fixed amount of memory.

The text is encoded in batches. Every few seconds, `ShardDrafts` records how many batches and
tokens are safely on disk. After a kill, the next attempt reads the source again, but encodes only
the batches after those.
"""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data.config import CorpusError, DataConfig
from data.corpus import TOKENIZER, Corpus, token_dtype
from data.drafts import ShardDrafts
from data.durable import write_atomically
from data.lease import Lease
from data.readers.sources import Source
from data.readers.text import PIECE_CHARS, Piece
from data.tokenizer import Ids, Tokenizer, make_tokenizer, tokenizer_from_json

SHARD_TOKENS = 1 << 30
PROGRESS_EVERY_S = 5.0
_MAX_PIECES_IN_BATCH = 2048  # even a very short piece takes some memory
_MAX_THREADS = 32


def write_shards(folder: Path, config: DataConfig, source: Source, lease: Lease) -> Corpus:
    """Write the tokenizer and the shards into `folder`. The result has no fingerprint yet."""
    tokenizer = _load_or_make_tokenizer(folder, config, source)
    shards = ShardDrafts(folder, SHARD_TOKENS, token_dtype(tokenizer.vocab_size).itemsize, lease)
    remaining = itertools.islice(_batches(source.read()), shards.batches, None)
    limit = config.max_tokens
    recorded_at = time.monotonic()

    # With disable=None, tqdm draws its bar only on a terminal.
    bar = tqdm(
        total=limit, initial=shards.tokens, unit="tok", unit_scale=True, disable=None, delay=1
    )
    with bar:
        for ids in _encode_in_order(remaining, tokenizer):
            if limit:
                ids = ids[: limit - shards.tokens]
            shards.write_batch(ids)
            bar.update(len(ids))
            if shards.tokens == limit:
                break
            if time.monotonic() - recorded_at >= PROGRESS_EVERY_S:
                shards.record_progress()
                recorded_at = time.monotonic()
    if not shards.tokens:
        raise CorpusError(f"the corpus at {config.path or config.url} holds no text")

    shards.finish()
    return Corpus(folder, shards.tokens, SHARD_TOKENS, tokenizer.vocab_size, fingerprint="")


def _load_or_make_tokenizer(folder: Path, config: DataConfig, source: Source) -> Tokenizer:
    """Store the tokenizer on the first attempt, so that every later attempt uses the same one."""
    file = folder / TOKENIZER
    if not file.exists():
        tokenizer = make_tokenizer(str(config.tokenizer), _texts(source, config.max_tokens))
        write_atomically(file, tokenizer.to_json(), replace=False)
    return tokenizer_from_json(file.read_text(encoding="utf-8"))


def _texts(source: Source, max_chars: int | None) -> Iterator[str]:
    """Yield the text from which the `char` tokenizer collects its alphabet.

    It stops only at the end of a batch. A batch is encoded whole, so the alphabet must also have
    the characters that come after `max_chars` in the last one.
    """
    chars = 0
    for batch in _batches(source.read()):
        for piece in batch:
            yield piece.text
            chars += len(piece.text)
        if max_chars and chars >= max_chars:
            return


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Group short pieces, so that each call to the tokenizer has enough work."""
    batch: list[Piece] = []
    chars = 0
    for piece in pieces:
        batch.append(piece)
        chars += len(piece.text)
        if chars >= PIECE_CHARS // 2 or len(batch) == _MAX_PIECES_IN_BATCH:
            yield batch
            batch = []
            chars = 0
    if batch:
        yield batch


def _encode_in_order(batches: Iterable[list[Piece]], tokenizer: Tokenizer) -> Iterator[Ids]:
    """Encode the batches in parallel, and yield their ids in the original order."""
    # Threads are enough, because the tokenizers release the GIL. Unlike worker processes, they
    # cannot be left running when this process is killed.
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        # Executor.map would read the whole source into memory first, so we keep a short queue.
        pending: deque[Future[Ids]] = deque()
        for batch in batches:
            pending.append(pool.submit(_encode, batch, tokenizer))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _encode(batch: list[Piece], tokenizer: Tokenizer) -> Ids:
    """Return the ids of a batch, with the end-of-text id after each document."""
    encoded = tokenizer.encode([piece.text for piece in batch])
    parts: list[Ids] = []
    for piece, ids in zip(batch, encoded, strict=True):
        parts.append(ids)
        if piece.ends_document:
            parts.append(np.array([tokenizer.end_of_text]))
    return np.concatenate(parts).astype(token_dtype(tokenizer.vocab_size))
