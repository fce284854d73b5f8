"""A prepared corpus: one long sequence of tokens, stored in files called shards.

When ftgpt tokenizes text, it writes shards of equal length into the corpus's folder. Token files
from other tools are not copied: they become the shards, and the folder holds only their index.

Every read is checked against the corpus's block hashes, so a `Corpus` never returns other tokens
than those of its fingerprint.
"""

import bisect
import functools
import itertools
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import xxhash

from data import marks
from data.block_hashes import BlockHashes, write_draft
from data.config import CacheClearedError, CorpusError, DataConfig
from data.ids import Ids
from data.reading import Reading
from data.shard import CHUNK_TOKENS, BadFileError, Shard
from data.tokenizer import NoTokenizer, Tokenizer, tokenizer_from_json
from ft.base import durable
from ft.base.lease import Lease, do_once

log = logging.getLogger(__name__)

FORMAT = 1
PACKED_FORMAT = 2  # it adds `packed_length`, so an earlier release refuses only packed corpora
INDEX = "corpus.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
# A larger corpus is not read in full at each launch, because that would delay recovery.
REHASH_UP_TO_BYTES = 1 << 30
_NOT_IN_INDEX = ("folder", "hashes_folder", "is_in_cache", "reading", "tokenizer_json")
_MAX_FILES_NAMED = 3


@dataclass(frozen=True)
class Corpus:
    """Prepared tokens, with random access. Get one from `prepare` or `Corpus.open`.

    Args:
        folder: The folder that holds the index, the tokenizer and ftgpt's own shards.
        tokens: The number of tokens, including the held-out ones.
        shard_tokens: The number of tokens in each of ftgpt's own shards, except the last.
        vocab_size: The number of ids that the tokenizer has.
        fingerprint: A hash of the tokens, however they are stored.
            A run resumes only on the same fingerprint.
        in_place: Other tools' token files, if the corpus consists of those.
        held_out: The number of tokens at the end that came from validation files.
        packed_length: If the corpus is whole conversations, packed into sequences: their length.
            Its shards then hold marked ids; see `marks.py`.
        hashes_folder: The folder that holds the block hashes, if it is not `folder`.
        is_in_cache: Whether `prepare` makes the folder again if it is deleted.
        reading: What `prepare` needs in order to make the same tokens again.
        tokenizer_json: Takes the place of the stored tokenizer. See `with_tokenizer`.
    """

    folder: Path
    tokens: int
    shard_tokens: int
    vocab_size: int
    fingerprint: str
    in_place: tuple[Shard, ...] = ()
    held_out: int = 0
    packed_length: int = 0
    hashes_folder: Path | None = field(default=None, compare=False)
    is_in_cache: bool = field(default=False, compare=False)
    reading: Reading = field(default_factory=Reading, compare=False)
    tokenizer_json: str | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def is_at(path: str | None) -> bool:
        """Return whether `path` is the folder of a prepared corpus."""
        if not path:
            return False
        return (Path(path).expanduser() / INDEX).is_file()

    @classmethod
    def open(
        cls,
        folder: Path,
        fallbacks: Sequence[Path] = (Path(DataConfig.cache_dir),),
        is_in_cache: bool = False,
        rehash: bool = True,
    ) -> "Corpus":
        """Open a prepared folder. Raises `CorpusError` if it is incomplete or damaged.

        If the corpus has no block hashes, this makes them, which reads all its tokens once.

        Args:
            folder: The folder that holds `corpus.json`.
            fallbacks: If `folder` is read-only, the first of these that can be written gets the
                block hashes.
            is_in_cache: Whether `prepare` makes the folder again, so an error may say to delete it.
            rehash: Whether to check all the tokens now, if the corpus is small.
        """
        try:
            fields = json.loads((folder / INDEX).read_bytes())
            version = fields.pop("format")
            if version != (PACKED_FORMAT if "packed_length" in fields else FORMAT):
                raise CorpusError(
                    f"{folder} has format {version}; this ftgpt reads {FORMAT} and {PACKED_FORMAT}"
                )
            in_place = tuple(Shard(**shard) for shard in fields.pop("in_place", ()))
            corpus = cls(folder.resolve(), **fields, in_place=in_place, is_in_cache=is_in_cache)
            hashes_folders = [corpus.folder, *(path.expanduser().resolve() for path in fallbacks)]
            corpus = corpus._verified(hashes_folders)
            if rehash and corpus.size_bytes <= REHASH_UP_TO_BYTES:
                corpus.check_tokens()
            return corpus
        except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise damaged(folder, f"{folder / INDEX}: {error}", is_in_cache) from error

    def _verified(self, hashes_folders: Sequence[Path]) -> "Corpus":
        """Check the files, and return this corpus with the place of its block hashes."""
        if self.tokens < 1 or self.shard_tokens < 1:
            raise ValueError("it describes no tokens")
        if self.tokens != self._shard_starts[-1]:
            raise ValueError("its files do not add up to its tokens")
        try:
            for shard in self.shards:
                shard.read(0, 0)  # checks the file's size
            self._read_tokenizer()
            return self._with_block_hashes(hashes_folders)
        except BadFileError as error:
            raise self._explain(error) from error

    @property
    def size_bytes(self) -> int:
        """The size of the tokens, as ftgpt would store them."""
        return self.tokens * self._dtype.itemsize

    @property
    def is_packed(self) -> bool:
        return self.packed_length > 0

    @property
    def _dtype(self) -> np.dtype[np.unsignedinteger]:
        return token_dtype(self.vocab_size << marks.BITS if self.is_packed else self.vocab_size)

    def _with_block_hashes(self, folders: Sequence[Path]) -> "Corpus":
        """Find the block hashes in one of the folders, or make them in the first that allows it."""
        choices = [replace(self, hashes_folder=folder) for folder in folders]
        for corpus in choices:
            if corpus.block_hashes.is_stored():
                return corpus
        errors = []
        for corpus in choices:
            try:
                corpus._add_block_hashes()
                return corpus
            except OSError as error:
                errors.append(str(error))
        raise CorpusError(
            f"cannot store the block hashes of {self.folder}: {'; '.join(errors)}. "
            "Set data.cache_dir to a folder that can be written"
        )

    def _add_block_hashes(self) -> None:
        """Hash the blocks, and keep the hashes only if the tokens have the recorded fingerprint."""
        hashes = self.block_hashes
        hashes.path.parent.mkdir(parents=True, exist_ok=True)
        hashes.remove_if_wrong_size()  # or `do_once` would take it for the result

        def hash_blocks(_: Lease) -> None:
            log.info("hashing the tokens of %s, once", self.folder)
            draft = durable.new_draft(hashes.path)
            try:
                if self._fingerprint_of(write_draft(draft, self.shards)) != self.fingerprint:
                    raise self._fingerprint_error()
                hashes.store(draft)
            finally:
                draft.unlink(missing_ok=True)
            durable.remove_drafts(hashes.path)

        what = f"hash the tokens of {self.folder}"
        do_once(hashes.path, what, hash_blocks, lock=hashes.path.with_suffix(".lock"))

    def _fingerprint_error(self) -> BadFileError:
        """A fingerprint cannot tell which of the files has changed, so name the first few."""
        others = [shard.path for shard in self.shards[1:_MAX_FILES_NAMED]]
        if len(self.shards) > _MAX_FILES_NAMED:
            others.append("a later file")
        problem = "".join(f"or {other} " for other in others)
        problem += f"does not match the fingerprint in {self.folder / INDEX}"
        return BadFileError(self.shards[0].path, problem)

    def hashed(self) -> "Corpus":
        """Store the block hashes of a new corpus, and return the corpus with its fingerprint."""
        draft = durable.new_draft(self.folder / "blocks")
        corpus = replace(self, fingerprint=self._fingerprint_of(write_draft(draft, self.shards)))
        corpus.block_hashes.store(draft)
        return corpus

    def index(self) -> str:
        """Return the content of `corpus.json`. It omits the folder, so that the folder can move."""
        fields = {key: value for key, value in asdict(self).items() if key not in _NOT_IN_INDEX}
        if not self.is_packed:
            del fields["packed_length"]
        version = PACKED_FORMAT if self.is_packed else FORMAT
        return json.dumps({"format": version, **fields}, indent=2)

    @functools.cached_property
    def shards(self) -> tuple[Shard, ...]:
        """The files that hold the tokens, in order."""
        if self.in_place:
            return self.in_place
        dtype = self._dtype.str
        shards = []
        for index, start in enumerate(range(0, self.tokens, self.shard_tokens)):
            tokens = min(self.shard_tokens, self.tokens - start)
            shards.append(Shard(str(shard_path(self.folder, index)), dtype, tokens))
        return tuple(shards)

    @functools.cached_property
    def _shard_starts(self) -> list[int]:
        """The index in the corpus of each shard's first token, and then the total."""
        return [0, *itertools.accumulate(shard.tokens for shard in self.shards)]

    @functools.cached_property
    def block_hashes(self) -> BlockHashes:
        """The hashes that reads are checked against.

        Their key has all of the index that decides what a read returns. So if the index is damaged,
        no hashes are found, and the tokens are compared with the fingerprint again.
        """
        layout = [[shard.dtype, shard.tokens] for shard in self.shards]
        packing = [self.packed_length] if self.is_packed else []
        identity = json.dumps([self.fingerprint, self.vocab_size, self.held_out, layout, *packing])
        key = xxhash.xxh3_64_intdigest(identity.encode())
        return BlockHashes(self.hashes_folder or self.folder, self.shards, key)

    def _fingerprint_of(self, chunks: Iterable[tuple[Shard, Ids]]) -> str:
        checksum = xxhash.xxh3_128(seed=self.vocab_size)
        dtype = self._dtype
        for shard, chunk in chunks:
            converted = chunk.astype(dtype, copy=False)
            # A change in the bits that the conversion drops would not show in the fingerprint.
            if chunk.dtype != dtype and not np.array_equal(converted, chunk):
                raise BadFileError(shard.path, "has changed, and has an id outside the vocabulary")
            checksum.update(converted.data)
        if self.held_out:
            checksum.update(self.held_out.to_bytes(8, "little"))
        if self.is_packed:
            checksum.update(f"packed into {self.packed_length}".encode())
        return checksum.hexdigest()

    def tokenizer(self) -> Tokenizer:
        """Load the tokenizer that is stored with the corpus."""
        try:
            return tokenizer_from_json(self._read_tokenizer())
        except BadFileError as error:
            raise self._explain(error) from error

    def chat_template(self) -> str | None:
        """Return the template that this corpus's conversations were rendered with, if any."""
        file = self.folder / CHAT_TEMPLATE
        return file.read_text(encoding="utf-8") if self.is_packed and file.exists() else None

    def with_tokenizer(self, definition: str | None) -> "Corpus":
        """Return this corpus with a tokenizer that gives the same ids as the stored one.

        It may know more, such as a chat template, which the first release did not store.
        """
        if definition is None or definition.encode() == (self.folder / TOKENIZER).read_bytes():
            return self
        return replace(self, tokenizer_json=definition)

    def tokenizer_identity(self) -> str | None:
        """Return a hash of the tokenizer, or None for token files whose tokenizer is not known."""
        try:
            definition = self._read_tokenizer()
        except BadFileError as error:
            raise self._explain(error) from error
        if definition == NoTokenizer(self.vocab_size).to_json():
            return None
        return xxhash.xxh3_128_hexdigest(definition.encode())

    def _read_tokenizer(self) -> str:
        if self.tokenizer_json:
            return self.tokenizer_json
        file = self.folder / TOKENIZER
        try:
            definition = file.read_text(encoding="utf-8")
            json.loads(definition)  # raises if it is cut short
        except FileNotFoundError as error:
            raise BadFileError(file, "is missing") from error
        except (PermissionError, ValueError) as error:
            raise BadFileError(file, f"cannot be read: {error}") from error
        return definition

    def read(self, start: int, count: int) -> Ids:
        """Return `count` tokens from index `start`, as int64. A larger corpus is no slower.

        Raises `CorpusError` if a file is missing, or if these tokens have changed.
        """
        values = self._read_stored(start, count)
        return values >> marks.BITS if self.is_packed else values

    def read_packed(self, start: int) -> marks.PackedSequence:
        """Return the sequence of a packed corpus that begins at the token `start`."""
        return marks.PackedSequence.of(self._read_stored(start, self.packed_length))

    def _read_stored(self, start: int, count: int) -> Ids:
        end = start + count
        if not 0 <= start < end <= self.tokens:
            raise IndexError(f"tokens {start} to {end} of {self.tokens}")
        parts = []
        while start < end:  # the range may continue in the next shard
            parts.append(self._read_part(start, end))
            start += len(parts[-1])
        return np.concatenate(parts, dtype=np.int64)

    def check_tokens(self) -> None:
        """Read all the tokens, and raise `CorpusError` for the first file that has changed."""
        start = 0
        while start < self.tokens:
            start += len(self._read_part(start, self.tokens))

    def _read_part(self, start: int, end: int) -> Ids:
        """Return the tokens from `start` up to `end`, or as many as one read of a file gives."""
        index = bisect.bisect_right(self._shard_starts, start) - 1
        shard_start = self._shard_starts[index]
        end = min(end, self._shard_starts[index + 1], start + CHUNK_TOKENS)
        try:
            return self.block_hashes.read(index, start - shard_start, end - shard_start)
        except BadFileError as error:
            raise self._explain(error) from error

    def _explain(self, error: BadFileError) -> CorpusError:
        """Add what the user can do. That depends on whether ftgpt can make the file again."""
        if any(error.path == Path(shard.path) for shard in self.in_place):
            advice = "Put the original file back, and repeat the command"
            if self.is_in_cache:
                advice += f". Or, for a new run on the changed file, delete {self.folder}"
            return CorpusError(f"a token file is damaged ({error}). {advice}")
        if self.is_in_cache and not (self.folder / INDEX).exists():
            return CacheClearedError(
                f"data.cache_dir was cleared ({error}). The next launch prepares the corpus again"
            )
        if error.path == self.block_hashes.path:
            if not self.block_hashes.is_stored():
                return CacheClearedError(f"{error}. The next launch makes these block hashes again")
            return CorpusError(f"{error}. Delete that file to have the block hashes made again")
        return damaged(self.folder, str(error), self.is_in_cache)


def damaged(folder: Path, problem: str, is_in_cache: bool) -> CorpusError:
    """Return the error for a damaged folder. Outside the cache, it may be the user's only copy."""
    if is_in_cache:
        advice = "Delete that folder to have it prepared again"
    else:
        advice = "Restore it from a copy, or make it again with `ftgpt prepare`"
    return CorpusError(f"the prepared corpus {folder} is damaged ({problem}). {advice}")


def token_dtype(vocab_size: int) -> np.dtype[np.unsignedinteger]:
    """Return the dtype of ftgpt's own shards: uint16 if all ids fit in it, and otherwise uint32."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"tokens-{index:05d}.bin"
