"""A seeded shuffle that is computed for one index at a time, and never stored."""

import struct

import xxhash

_ROUNDS = 6


def permute(index: int, size: int, seed: int) -> int:
    """Where the shuffle of `range(size)` that `seed` picks puts `index`.

    A Feistel network permutes the numbers below a power of four, whatever its round function.
    Applying it again until the result is below `size` permutes `range(size)`, in under four
    passes on average.
    """
    if not 0 <= index < size:
        raise IndexError(f"{index} is not in range({size})")
    half_bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_ in range(_ROUNDS):
            noise = xxhash.xxh3_64_intdigest(struct.pack("<QQQ", seed, round_, right))
            left, right = right, left ^ (noise & mask)
        index = (left << half_bits) | right
        if index < size:
            return index
