"""The training data as an endless stream in which each position always holds the same sequence.

No rank has a loader of its own. The only state is one number, the same on every rank, so
resuming on any number of ranks can neither lose nor repeat a sample.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from data.config import CorpusError, DataConfig
from data.corpus import Corpus
from data.permutation import permute


class Stream:
    def __init__(self, corpus: Corpus, config: DataConfig, block_size: int, seed: int) -> None:
        self.position = 0  # the sequences consumed so far
        self._corpus = corpus
        self._block_size = block_size
        self._seed = seed if config.shuffle else None
        self._held_out_from = int(corpus.tokens * (1 - config.val_fraction))
        # A sequence needs one token more than its length, for the last target.
        self.epoch_size = max(self._held_out_from - 1, 0) // block_size
        self.held_out_size = max(corpus.tokens - self._held_out_from - 1, 0) // block_size
        if not self.epoch_size or (config.val_fraction and not self.held_out_size):
            raise CorpusError(
                f"the corpus is too small: data.val_fraction={config.val_fraction} leaves "
                f"{self._held_out_from:,} tokens to train on and "
                f"{corpus.tokens - self._held_out_from:,} held out, and each part needs more than "
                f"model.block_size={block_size}"
            )

    def batch(self, position: int, size: int) -> tuple[Tensor, Tensor]:
        """The inputs and targets at `size` positions of the stream, from `position` on."""
        return self._read(self._start_of(p) for p in range(position, position + size))

    def held_out(self, sequences: int, batch_size: int) -> list[tuple[Tensor, Tensor]]:
        """Up to `sequences` fixed sequences, spread evenly over the held-out tokens."""
        count = min(sequences, self.held_out_size)
        starts = [
            self._held_out_from + i * self.held_out_size // count * self._block_size
            for i in range(count)
        ]
        return [self._read(starts[i : i + batch_size]) for i in range(0, count, batch_size)]

    def _start_of(self, position: int) -> int:
        epoch, index = divmod(position, self.epoch_size)
        if self._seed is not None:
            seed = xxhash.xxh3_64_intdigest(f"{self._seed}/{epoch}".encode())
            index = permute(index, self.epoch_size, seed)
        return index * self._block_size

    def _read(self, starts: Iterable[int]) -> tuple[Tensor, Tensor]:
        rows = np.stack([self._corpus.read(start, self._block_size + 1) for start in starts])
        tokens = torch.from_numpy(rows)
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]
