"""How a packed corpus stores its tokens: each id is shifted up, and has two marks below it.

So the marks are sharded, hashed and fingerprinted along with the ids.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from data.ids import Ids

BITS = 2
TARGET = 1  # the loss counts the prediction of this token
BEGINS = 2  # it is the first of a conversation, or of the padding


def marked(ids: Ids, is_target: NDArray[np.bool_]) -> Ids:
    """Return one conversation as it is stored. Nothing can predict its first token."""
    values = (ids.astype(np.int64) << BITS) | (is_target * TARGET)
    values[0] = (values[0] & ~TARGET) | BEGINS
    return values


class PackedSequence(NamedTuple):
    """For each token: its id, whether it is a target, and its position in its chat."""

    ids: Ids
    is_target: NDArray[np.bool_]
    positions: Ids

    @classmethod
    def of(cls, values: Ids) -> "PackedSequence":
        indices = np.arange(len(values))
        starts = np.maximum.accumulate(np.where(values & BEGINS, indices, 0))
        return cls(values >> BITS, (values & TARGET) > 0, indices - starts)
