"""Builds a corpus from ids that another tool has made. Every id is checked once, here."""

import itertools
import logging
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

from data import tokenizing
from data.chat import preparing
from data.config import CorpusError, DataConfig
from data.corpus import INDEX, TOKENIZER, Corpus
from data.ids import Ids
from data.readers.saved_datasets import read_ids, read_marked
from data.readers.token_checks import largest_id
from data.reading import Reading
from data.shard import Shard
from data.tokenizer import NoTokenizer, Tokenizer, make_tokenizer, tokenizer_from_json
from ft.base import durable
from ft.base.lease import Lease

log = logging.getLogger(__name__)

# A larger id means that the file was misread, and an embedding for it would take all memory.
MAX_VOCABULARY = 1 << 24
_BOS_WITHIN = 1 << 20


def named_tokenizer(
    config: DataConfig, reading: Reading, definition: str | None
) -> Tokenizer | None:
    """Return the tokenizer of `data.tokenizer`. `definition` is from `tokenizer_pins.pin`."""
    if definition:
        return tokenizer_from_json(definition)
    return make_tokenizer(config.tokenizer, (), reading) if config.tokenizer else None


def index_in_place(
    folder: Path,
    config: DataConfig,
    named: Tokenizer | None,
    train: Sequence[Shard],
    held_out: Sequence[Shard],
) -> Corpus:
    """Use token files without copying them. The result has no fingerprint yet."""
    shards = (*train, *held_out)
    every_id = ((shard.path, shard.chunks()) for shard in shards)
    tokenizer = _store_tokenizer(folder, config, named, every_id)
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


def copy_saved(
    folder: Path,
    config: DataConfig,
    named: Tokenizer | None,
    train: Sequence[Path],
    held_out: Sequence[Path],
    lease: Lease,
) -> Corpus:
    """Copy the ids of saved datasets into shards, because Arrow does not keep them in one piece."""

    def part(datasets: Sequence[Path]) -> tokenizing.Part:
        def read(done: int) -> Generator[Ids, None, None]:
            batches = itertools.chain.from_iterable(map(read_ids, datasets))
            yield from itertools.islice(batches, done, None)

        return read

    every_id = ((str(dataset), read_ids(dataset)) for dataset in (*train, *held_out))
    tokenizer = _store_tokenizer(folder, config, named, every_id)
    held_out_part = part(held_out) if held_out else None
    corpus = tokenizing.write_ids(folder, tokenizer.vocab_size, part(train), held_out_part, lease)
    if corpus is None:
        raise CorpusError(f"data.path: the files at {config.path} hold no tokens to train on")
    return corpus


def pack_saved(
    folder: Path,
    config: DataConfig,
    named: Tokenizer | None,
    files: tuple[Sequence[Path], Sequence[Path]],
    length: int,
    lease: Lease,
) -> Corpus:
    """Pack saved datasets that have labels or a mask. Each row is one conversation."""
    every_id = ((str(dataset), read_ids(dataset)) for dataset in itertools.chain(*files))
    tokenizer = _store_tokenizer(folder, config, named, every_id)
    return preparing.write_packed(folder, config, files, tokenizer, read_marked, length, lease)


def warn_if_no_bos(corpus: Corpus) -> None:
    """Warn if token files lack the BOS. Prompts get it, so the model must see it in training."""
    begin = corpus.tokenizer().begin_of_text
    count = min(corpus.tokens, _BOS_WITHIN)
    if begin and begin[0] not in corpus.read(0, count):
        log.warning(
            "the tokenizer begins a text with the id %d, and the first %d tokens have no such id. "
            "ftgpt adds no BOS to token files, so make them again with one before each document",
            begin[0],
            count,
        )


def _store_tokenizer(
    folder: Path,
    config: DataConfig,
    named: Tokenizer | None,
    ids_by_place: Iterable[tuple[str, Iterable[Ids]]],
) -> Tokenizer:
    """Check the ids against `data.tokenizer`. Without one, the largest id ends the vocabulary."""
    if named:
        limit = named.vocab_size
        explanation = f"data.tokenizer={config.tokenizer}. Name the tokenizer that made the ids"
    else:
        limit = MAX_VOCABULARY
        explanation = "any vocabulary"
    if config.format == "uint32":
        explanation += ". If the number is huge, the ids may be narrower: set data.format=uint16"
    largest = max(largest_id(ids, place, limit, explanation) for place, ids in ids_by_place)
    tokenizer = named or NoTokenizer(largest + 1)
    is_unfinished = not durable.exists_now(folder / INDEX)  # another process may have been faster
    write = durable.write if is_unfinished else durable.write_if_absent
    write(folder / TOKENIZER, tokenizer.to_json())
    return tokenizer
