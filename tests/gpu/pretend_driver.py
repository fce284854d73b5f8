"""Importing this gives torch one pretend GPU, on which the CPU computes.

Like the real driver, it cannot be used in a process that was forked after its first call. Once the
file that BROKEN_DRIVER names exists, it fails in each process that has not used it yet.
"""

import os
from pathlib import Path

import torch

from ft.parallel import device

real_claim = device.claim
first_called_in = None  # a process id


def is_available():
    global first_called_in
    if is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if not first_called_in and not Path(os.environ.get("BROKEN_DRIVER", "/no/file")).exists():
        first_called_in = os.getpid()
    return bool(first_called_in)


def is_in_bad_fork():
    return first_called_in not in (None, os.getpid())


def claim(device_type, local_rank):
    device.resolve(device_type)
    return real_claim("cpu", local_rank)


class Cuda:
    """What ftgpt's device module sees as `torch.cuda`. The rest of torch sees no GPU."""

    is_available = staticmethod(is_available)
    _is_in_bad_fork = staticmethod(is_in_bad_fork)
    device_count = staticmethod(lambda: 1)
    get_device_name = staticmethod(lambda: "Pretend GPU")
    is_initialized = staticmethod(lambda: False)


class Torch:
    cuda = Cuda

    def __getattr__(self, name):
        return getattr(torch, name)


device.torch = Torch()
device.claim = claim
device.why_no_gpu = lambda: "the driver is broken"
