"""A gradient norm that cannot depend on where the shards are cut.

Clipping multiplies every gradient by this number, so its last bit reaches every weight. A sum of
floats depends on its order; a sum of integers does not. Each square is therefore rounded to a
fixed-point integer, on a scale set by the largest value in the whole tensor.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_CHUNK = 1 << 24  # elements at a time, which bounds the scratch memory
_INFINITY_BITS = 0x7F800000


@torch.no_grad()
def global_norm(shards: Sequence[Tensor], whole_numels: Sequence[int], copy: bool = False) -> float:
    """The 2-norm of fp32 tensors, from each rank's shards and the sizes of the whole tensors.

    Shards that are a `copy` of another rank's are not counted again.
    """
    peaks = torch.stack([s.abs().max() if s.numel() else s.new_zeros(()) for s in shards]).cpu()
    # As integers, non-negative floats keep their order and NaN is the largest. A maximum of
    # floats may drop a NaN, depending on which rank holds it.
    bits = peaks.abs_().view(torch.int32)
    dist.all_reduce(bits, dist.ReduceOp.MAX)
    if bits.max() >= _INFINITY_BITS:
        return float(peaks[bits.argmax()])

    shifts = [_shift(peak, n) for peak, n in zip(peaks.tolist(), whole_numels, strict=True)]
    sums = torch.stack([_sum_of_squares(s, k) for s, k in zip(shards, shifts, strict=True)]).cpu()
    dist.all_reduce(sums.zero_() if copy else sums)
    squares = (math.ldexp(total, -2 * k) for total, k in zip(sums.tolist(), shifts, strict=True))
    return math.sqrt(math.fsum(squares))


def _shift(peak: float, numel: int) -> int:
    """The largest k for which `numel` squares of `peak * 2**k` still fit in an int64."""
    bits_per_value = (63 - numel.bit_length()) // 2
    return min(bits_per_value - math.frexp(peak)[1], 127)  # 2**128 is no fp32


def _sum_of_squares(shard: Tensor, shift: int) -> Tensor:
    total = shard.new_zeros((), dtype=torch.int64)
    for chunk in shard.view(-1).split(_CHUNK):
        scaled = chunk * 2.0**shift
        total += scaled.mul_(scaled).round_().long().sum()
    return total
