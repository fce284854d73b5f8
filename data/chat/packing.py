"""Fills sequences with whole conversations, in a fixed amount of memory.

It takes a window of conversations at a time. The longest goes first, and each goes into the fullest
sequence that has room for it: best-fit decreasing. What is left of a sequence is padding.

Stored runs prepare their corpus again by this order, so any change to it would change their data.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from data import marks
from data.ids import Ids

_WINDOW_SEQUENCES = 256
_LEAST_WINDOW_TOKENS = 1 << 18


@dataclass
class Counts:
    """What became of the conversations."""

    packed: int = 0
    too_long: int = 0
    tokens: int = 0  # of those that were packed
    sequences: int = 0


def pack(conversations: Iterable[Ids], length: int, padding: int, counts: Counts) -> Iterator[Ids]:
    """Yield the marked ids of whole sequences, many at a time. Longer conversations are left out.

    Args:
        conversations: The marked ids of each.
        length: The tokens in a sequence.
        padding: The id that fills a sequence up.
        counts: Is kept up to date.
    """
    window: list[Ids] = []
    tokens = 0
    for conversation in conversations:
        if len(conversation) > length:
            counts.too_long += 1
            continue
        window.append(conversation)
        tokens += len(conversation)
        if tokens >= max(_WINDOW_SEQUENCES * length, _LEAST_WINDOW_TOKENS):
            yield _sequences_of(window, length, padding, counts)
            window = []
            tokens = 0
    if window:
        yield _sequences_of(window, length, padding, counts)


def best_fit(sizes: Sequence[int], length: int) -> list[list[int]]:
    """Return the indices of the sizes that share each sequence.

    The sequences follow the order of their longest members. If they went by length, the held-out
    end of a corpus would have only short conversations.
    """
    sequences: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # each sequence's free tokens and its index, in rising order
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        place = bisect.bisect_left(rooms, (sizes[index], 0))
        if place == len(rooms):
            room, number = length, len(sequences)
            sequences.append([])
        else:
            room, number = rooms.pop(place)
        sequences[number].append(index)
        bisect.insort(rooms, (room - sizes[index], number))
    return sorted(sequences)


def _sequences_of(window: list[Ids], length: int, padding: int, counts: Counts) -> Ids:
    sequences = best_fit([len(conversation) for conversation in window], length)
    values = np.full((len(sequences), length), padding << marks.BITS, np.int64)
    for row, members in zip(values, sequences, strict=True):
        joined = np.concatenate([window[index] for index in members])
        row[: len(joined)] = joined
        row[len(joined) : len(joined) + 1] |= marks.BEGINS
        counts.tokens += len(joined)
    counts.packed += len(window)
    counts.sequences += len(sequences)
    return values.ravel()
