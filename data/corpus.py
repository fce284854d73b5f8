"""A prepared corpus: one long run of tokens, in memory-mapped shards.

The shards are its own, all of one length, or else other tools' token files, where they lie.
"""

import bisect
import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import xxhash

from data.config import CorpusError
from data.tokenizer import Ids, Tokenizer, tokenizer_from_json

FORMAT = 1
INDEX = "corpus.json"
TOKENIZER = "tokenizer.json"
REHASH_UP_TO_BYTES = 1 << 30  # beyond this, reading it all at each launch would delay recovery
_CHUNK_TOKENS = 1 << 19


@dataclass(frozen=True)
class Shard:
    path: str
    dtype: str
    tokens: int
    offset: int = 0  # of the first token, in bytes
    mtime_ns: int | None = None  # of a file that is not ours

    def verify(self) -> None:
        status = Path(self.path).stat()
        if status.st_size != self.offset + self.tokens * np.dtype(self.dtype).itemsize:
            raise ValueError(f"{self.path} has the wrong size")
        if self.mtime_ns not in (None, status.st_mtime_ns):
            raise ValueError(f"{self.path} has changed")

    def chunks(self) -> Iterator[Ids]:
        """Read, not mapped, so that a pass over all of it takes no more memory than one chunk."""
        with Path(self.path).open("rb") as file:
            file.seek(self.offset)
            while len(chunk := np.fromfile(file, self.dtype, _CHUNK_TOKENS)):
                yield chunk


@dataclass(frozen=True)
class Corpus:
    folder: Path
    tokens: int
    shard_tokens: int
    vocab_size: int
    fingerprint: str
    in_place: tuple[Shard, ...] = ()
    held_out: int = 0  # the tokens at the end that came as a validation set

    @staticmethod
    def is_at(path: str | None) -> bool:
        return bool(path) and (Path(str(path)).expanduser() / INDEX).is_file()

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        """Open a prepared folder and check that it is whole."""
        try:
            fields = json.loads((folder / INDEX).read_bytes())
            if (version := fields.pop("format")) != FORMAT:
                raise CorpusError(f"{folder} has format {version}; this ftgpt reads {FORMAT}")
            in_place = tuple(Shard(**shard) for shard in fields.pop("in_place", ()))
            corpus = cls(folder.resolve(), **fields, in_place=in_place)
            corpus._verify()
        except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise CorpusError(
                f"the prepared corpus {folder} is damaged ({error}). "
                "Delete that folder to have it prepared again"
            ) from error
        return corpus

    def _verify(self) -> None:
        if self.tokens < 1 or self.shard_tokens < 1:
            raise ValueError(f"{INDEX} describes no tokens")
        for shard in self.shards:
            shard.verify()
        small = self.tokens * token_dtype(self.vocab_size).itemsize <= REHASH_UP_TO_BYTES
        if small and self.hash_tokens() != self.fingerprint:
            raise ValueError("its tokens do not match its fingerprint")
        json.loads((self.folder / TOKENIZER).read_bytes())

    def index(self) -> str:
        fields = {key: value for key, value in asdict(self).items() if key != "folder"}
        return json.dumps({"format": FORMAT, **fields}, indent=2)

    @functools.cached_property
    def shards(self) -> tuple[Shard, ...]:
        dtype, size = token_dtype(self.vocab_size).str, self.shard_tokens
        return self.in_place or tuple(
            Shard(str(shard_path(self.folder, index)), dtype, min(size, self.tokens - start))
            for index, start in enumerate(range(0, self.tokens, size))
        )

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(shard.tokens for shard in self.shards)]

    def hash_tokens(self) -> str:
        """A hash of the tokens and the vocabulary's size, whichever files hold them."""
        checksum = xxhash.xxh3_128(seed=self.vocab_size)
        for shard in self.shards:
            for chunk in shard.chunks():
                checksum.update(chunk.astype(token_dtype(self.vocab_size), copy=False).data)
        if self.held_out:
            checksum.update(self.held_out.to_bytes(8, "little"))
        return checksum.hexdigest()

    def tokenizer(self) -> Tokenizer:
        return tokenizer_from_json((self.folder / TOKENIZER).read_text(encoding="utf-8"))

    def read(self, start: int, count: int) -> Ids:
        """`count` tokens from `start`, in a time that does not depend on the corpus's size."""
        if not 0 <= start < start + count <= self.tokens:
            raise IndexError(f"tokens {start} to {start + count} of {self.tokens}")
        parts = []
        while count:
            index = bisect.bisect_right(self._starts, start) - 1
            offset = start - self._starts[index]
            parts.append(part := _mapped(self.shards[index])[offset : offset + count])
            start, count = start + len(part), count - len(part)
        return np.concatenate(parts, dtype=np.int64)


def token_dtype(vocab_size: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"tokens-{index:05d}.bin"


@functools.lru_cache(maxsize=256)  # each mapping holds a file open
def _mapped(shard: Shard) -> Ids:
    return np.memmap(shard.path, shard.dtype, "r", shard.offset)
