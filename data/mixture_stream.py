"""The stream of a mixture. Each position belongs to one source, and holds its next sequence.

`interleave.py` chooses the source. Each source goes through its own epochs, in its own order, and
its weight only says how fast. So no change of weights can make a source repeat a sequence within an
epoch, or miss one.
"""

import bisect
import collections
import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from data.batches import Validation
from data.config import CorpusError, DataConfig
from data.corpus import Corpus
from data.interleave import Interleaving, Weights
from data.mixture import Mixture, naming_source
from data.sequences import Row, Sequences
from data.stream import BaseStream, Stream

# With many sources `tokens/NAME` would be most of the log, so it is then logged less often.
MANY_SOURCES = 32
MANY_SOURCES_LOGGED_EVERY = 100
# The data has *shifted* when changes of the weights have moved this share of it to other sources.
SHIFT = 0.1


class MixtureStream(BaseStream):
    """Reads a mixture's batches by position. Call `set_weights` before the first read.

    The phases that have begun are saved with the position, and are rolled back with it.

    Args:
        mixture: The prepared sources.
        block_size: The number of tokens in a sequence.
        seed: With a source's name, it selects the shuffle of each of that source's epochs.
    """

    def __init__(self, mixture: Mixture, block_size: int, seed: int) -> None:
        super().__init__(mixture, block_size)
        self._sources: dict[str, Sequences] = {}
        for name, corpus in mixture.corpora.items():
            with naming_source(name):
                config = mixture.configs[name]
                self._sources[name] = Sequences(corpus, config, block_size, f"{seed}/{name}")
        self._dropped = mixture.dropped
        self._packed = {name for name, source in self._sources.items() if source.is_packed}
        self.holds_out_the_end = any(s.holds_out_the_end for s in self._sources.values())
        self._phases: list[tuple[int, dict[str, float]]] = []  # each one's start and weights
        self._shifts: list[tuple[int, dict[str, float]]] = []  # the phases that are a shift
        self._order = Interleaving()
        self._counts_in_range: dict[tuple[int, int], collections.Counter[str]] = {}

    def copy(self) -> "MixtureStream":
        """Return a stream at the same position, whose later weights are its own."""
        other = copy.copy(self)
        other.load_state_dict(self.state_dict())
        return other

    def set_weights(self, taken: int, weights: Weights) -> None:
        """Use these weights once `taken` sequences have been trained on.

        Call it after `leave_out` and after a restore, and for later phases in their order. Skipped
        positions just before the change keep the earlier weights.
        """
        start = self.after(0, taken) if self._phases else 0
        used = {name: float(weight) for name, weight in sorted(weights.items()) if weight > 0}
        self._require(used)
        if not self._phases or used != self._phases[-1][1]:
            self._add_phase(start, used)

    def _require(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._sources:
                raise CorpusError(
                    f"these steps need the source {name}, which was dropped later, and whose "
                    f"tokens are gone. Add data.mix.{name}.path=PATH, and to `ftgpt train` also "
                    f"data.mix.{name}.weight=0"
                )

    def _add_phase(self, start: int, weights: dict[str, float]) -> None:
        self._phases.append((start, weights))
        self._order.add_phase(start, weights)
        if not self._shifts or _share_moved(self._shifts[-1][1], weights) > SHIFT:
            self._shifts.append((start, weights))

    def shifts_within(self, count: int) -> bool:
        """Whether one of the next `count` sequences is the first after a shift of the data."""
        end = self.after(self.position, count)
        return any(self.position <= start < end for start, _ in self._shifts)

    def has_masks_within(self, count: int) -> bool:
        """Whether a step of the next `count` sequences must count its targets.

        That changes its rounding, so it must not depend on sources that have no weight in the step.
        """
        if not self._packed:
            return False
        end = self.after(self.position, count)
        starts = [start for start, _ in self._phases]
        first = bisect.bisect_right(starts, self.position) - 1
        in_step = self._phases[first : bisect.bisect_left(starts, end)]
        return any(not self._packed.isdisjoint(weights) for _, weights in in_step)

    def _read(self, position: int) -> Row:
        name, number = self._order.locate(position)
        return self._sources[name].training(number)

    def _heading(self, position: int) -> str:
        name, _ = self._order.locate(position)
        return f"[source {name}]\n"

    def validation(self, sequences: int, batch_size: int) -> Validation:
        """Return the held-out batches of every source. `val_loss` has the last step's weights."""
        _, weights = self._phases_begun()[-1]
        self._require(weights)
        unused = self._dropped - weights.keys()
        sources = {name: own for name, own in sorted(self._sources.items()) if name not in unused}
        return Validation(sources, weights, sequences, batch_size)

    def metrics(self, step: int, last_step: int) -> dict[str, float]:
        """Return `tokens/NAME`, the tokens that were trained on, for each source that has begun."""
        is_due = step % MANY_SOURCES_LOGGED_EVERY == 0 or step == last_step
        if len(self._sources) > MANY_SOURCES and not is_due:
            return {}
        counts = collections.Counter(self._order.counts(self.position))
        for start, end in self._skipped:
            if start < self.position:
                counts.subtract(self._counts_between(start, min(end, self.position)))
        return {f"tokens/{name}": counts[name] * self.tokens_per_sample for name in sorted(counts)}

    def _counts_between(self, start: int, end: int) -> collections.Counter[str]:
        """Count each source's positions in a range that the stream has passed, and so is final."""
        if (start, end) not in self._counts_in_range:
            counts = collections.Counter(self._order.counts(end))
            counts.subtract(self._order.counts(start))
            self._counts_in_range[start, end] = counts
        return self._counts_in_range[start, end]

    def epochs(self, taken: int) -> dict[str, float]:
        """Return how many epochs each source has made, once `taken` sequences are trained on."""
        counts = self._order.counts(self.after(0, taken))
        return {
            name: counts.get(name, 0) / source.epoch_size
            for name, source in sorted(self._sources.items())
        }

    def _phases_begun(self) -> Sequence[tuple[int, dict[str, float]]]:
        return [phase for phase in self._phases if phase[0] < self.position]

    def state_dict(self) -> dict[str, Any]:
        # A phase that has not begun may still be changed, so it is left out.
        phases = [{"start": start, "weights": weights} for start, weights in self._phases_begun()]
        return {"position": self.position, "phases": phases}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.position = state["position"]
        self._phases = []
        self._shifts = []
        self._order = Interleaving()
        self._counts_in_range = {}
        for phase in state["phases"]:
            self._add_phase(phase["start"], phase["weights"])


def _share_moved(before: Weights, after: Weights) -> float:
    """Return the share of the data that comes from other sources than before."""
    before_total = sum(before.values())
    after_total = sum(after.values())
    gains = [weight / after_total - before.get(n, 0) / before_total for n, weight in after.items()]
    return sum(gain for gain in gains if gain > 0)


def stream_of(
    corpus: Corpus | Mixture, config: DataConfig, block_size: int, seed: int
) -> Stream | MixtureStream:
    """Return the stream of a single corpus or of a mixture. The arguments are `Stream`'s."""
    if isinstance(corpus, Mixture):
        return MixtureStream(corpus, block_size, seed)
    return Stream(corpus, config, block_size, seed)
