"""Tokenizes a source of text into shards, on all cores and in a fixed amount of memory.

The text is encoded in batches. Every few seconds, `ShardDrafts` records how many batches and
tokens are safely on disk. After a kill, the next attempt reads the source again, but encodes only
the batches after those.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike
from tqdm import tqdm

from data import special_text
from data.config import CorpusError, DataConfig
from data.corpus import INDEX, TOKENIZER, Corpus, token_dtype
from data.drafts import ShardDrafts
from data.ids import Ids
from data.readers.records import BadRecords
from data.readers.sources import Read, Source
from data.readers.text import PIECE_CHARS, Piece
from data.reading import Reading
from data.tokenizer import Tokenizer, make_tokenizer, tokenizer_from_json
from ft.base import durable
from ft.base.lease import Lease

log = logging.getLogger(__name__)

SHARD_TOKENS = 1 << 30
PROGRESS_EVERY_S = 5.0
_MAX_PIECES_IN_BATCH = 2048  # even a very short piece takes some memory
_MAX_THREADS = 32
_SKIPPED = "skipped-1-{}.json"  # the 1 is this file's format

# The training or the validation ids, in batches. It takes the number of batches to pass over.
Part = Callable[[int], Generator[Ids, None, None]]


def write_shards(
    folder: Path,
    config: DataConfig,
    source: Source,
    reading: Reading,
    definition: str | None,
    lease: Lease,
) -> Corpus:
    """Write the tokenizer and the shards into `folder`. The result has no fingerprint yet.

    `definition` is the tokenizer from `tokenizer_pins.pin`.
    """
    tokenizer = _load_or_make_tokenizer(folder, config, source, reading, definition)
    parse = config.parse_special_tokens
    tokenizer.encode([], parse)  # what it builds on first use is built once, not in every thread

    encode_batch = functools.partial(_encode, tokenizer, parse, reading.joins_pieces)

    def batches_of(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        if parse:
            return _batches(special_text.keep_whole(pieces, tokenizer.special_tokens))
        if reading.reads_tokenizer_configs:
            return special_text.noting_the_first(_batches(pieces), tokenizer.special_tokens, folder)
        return _batches(pieces)

    def part(name: str, read: Read) -> Part:
        def encode(done: int) -> Generator[Ids, None, None]:
            bad = BadRecords(config.skip_bad_records)
            remaining = itertools.islice(_with_beginnings(batches_of(read(bad))), done, None)
            try:
                yield from _encode_in_order(remaining, encode_batch)
            finally:  # also when the writer stops at `data.max_tokens`
                record_skipped(folder, name, bad)

        return encode

    train = part("training", source.read)
    held_out = part("validation", source.read_held_out) if source.read_held_out else None
    corpus = write_ids(folder, tokenizer.vocab_size, train, held_out, lease, config.max_tokens)
    if corpus is None:
        warn_of_skipped_records(folder)
        raise CorpusError(f"the corpus at {config.path or config.url} holds no text")
    return corpus


def write_ids(
    folder: Path,
    vocab_size: int,
    train: Part,
    held_out: Part | None,
    lease: Lease,
    limit: int | None = None,
) -> Corpus | None:
    """Write up to `limit` tokens of each part. Returns None if there are none to train on."""
    dtype = token_dtype(vocab_size)
    shards = ShardDrafts(folder, SHARD_TOKENS, dtype.itemsize, lease)
    training_end = shards.training_end()
    if training_end is None:
        _append(shards, train(shards.batches), dtype, limit)
    if not shards.tokens:
        return None
    train_tokens = shards.tokens
    if held_out:
        train_batches, train_tokens = training_end or shards.end_training()
        end = train_tokens + limit if limit else None
        _append(shards, held_out(shards.batches - train_batches), dtype, end)
    shards.finish()
    held_out_tokens = shards.tokens - train_tokens
    return Corpus(folder, shards.tokens, SHARD_TOKENS, vocab_size, "", held_out=held_out_tokens)


def _append(
    shards: ShardDrafts, batches: Generator[Ids, None, None], dtype: DTypeLike, end: int | None
) -> None:
    """Write batches until there are no more, or until the shards have `end` tokens."""
    recorded_at = time.monotonic()
    # With disable=None, tqdm draws its bar only on a terminal.
    bar = tqdm(total=end, initial=shards.tokens, unit="tok", unit_scale=True, disable=None, delay=1)
    with bar, contextlib.closing(batches):
        for ids in batches:
            if end:
                ids = ids[: end - shards.tokens]
            shards.write_batch(ids.astype(dtype, copy=False))
            bar.update(len(ids))
            if shards.tokens == end:
                break
            if time.monotonic() - recorded_at >= PROGRESS_EVERY_S:
                shards.record_progress()
                recorded_at = time.monotonic()


def record_skipped(folder: Path, part: str, bad: BadRecords) -> None:
    """Keep the count with the corpus, so that every launch can tell it."""
    if bad.count and not durable.exists_now(folder / INDEX):
        record = json.dumps({"records": bad.count, "first": bad.first}, indent=2)
        durable.write(folder / _SKIPPED.format(part), record)


def warn_of_skipped_records(folder: Path) -> None:
    """Say how many records `data.skip_bad_records` has left out of the corpus in `folder`."""
    for part in "training", "validation":
        file = folder / _SKIPPED.format(part)
        with contextlib.suppress(FileNotFoundError, ValueError):  # the tokens do not depend on it
            count = json.loads(file.read_bytes())["records"]
            log.warning("bad records skipped in the %s text: %d; see %s", part, count, file)


def _load_or_make_tokenizer(
    folder: Path, config: DataConfig, source: Source, reading: Reading, definition: str | None
) -> Tokenizer:
    """Store the tokenizer on the first attempt, so that every later attempt uses the same one."""
    file = folder / TOKENIZER
    if not file.exists():
        if definition is None:
            texts = _texts(source, config)
            definition = make_tokenizer(str(config.tokenizer), texts, reading).to_json()
        durable.write_if_absent(file, definition)
    return tokenizer_from_json(file.read_text(encoding="utf-8"))


def _texts(source: Source, config: DataConfig) -> Iterator[str]:
    """Yield the text from which the `char` tokenizer collects its alphabet.

    It stops only at the end of a batch. A batch is encoded whole, so the alphabet must also have
    the characters that come after `max_tokens` in the last one.
    """
    for read in filter(None, [source.read, source.read_held_out]):
        chars = 0
        for batch in _batches(read(BadRecords(config.skip_bad_records, is_quiet=True))):
            for piece in batch:
                yield piece.text
                chars += len(piece.text)
            if config.max_tokens and chars >= config.max_tokens:
                break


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


def _with_beginnings(batches: Iterable[list[Piece]]) -> Iterator[tuple[list[Piece], bool]]:
    """Yield each batch, and whether its first piece begins a document."""
    begins_document = True
    for batch in batches:
        yield batch, begins_document
        begins_document = batch[-1].ends_document


def _encode_in_order(
    batches: Iterable[tuple[list[Piece], bool]], encode: Callable[[list[Piece], bool], Ids]
) -> Iterator[Ids]:
    """Encode the batches in parallel, and yield their ids in the original order."""
    # Threads are enough, because the tokenizers release the GIL. Unlike worker processes, they
    # cannot be left running when this process is killed.
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        # Executor.map would read the whole source into memory first, so we keep a short queue.
        pending: deque[Future[Ids]] = deque()
        for batch, begins_document in batches:
            pending.append(pool.submit(encode, batch, begins_document))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _encode(
    tokenizer: Tokenizer, parse: bool, joins_pieces: bool, batch: list[Piece], begins_document: bool
) -> Ids:
    """Return the ids of a batch, with any BOS before each document and the end-of-text id after.

    With `parse`, a document may spell those tokens itself, and then it does not get them twice.
    """
    begins = [begins_document, *(piece.ends_document for piece in batch[:-1])]
    stands_alone = [is_first or not joins_pieces for is_first in begins]
    texts = [piece.text for piece in itertools.compress(batch, stands_alone)]
    encoded = iter(tokenizer.encode(texts, parse))
    dtype = token_dtype(tokenizer.vocab_size)
    begin = np.array(tokenizer.begin_of_text, dtype)
    end = np.array([tokenizer.end_of_text], dtype)
    parts: list[Ids] = []
    for piece, is_first, is_alone in zip(batch, begins, stands_alone, strict=True):
        ids = next(encoded) if is_alone else tokenizer.encode_continuation(piece.text, parse)
        has_begin = parse and np.array_equal(ids[: len(begin)], begin)
        has_end = parse and np.array_equal(ids[-1:], end)
        if tokenizer.begin_of_text and is_first and not has_begin:
            parts.append(begin)
        parts.append(ids)
        if piece.ends_document and not has_end:
            parts.append(end)
    return np.concatenate(parts, dtype=dtype, casting="unsafe")
