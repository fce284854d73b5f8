"""The training data as an endless stream in which each position always holds the same sequence.

The sequence at a position is computed from the position and the seed (see `sequences.py`), so any
rank can read any position directly.

No rank has a data loader of its own. The only state is the next position, which is the same on
every rank. That is why a run can resume on any number of ranks without losing or repeating a
sample.

After a loss spike, the run may skip a range of positions. The stream then jumps over that range,
and all other positions still hold the same sequences.
"""

from collections.abc import Sequence

import numpy as np

from data.batches import Batch, Validation, to_batch
from data.config import DataConfig
from data.corpus import Corpus
from data.mixture import Mixture
from data.sequences import Row, Sequences
from ft.base.cursor import Cursor


class BaseStream(Cursor):
    """What the streams of a single corpus and of a mixture share: batches, by position.

    Reading a batch does not move the stream. After each step, the training loop sets
    `stream.position = stream.after(stream.position, global_batch)`.

    Attributes:
        tokens_per_sample: The number of tokens in a sequence.
        noise: Ranges of positions that return random tokens. Tests use them to cause a loss spike.
    """

    tokens_per_sample: int

    def __init__(self, corpus: Corpus | Mixture, block_size: int) -> None:
        super().__init__()
        self.tokens_per_sample = block_size
        self.noise: Sequence[tuple[int, int]] = ()
        self._corpus = corpus

    def batch(self, position: int, size: int) -> Batch:
        """Return the inputs and targets of the next `size` sequences, from `position` on.

        The tensors have the shape `(size, block_size)`. Skipped positions are left out.
        """
        return to_batch([self._sequence_at(self.after(position, offset)) for offset in range(size)])

    def _sequence_at(self, position: int) -> Row:
        """Return the `block_size + 1` tokens at a position. The extra one is the last target."""
        if any(start <= position < end for start, end in self.noise):
            generator = np.random.default_rng(position)
            return generator.integers(self._corpus.vocab_size, size=self.tokens_per_sample + 1)
        return self._read(position)

    def _read(self, position: int) -> Row:
        raise NotImplementedError

    def text(self, position: int, count: int) -> str:
        """Decode `count` sequences from `position` on, so that a person can read a batch."""
        tokenizer = self._corpus.tokenizer()
        texts = []
        for offset in range(count):
            own_position = self.after(position, offset)
            inputs = self.batch(own_position, 1)[0][0]
            texts.append(self._heading(own_position) + tokenizer.decode(inputs.tolist()))
        return "\n--\n".join(texts)

    def _heading(self, position: int) -> str:
        return ""


class Stream(BaseStream):
    """Reads a single corpus's training batches by position, and its fixed validation batches.

    Args:
        corpus: The prepared tokens.
        config: Only `shuffle`, `order`, `val_fraction` and `val_split` are used.
        block_size: The number of tokens in a sequence.
        seed: Selects the shuffle of each epoch.

    Attributes:
        epoch_size: The number of training sequences in the corpus.
        held_out_size: The number of validation sequences in the corpus.
    """

    def __init__(self, corpus: Corpus, config: DataConfig, block_size: int, seed: int) -> None:
        super().__init__(corpus, block_size)
        self._sequences = Sequences(corpus, config, block_size, seed)
        self.epoch_size = self._sequences.epoch_size
        self.held_out_size = self._sequences.held_out_size
        self.holds_out_the_end = self._sequences.holds_out_the_end

    def _read(self, position: int) -> Row:
        return self._sequences.training(position)

    def validation(self, sequences: int, batch_size: int) -> Validation:
        """Return validation batches with up to `sequences` sequences, the same on every call."""
        return Validation({"": self._sequences}, {}, sequences, batch_size)

    def shifts_within(self, count: int) -> bool:
        """Whether the kind of data changes in the next `count` sequences. Only a mixture's can."""
        return False

    def has_masks_within(self, count: int) -> bool:
        """Whether a step of the next `count` sequences must count its targets."""
        return self._sequences.is_packed

    def metrics(self, step: int, last_step: int) -> dict[str, float]:
        """Return a step's metrics of the data. Only a mixture has any."""
        return {}

    def epochs(self, taken: int) -> dict[str, float]:
        """Return how many epochs the corpus has made, once `taken` sequences are trained on."""
        return {"": self.after(0, taken) / self.epoch_size}
