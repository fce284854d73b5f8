"""One corpus, cut into sequences: which are held out, and in what order the others are trained on.

With N training sequences, numbers 0 to N - 1 are the first epoch, N to 2N - 1 are the second, and
so on. Each epoch has its own shuffle, which is computed from the seed and the epoch's number.
"""

import bisect
import math

import xxhash

from data.config import CorpusError, DataConfig
from data.corpus import Corpus
from data.ids import Ids
from data.marks import PackedSequence
from data.permutation import permute

Row = Ids | PackedSequence  # one sequence, of text or of conversations

# `val_split=spread` holds out whole stretches. With single sequences, most of a held-out
# sequence's document would be trained on.
MAX_HELD_OUT_STRETCHES = 100


class Sequences:
    """Reads a corpus's sequences. Each has one more token than `block_size`, as its last target.

    Args:
        corpus: The prepared tokens.
        config: Only `shuffle`, `order`, `val_fraction` and `val_split` are used.
        block_size: The number of tokens in a sequence.
        seed: Selects the shuffle of each epoch.

    Attributes:
        epoch_size: The number of training sequences.
        held_out_size: The number of validation sequences.
        holds_out_the_end: Whether those are simply the corpus's last, and not files of their own.
    """

    def __init__(
        self, corpus: Corpus, config: DataConfig, block_size: int, seed: int | str
    ) -> None:
        self._corpus = corpus
        self._block_size = block_size
        self._seed = f"{seed}/order {config.order}" if config.order else seed
        self._shuffles = config.shuffle
        self.is_packed = corpus.is_packed
        if corpus.is_packed and corpus.packed_length != block_size + 1:
            raise CorpusError(
                f"{corpus.folder} was packed for model.block_size={corpus.packed_length - 1}. "
                "Set that, or give the conversations' own files"
            )
        # In text, a sequence's last target is the next one's first input.
        length, shared = (block_size + 1, 0) if corpus.is_packed else (block_size, 1)

        if corpus.held_out:  # the corpus came with validation files
            train_tokens = corpus.tokens - corpus.held_out
            split_by = "its files have"
        else:
            train_tokens = int(corpus.tokens * (1 - config.val_fraction))
            split_by = f"data.val_fraction={config.val_fraction} leaves"
        if corpus.is_packed:
            train_tokens -= train_tokens % length
        self._split: _EndSplit | _SpreadSplit
        self._split = _EndSplit(corpus.tokens, train_tokens, length, shared)
        if not self._split.training or (config.val_fraction and not self._split.held_out):
            raise CorpusError(
                f"the corpus is too small: {split_by} {train_tokens:,} tokens to train on "
                f"and {corpus.tokens - train_tokens:,} held out, and each part needs more than "
                f"model.block_size={block_size}. Give more text, or lower that"
            )
        chooses_held_out = config.val_fraction > 0 and not corpus.held_out
        self.holds_out_the_end = chooses_held_out and config.val_split == "end"
        if chooses_held_out and config.val_split == "spread":
            self._split = _SpreadSplit(corpus.tokens, self._split.held_out, length, shared)
        self.epoch_size = self._split.training
        self.held_out_size = self._split.held_out

    def training(self, number: int) -> Row:
        """Return a training sequence. The numbers count on through all epochs."""
        epoch, index = divmod(number, self.epoch_size)
        if self._shuffles:
            epoch_seed = xxhash.xxh3_64_intdigest(f"{self._seed}/{epoch}".encode())
            index = permute(index, self.epoch_size, epoch_seed)
        return self._read(self._split.training_start(index))

    def held_out(self, index: int) -> Row:
        """Return one of the `held_out_size` validation sequences."""
        return self._read(self._split.held_out_start(index))

    def _read(self, start: int) -> Row:
        if self.is_packed:
            return self._corpus.read_packed(start)
        return self._corpus.read(start, self._block_size + 1)


class _EndSplit:
    """Holds out the tokens from `train_tokens` on. The methods return a sequence's first token."""

    def __init__(self, tokens: int, train_tokens: int, length: int, shared: int) -> None:
        self.training = count_sequences(train_tokens, length, shared)
        self.held_out = count_sequences(tokens - train_tokens, length, shared)
        self._train_tokens = train_tokens
        self._length = length

    def training_start(self, index: int) -> int:
        return index * self._length

    def held_out_start(self, index: int) -> int:
        return self._train_tokens + index * self._length


class _SpreadSplit:
    """Cuts the corpus into equal parts, and holds out a stretch from the middle of each."""

    def __init__(self, tokens: int, wanted: int, length: int, shared: int) -> None:
        self._length = length
        self._stretch = math.ceil(wanted / MAX_HELD_OUT_STRETCHES)  # in sequences
        parts = wanted // self._stretch
        self.held_out = parts * self._stretch
        self.training = count_sequences(tokens, length, shared) - self.held_out
        # For each stretch, the number of training sequences that come before it.
        self._training_before = [
            (2 * part + 1) * self.training // (2 * parts) for part in range(parts)
        ]

    def training_start(self, index: int) -> int:
        stretches_before = bisect.bisect_right(self._training_before, index)
        return (index + stretches_before * self._stretch) * self._length

    def held_out_start(self, index: int) -> int:
        return (self._training_before[index // self._stretch] + index) * self._length


def count_sequences(tokens: int, length: int, shared: int = 1) -> int:
    """Return how many sequences fit, if each also needs the first `shared` tokens after it."""
    return max(tokens - shared, 0) // length
