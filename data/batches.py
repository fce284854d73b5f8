"""From sequences to batches of inputs and targets, and the fixed batches of a validation."""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from data.corpus import Corpus
from data.marks import PackedSequence
from data.sequences import Row, Sequences, count_sequences

# Inputs and targets. With packed conversations it also has their positions, and -1 for any text.
Batch = tuple[Tensor, ...]

IGNORED_TARGET = -100  # as in F.cross_entropy


def to_batch(rows: Sequence[Row]) -> Batch:
    """Stack the rows into a batch in which each input token's target is the token after it."""
    if not any(isinstance(row, PackedSequence) for row in rows):
        tokens = torch.from_numpy(np.stack(rows))
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    columns = zip(*map(_as_packed, rows), strict=True)
    tokens, is_target, positions = (torch.from_numpy(np.stack(column)) for column in columns)
    targets = tokens.masked_fill(~is_target, IGNORED_TARGET)
    return tokens[:, :-1].contiguous(), targets[:, 1:].contiguous(), positions[:, :-1].contiguous()


def _as_packed(row: Row) -> PackedSequence:
    if isinstance(row, PackedSequence):
        return row
    return PackedSequence(row, np.ones(len(row), bool), np.full(len(row), -1))


def count_targets(batch: Batch) -> int:
    """Return how many of a batch's targets count in its loss."""
    return int((batch[1] != IGNORED_TARGET).sum())


class Validation:
    """The held-out batches of one or more sources. They are the same at every evaluation.

    A batch is read only when `batch` asks for it, so each rank reads just its own.

    Args:
        sources: Each source's sequences, by name. A single corpus has the name "".
        weights: How much each source counts in `val_loss`.
        sequences: How many sequences to take from each source, spread evenly over its held-out
            part. There are fewer if that part is too short.
        batch_size: The number of sequences in each batch. A source's last batch may be smaller.
    """

    def __init__(
        self,
        sources: Mapping[str, Sequences],
        weights: Mapping[str, float],
        sequences: int,
        batch_size: int,
    ) -> None:
        self._sources = sources
        self._weights = weights
        self._batches = [
            (name, indices)
            for name, source in sources.items()
            for indices in _spread_indices(source.held_out_size, sequences, batch_size)
        ]

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def sequences(self) -> int:
        """The number of sequences in all the batches."""
        return sum(len(indices) for _, indices in self._batches)

    def batch(self, number: int) -> Batch:
        """Read one of the `len(self)` batches."""
        name, indices = self._batches[number]
        return to_batch([self._sources[name].held_out(index) for index in indices])

    def metrics(self, losses: Sequence[float]) -> dict[str, float]:
        """From each batch's mean loss, return `val_loss`, and for a mixture `val_loss/NAME`."""
        by_source: dict[str, list[tuple[float, int]]] = {}
        for number, ((name, indices), loss) in enumerate(zip(self._batches, losses, strict=True)):
            # Each target weighs the same. In text, all sequences have the same number of them.
            is_packed = self._sources[name].is_packed
            weight = count_targets(self.batch(number)) if is_packed else len(indices)
            by_source.setdefault(name, []).append((loss, weight))
        means = {name: _weighted_mean(pairs) for name, pairs in by_source.items()}
        if "" in means:
            return {"val_loss": means[""]}
        mixed = _weighted_mean([(mean, self._weights.get(name, 0)) for name, mean in means.items()])
        return {"val_loss": mixed} | {f"val_loss/{name}": mean for name, mean in means.items()}


def spread(corpus: Corpus, start: int, length: int, sequences: int, batch_size: int) -> list[Batch]:
    """Return batches of inputs and targets that are spread evenly over the end of a corpus.

    Args:
        corpus: The tokens to read.
        start: The index of the first token that may be used.
        length: The number of tokens in a sequence.
        sequences: How many sequences to return in all. There are fewer if the corpus is too short.
        batch_size: The number of sequences in each batch. The last batch may be smaller.
    """
    available = count_sequences(corpus.tokens - start, length)
    return [
        to_batch([corpus.read(start + index * length, length + 1) for index in indices])
        for indices in _spread_indices(available, sequences, batch_size)
    ]


def _spread_indices(available: int, wanted: int, batch_size: int) -> list[list[int]]:
    """Choose up to `wanted` indices at even distances, and group them into batches."""
    count = min(wanted, available)
    indices = [number * available // count for number in range(count)]
    return [indices[first : first + batch_size] for first in range(0, count, batch_size)]


def _weighted_mean(pairs: Sequence[tuple[float, float]]) -> float:
    values, weights = zip(*pairs, strict=True)
    return statistics.fmean(values, weights)
