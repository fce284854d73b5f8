"""Writes a packed corpus: of conversations, or of ids that come with their labels."""

import contextlib
import dataclasses
import itertools
import json
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path

from data import marks, tokenizing
from data.chat import packing
from data.chat.conversations import conversation_in
from data.chat.template import ChatTemplate
from data.config import CorpusError, DataConfig
from data.corpus import CHAT_TEMPLATE, INDEX, TOKENIZER, Corpus
from data.ids import Ids
from data.readers import whole_records
from data.readers.records import BadRecords
from data.tokenizer import Tokenizer
from ft.base import durable
from ft.base.lease import Lease

log = logging.getLogger(__name__)

_COUNTS = "packed-1-{}.json"  # the 1 is this file's format
_PARTS = ("training", "validation")

Read = Callable[[Path, BadRecords], Iterable[Ids]]  # yields each conversation's marked ids


def write_chats(
    folder: Path,
    config: DataConfig,
    files: tuple[Sequence[Path], Sequence[Path]],
    tokenizer: Tokenizer,
    template_text: str,
    length: int,
    lease: Lease,
) -> Corpus:
    """Write the tokenizer, the template and the shards. The arguments are as for `write_packed`."""
    template = ChatTemplate(template_text, tokenizer)
    durable.write_if_absent(folder / TOKENIZER, tokenizer.to_json())
    durable.write_if_absent(folder / CHAT_TEMPLATE, template_text)

    def encode(record: object) -> Ids:
        return template.encode(conversation_in(record, config.field), most_tokens=length)

    def read(file: Path, bad: BadRecords) -> Iterator[Ids]:
        return whole_records.read(file, config, encode, bad)

    for file in itertools.chain(*files):  # refuse a bad file now, and not after hours on the others
        next(read(file, BadRecords(config.skip_bad_records, is_quiet=True)), None)
    return write_packed(folder, config, files, tokenizer, read, length, lease)


def write_packed(
    folder: Path,
    config: DataConfig,
    files: tuple[Sequence[Path], Sequence[Path]],
    tokenizer: Tokenizer,
    read: Read,
    length: int,
    lease: Lease,
) -> Corpus:
    """Write the shards into `folder`. The result has no fingerprint yet.

    Args:
        folder: The corpus's folder.
        config: Has the limit on the tokens, and says what to do with a bad record.
        files: Those to train on, and those to hold out.
        tokenizer: Has made the ids.
        read: Reads one of the files.
        length: The tokens in a sequence.
        lease: The right to do this work.
    """
    counts = {name: packing.Counts() for name in _PARTS}

    def part(name: str, own_files: Sequence[Path]) -> tokenizing.Part:
        def sequences(done: int) -> Generator[Ids, None, None]:
            bad = BadRecords(config.skip_bad_records)
            conversations = itertools.chain.from_iterable(read(file, bad) for file in own_files)
            windows = packing.pack(conversations, length, tokenizer.end_of_text, counts[name])
            try:
                yield from itertools.islice(windows, done, None)
            finally:  # also when the writer stops at `data.max_tokens`
                tokenizing.record_skipped(folder, name, bad)
                if not durable.exists_now(folder / INDEX):
                    record = json.dumps(dataclasses.asdict(counts[name]))
                    durable.write(folder / _COUNTS.format(name), record)

        return sequences

    train = part("training", files[0])
    held_out = part("validation", files[1]) if files[1] else None
    limit = config.max_tokens and max(config.max_tokens // length, 1) * length
    values = tokenizer.vocab_size << marks.BITS
    corpus = tokenizing.write_ids(folder, values, train, held_out, lease, limit)
    if corpus is None:
        tokenizing.warn_of_skipped_records(folder)
        problem = f"{config.path} holds no conversation"
        if counts["training"].too_long:
            problem += f" that fits model.block_size={length - 1}. Raise that"
        raise CorpusError(problem)
    return dataclasses.replace(corpus, vocab_size=tokenizer.vocab_size, packed_length=length)


def log_counts(folder: Path, length: int) -> None:
    """Say what became of the conversations in the corpus in `folder`."""
    for name in _PARTS:
        with contextlib.suppress(FileNotFoundError, ValueError):  # the tokens do not depend on it
            counts = packing.Counts(**json.loads((folder / _COUNTS.format(name)).read_bytes()))
            filled = counts.tokens / max(counts.sequences * length, 1)
            log.info(
                f"{counts.packed:,} conversations of the {name} files fill {filled:.1%} of "
                f"{counts.sequences:,} sequences. {counts.too_long:,} were too long for "
                f"model.block_size={length - 1}, and are left out"
            )


def first_conversation(corpus: Corpus) -> str:
    """Return the text of a packed corpus's first conversation, with its targets in [[ and ]]."""
    ids, is_target, positions = corpus.read_packed(0)
    length = next((index for index in range(1, len(ids)) if positions[index] == 0), len(ids))
    tokenizer = corpus.tokenizer()
    inner = tokenizer.to_hub()
    parts = []
    for counts, run in itertools.groupby(range(length), key=is_target.__getitem__):
        own = ids[list(run)].tolist()
        text = inner.decode(own, skip_special_tokens=False) if inner else tokenizer.decode(own)
        parts.append(f"[[{text}]]" if counts else text)
    return "".join(parts)
