"""Hashes of small blocks of tokens, so that every read can be checked.

A fingerprint covers a whole corpus, which is too much to read at every step. So the pass that
computes the fingerprint also hashes each block of each shard. A read takes whole blocks, compares
them with their hashes, and returns a part of the very bytes that it has compared.

The hashes are in one file, which has an entry for each block. An entry is two little-endian uint64:

    the hash    XXH3-64 of the block's bytes, seeded with the number of the entry
    the check   the hash XOR the corpus's key

The key is a hash of the fingerprint and of the corpus's layout (`Corpus.block_hashes`). An entry
that is damaged, or that was made for other tokens, does not give the key. So each entry is tied to
the fingerprint by itself, and a read needs only the entries of its own blocks. The file has 2 GB
for 10^12 tokens.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from data.ids import Ids
from data.shard import CHUNK_TOKENS, BadFileError, Shard, read_bytes
from ft.base import durable

FORMAT = 1
BLOCK_TOKENS = 1 << 13  # divides CHUNK_TOKENS. The last block of a shard may be shorter.
_ENTRY = np.dtype([("hash", "<u8"), ("check", "<u8")])
_ENTRIES_AT_ONCE = 1 << 16


class BlockHashes:
    """The file of block hashes of one corpus. This object holds none of the hashes.

    Args:
        folder: The folder that the file is in.
        shards: The corpus's files, in order.
        key: A 64-bit hash that identifies the corpus.
    """

    def __init__(self, folder: Path, shards: Sequence[Shard], key: int) -> None:
        self.path = folder / f"blocks-{FORMAT}-{key:016x}.xxh3"
        self._shards = shards
        self._key = key
        blocks = (_count_blocks(shard.tokens) for shard in shards)
        self._first_entries = [0, *itertools.accumulate(blocks)]  # of each shard, then the total
        self._file_size = self._first_entries[-1] * _ENTRY.itemsize

    def is_stored(self) -> bool:
        """Return whether the file is there, with the right size."""
        try:
            return self.path.stat().st_size == self._file_size
        except OSError:
            return False

    def remove_if_wrong_size(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.path.stat().st_size != self._file_size:
                self.path.unlink()

    def read(self, shard_index: int, start: int, end: int) -> Ids:
        """Return a shard's tokens from `start` up to `end`, or raise `BadFileError`."""
        shard = self._shards[shard_index]
        first_block = start // BLOCK_TOKENS
        first_token = first_block * BLOCK_TOKENS
        tokens = shard.read(first_token, min(_count_blocks(end) * BLOCK_TOKENS, shard.tokens))

        first_entry = self._first_entries[shard_index] + first_block
        found = list(_hash_blocks(tokens, first_entry))
        expected = self._read_hashes(first_entry, len(found))
        if found != expected:
            block = first_block + next(i for i in range(len(found)) if found[i] != expected[i])
            raise BadFileError(
                shard.path,
                f"has changed, in the block that starts at token {block * BLOCK_TOKENS:,}",
            )
        return tokens[start - first_token : end - first_token]

    def _read_hashes(self, first_entry: int, count: int) -> list[int]:
        size = _ENTRY.itemsize
        content = read_bytes(str(self.path), first_entry * size, count * size, self._file_size)
        entries = np.frombuffer(content, _ENTRY).tolist()
        if any(block_hash ^ check != self._key for block_hash, check in entries):
            raise BadFileError(self.path, "is damaged, or belongs to other tokens")
        return [block_hash for block_hash, _ in entries]

    def store(self, draft: Path) -> None:
        """Add the checks to a file from `write_draft`, and give it its final name.

        Call this only if the tokens that were hashed have the fingerprint that is in the key.
        """
        with draft.open("r+b") as file:
            while content := file.read(_ENTRIES_AT_ONCE * _ENTRY.itemsize):
                entries = np.frombuffer(content, _ENTRY).copy()
                entries["check"] = entries["hash"] ^ np.uint64(self._key)
                file.seek(-len(content), os.SEEK_CUR)
                file.write(entries.tobytes())
        durable.rename(
            draft, self.path
        )  # if another process was faster, its file has the same bytes


def write_draft(draft: Path, shards: Sequence[Shard]) -> Iterator[tuple[Shard, Ids]]:
    """Write the hashes of all blocks to `draft`, and yield each chunk of tokens with its shard.

    The caller computes the fingerprint from these chunks. Thus the fingerprint and the hashes are
    of the same bytes, even if a file changes meanwhile.
    """
    assert CHUNK_TOKENS % BLOCK_TOKENS == 0
    entries_written = 0
    with draft.open("wb") as file:
        for shard in shards:
            for chunk in shard.chunks():
                entries = [(block_hash, 0) for block_hash in _hash_blocks(chunk, entries_written)]
                file.write(np.array(entries, _ENTRY).tobytes())
                entries_written += len(entries)
                yield shard, chunk


def _hash_blocks(tokens: Ids, first_entry: int) -> Iterator[int]:
    for entry, start in enumerate(range(0, len(tokens), BLOCK_TOKENS), first_entry):
        yield xxhash.xxh3_64_intdigest(tokens[start : start + BLOCK_TOKENS].data, seed=entry)


def _count_blocks(tokens: int) -> int:
    return (tokens + BLOCK_TOKENS - 1) // BLOCK_TOKENS
