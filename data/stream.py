"""The training data as an endless stream in which each position always holds the same sequence.

No rank has a loader of its own. The only state is one number, the same on every rank, so
resuming on any number of ranks can neither lose nor repeat a sample.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from data.config import CorpusError, DataConfig
from data.corpus import Corpus
from data.permutation import permute
from data.tokenizer import Ids


class Stream:
    def __init__(self, corpus: Corpus, config: DataConfig, block_size: int, seed: int) -> None:
        self.position = 0  # of the next sequence
        self.tokens_per_sample = block_size
        self.noise: Sequence[tuple[int, int]] = ()  # ranges that hold random tokens, as a test
        self._skips: list[tuple[int, int]] = []
        self._corpus = corpus
        self._block_size = block_size
        self._seed = seed if config.shuffle else None
        self._held_out_from = int(corpus.tokens * (1 - config.val_fraction))
        split = f"data.val_fraction={config.val_fraction} leaves"
        if corpus.held_out:
            self._held_out_from, split = corpus.tokens - corpus.held_out, "its files have"
        # A sequence needs one token more than its length, for the last target.
        self.epoch_size = max(self._held_out_from - 1, 0) // block_size
        self.held_out_size = max(corpus.tokens - self._held_out_from - 1, 0) // block_size
        if not self.epoch_size or (config.val_fraction and not self.held_out_size):
            raise CorpusError(
                f"the corpus is too small: {split} "
                f"{self._held_out_from:,} tokens to train on and "
                f"{corpus.tokens - self._held_out_from:,} held out, and each part needs more than "
                f"model.block_size={block_size}"
            )

    def leave_out(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Pass over these positions, each from its start to just before its end."""
        self._skips = []
        for start, end in sorted(ranges):
            if self._skips and start <= self._skips[-1][1]:
                start, before = self._skips.pop()
                end = max(end, before)
            self._skips.append((start, end))

    def after(self, position: int, count: int) -> int:
        """The next position to be used, once `count` have been from `position` on."""
        for start, end in self._skips:
            if position + count < start:
                break
            if position < end:
                position, count = end, count - max(start - position, 0)
        return position + count

    @property
    def taken(self) -> int:
        """The sequences that have been trained on."""
        return self.position - sum(max(min(b, self.position) - a, 0) for a, b in self._skips)

    def batch(self, position: int, size: int) -> tuple[Tensor, Tensor]:
        """The inputs and targets of the next `size` sequences, from `position` on."""
        return _split([self._sequence(self.after(position, n)) for n in range(size)])

    def text(self, position: int, count: int) -> str:
        decode = self._corpus.tokenizer().decode
        return "\n--\n".join(decode(row) for row in self.batch(position, count)[0].tolist())

    def held_out(self, sequences: int, batch_size: int) -> list[tuple[Tensor, Tensor]]:
        """Up to `sequences` fixed sequences, spread evenly over the held-out tokens."""
        return spread(self._corpus, self._held_out_from, self._block_size, sequences, batch_size)

    def _sequence(self, position: int) -> Ids:
        if any(start <= position < end for start, end in self.noise):
            random = np.random.default_rng(position)
            return random.integers(self._corpus.vocab_size, size=self._block_size + 1)
        epoch, index = divmod(position, self.epoch_size)
        if self._seed is not None:
            seed = xxhash.xxh3_64_intdigest(f"{self._seed}/{epoch}".encode())
            index = permute(index, self.epoch_size, seed)
        return self._corpus.read(index * self._block_size, self._block_size + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]


def spread(
    corpus: Corpus, start: int, length: int, sequences: int, batch_size: int
) -> list[tuple[Tensor, Tensor]]:
    """Batches of up to `sequences` sequences, at even distances from token `start` to the end."""
    count = min(sequences, room := max(corpus.tokens - start - 1, 0) // length)
    rows = [corpus.read(start + i * room // count * length, length + 1) for i in range(count)]
    return [_split(rows[i : i + batch_size]) for i in range(0, count, batch_size)]


def _split(rows: Sequence[Ids]) -> tuple[Tensor, Tensor]:
    tokens = torch.from_numpy(np.stack(rows))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
