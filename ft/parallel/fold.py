"""Adding the rows of a matrix strictly from first to last.

`torch.sum` chooses its order by the shape and the hardware. A loop of `add_` has the right order,
but on a GPU it launches a kernel for each row, and there is a row for each rank.
"""

import functools
import itertools

import torch
from torch import Tensor

from ft.base.errors import Fatal
from ft.parallel import device


def add_rows(rows: Tensor, lengths: tuple[int, ...], out: Tensor | None = None) -> Tensor:
    """Cut `rows` into segments of these lengths, and return the sum of each segment as a row.

    Without `out`, the result may share its memory with `rows`.
    """
    if len(lengths) == len(rows):
        sums = rows
    elif device.is_gpu(rows.device):
        check_order(rows.device)
        sums = add_in_one_kernel(rows, lengths)
    else:  # on a CPU that kernel is not vectorised, so the loop is faster
        return add_in_a_loop(rows, lengths, out)
    return sums if out is None else out.copy_(sums)


def add_in_a_loop(rows: Tensor, lengths: tuple[int, ...], out: Tensor | None = None) -> Tensor:
    sums = rows.new_empty(len(lengths), rows.size(1)) if out is None else out
    for total, segment in zip(sums, rows.split(list(lengths)), strict=True):
        if len(segment) == 1:
            total.copy_(segment[0])
        else:
            torch.add(segment[0], segment[1], out=total)
        for row in segment[2:]:
            total.add_(row)
    return sums


def add_in_one_kernel(rows: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """`segment_reduce` gives each column of a matrix a thread, which goes down the rows."""
    offsets = _offsets(lengths, rows.device)
    # Minus zero is the one value that changes no other: 0.0 + -0.0 would lose a sign.
    # `unsafe` leaves out a check of the offsets, for which the host would wait for the GPU.
    return torch.segment_reduce(rows, "sum", offsets=offsets, initial=-0.0, unsafe=True)


@functools.cache
def check_order(on: torch.device) -> None:
    """Refuse a torch whose kernel adds in another order, as its documents do not promise one."""
    lengths = (2, 3, 600)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(sum(lengths), 67, generator=generator)
    rows[:, 0] = -0.0
    found = add_in_one_kernel(rows.to(on), lengths).cpu()
    if not torch.equal(found.view(torch.int32), add_in_a_loop(rows, lengths).view(torch.int32)):
        raise Fatal(
            f"segment_reduce in torch {torch.__version__} does not add rows in their order, so the "
            "bits would depend on the number of ranks. Install the torch of requirements.lock"
        )


@functools.lru_cache(maxsize=256)
def _offsets(lengths: tuple[int, ...], on: torch.device) -> Tensor:
    return device.to_device(torch.tensor([0, *itertools.accumulate(lengths)]), on)
