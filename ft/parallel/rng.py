"""Randomness as a function of what is being computed, so that there is no state to save."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
import xxhash

from ft.parallel import device


def seed_all(seed: int, *purpose: str | int) -> None:
    """Seed torch's, NumPy's and Python's global generators from the run's seed and a purpose.

    A `Session` calls it with the data position before each micro-batch. Dropout, and any random
    code that a fork adds, then depends neither on the rank nor on anything that ran before.

    Args:
        seed: The run's seed.
        purpose: Any names and numbers that tell this use of random numbers from every other.
    """
    value = seed_for(seed, *purpose)
    device.seed(value)
    np.random.seed(value % 2**32)
    random.seed(value)


def seed_for(seed: int, *purpose: str | int) -> int:
    return xxhash.xxh3_64_intdigest(repr((seed, *purpose)).encode())


@contextlib.contextmanager
def seeded_aside(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed the CPU's global generators for this block, and then put them back as they were."""
    of_torch, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    value = seed_for(seed, *purpose)
    torch.default_generator.manual_seed(value)
    np.random.seed(value % 2**32)
    random.seed(value)
    yield
    torch.set_rng_state(of_torch)
    np.random.set_state(of_numpy)
    random.setstate(of_python)
