"""A prepared corpus: one long run of tokens, cut into memory-mapped shards of equal length."""

import functools
import json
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


@dataclass(frozen=True)
class Corpus:
    folder: Path
    tokens: int
    shard_tokens: int
    vocab_size: int
    fingerprint: str

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        """Open a prepared folder and check that it is whole."""
        try:
            fields = json.loads((folder / INDEX).read_bytes())
            if (version := fields.pop("format")) != FORMAT:
                raise CorpusError(f"{folder} has format {version}; this ftgpt reads {FORMAT}")
            corpus = cls(folder.resolve(), **fields)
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
        for index, shard in enumerate(self.shards):
            tokens = min(self.shard_tokens, self.tokens - index * self.shard_tokens)
            if shard.stat().st_size != tokens * self.dtype.itemsize:
                raise ValueError(f"{shard.name} has the wrong size")
        small = self.tokens * self.dtype.itemsize <= REHASH_UP_TO_BYTES
        if small and self.hash_tokens() != self.fingerprint:
            raise ValueError("its tokens do not match its fingerprint")
        json.loads((self.folder / TOKENIZER).read_bytes())

    def index(self) -> str:
        fields = {key: value for key, value in asdict(self).items() if key != "folder"}
        return json.dumps({"format": FORMAT, **fields}, indent=2)

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger]:
        return token_dtype(self.vocab_size)

    @property
    def shards(self) -> list[Path]:
        return [shard_path(self.folder, i) for i in range(-(-self.tokens // self.shard_tokens))]

    def hash_tokens(self) -> str:
        """A hash of the tokens and the vocabulary's size, whatever the folder or shard length."""
        checksum = xxhash.xxh3_128(seed=self.vocab_size)
        for shard in self.shards:
            with shard.open("rb") as file:
                while chunk := file.read(1 << 20):
                    checksum.update(chunk)
        return checksum.hexdigest()

    def tokenizer(self) -> Tokenizer:
        return tokenizer_from_json((self.folder / TOKENIZER).read_text(encoding="utf-8"))

    def read(self, start: int, count: int) -> Ids:
        """`count` tokens from `start`, in a time that does not depend on the corpus's size."""
        if not 0 <= start < start + count <= self.tokens:
            raise IndexError(f"tokens {start} to {start + count} of {self.tokens}")
        parts = []
        while count:
            index, offset = divmod(start, self.shard_tokens)
            part = _mapped(shard_path(self.folder, index), self.dtype)[offset : offset + count]
            parts.append(part)
            start, count = start + len(part), count - len(part)
        return np.concatenate(parts, dtype=np.int64)


def token_dtype(vocab_size: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"tokens-{index:05d}.bin"


@functools.lru_cache(maxsize=256)  # each mapping holds a file open
def _mapped(path: Path, dtype: np.dtype[np.unsignedinteger]) -> Ids:
    return np.memmap(path, dtype, mode="r")
