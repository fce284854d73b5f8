"""A gradient norm that cannot depend on where the shards are cut.

Clipping multiplies every gradient by this number, so its last bit reaches every weight. A sum of
floats depends on its order; a sum of integers does not. Each square is therefore rounded to a
fixed-point integer, and the integers are added.

The tensors are taken in *bundles*: one large tensor, or several small ones. Each bundle has its own
fixed-point scale, which follows from its largest value on any rank.

The work takes a few kernels for each large chunk of values, however many tensors there are, and the
host reads the device once.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ft.parallel import device, foreach
from ft.parallel.group import Group

_BUNDLE_NUMEL = 1 << 20  # small tensors share a bundle up to this size. It enters the bits.
_ROW_NUMEL = 1 << 14  # bundles are padded to whole rows of this length. It does not enter the bits.
_MANTISSA_BITS = 52  # of a double
_EXPONENT_BIAS = 1023


def gradients_of(parameters: Iterable[Tensor]) -> list[DTensor]:
    return [p.grad for p in parameters if isinstance(p.grad, DTensor)]


def grad_norm(gradients: Sequence[DTensor], group: Group) -> float:
    """The 2-norm of sharded gradients. Every rank must call it, and gets the same bits."""
    squares = Squares.of_gradients(gradients, group)
    group.add_counts([squares.sums])
    return squares.norm()


def clip_(shards: list[Tensor], norm: float, max_norm: float) -> None:
    """Scale gradient shards so that the whole `norm` is at most `max_norm`. 0 means no limit."""
    if 0 < max_norm < norm:
        foreach.multiply_(shards, max_norm / norm)


class Squares:
    """This rank's sums of squares, as integers. All ranks must make theirs together.

    Add `sums` over the ranks, and then call `norm`. That is left to the caller, so that the sums
    can share an all-reduce with other values.

    Args:
        shards: This rank's shards of some fp32 tensors.
        whole_numels: The sizes of the whole tensors.
        group: The ranks. Under HSDP, only the values of the first replica count.
    """

    @torch.no_grad()
    def __init__(self, shards: Sequence[Tensor], whole_numels: Sequence[int], group: Group) -> None:
        numels = tuple(shard.numel() for shard in shards)
        layout = _layout(numels, tuple(whole_numels), group.device)
        peaks = _peaks(shards, layout, group)
        # Multiplied by 2**shift, a bundle's largest value just fits its number of bits.
        shifts = layout.value_bits - torch.frexp(peaks.double()).exponent
        row_sums = _row_sums(shards, shifts, layout)

        on_host = torch.cat([peaks.view(torch.int32).long(), shifts, row_sums]).cpu()
        count = len(layout.bundles)
        peak_bits, self._shifts, row_sums = on_host.split([count, count, len(on_host) - 2 * count])
        self._largest = float(peak_bits.max().int().view(torch.float32))
        self.sums = torch.zeros(count, dtype=torch.int64)
        if group.replica == 0:
            self.sums.index_add_(0, layout.bundle_of_row_on_host, row_sums)

    @classmethod
    @torch.no_grad()
    def of_gradients(cls, gradients: Sequence[DTensor], group: Group) -> "Squares":
        shards = [gradient.to_local() for gradient in gradients]
        whole_numels = [gradient.numel() for gradient in gradients]
        return cls(shards, whole_numels, group)

    def norm(self) -> float:
        if not math.isfinite(self._largest):
            return self._largest
        pairs = zip(self.sums.tolist(), self._shifts.tolist(), strict=True)
        return math.sqrt(math.fsum(math.ldexp(total, -2 * shift) for total, shift in pairs))


@dataclass(frozen=True)
class _Layout:
    """Which shards form each bundle, and which rows they fill on this rank."""

    bundles: list[list[int]]  # the indices of each bundle's shards
    paddings: list[Tensor]  # the zeros that complete each bundle's last row
    value_bits: Tensor  # for each bundle, the bits that a value may have before it is squared
    bundle_of_shard: Tensor  # for each shard that is not empty
    bundle_of_row: Tensor
    bundle_of_row_on_host: Tensor


@functools.lru_cache(maxsize=4)  # the sizes are the same at every step
def _layout(numels: tuple[int, ...], whole_numels: tuple[int, ...], on: torch.device) -> _Layout:
    # The whole sizes decide the bundles, so that they are the same on any number of ranks.
    bundles: list[list[int]] = []
    bundle_numels: list[int] = []
    for index, numel in enumerate(whole_numels):
        if not bundles or bundle_numels[-1] + numel > _BUNDLE_NUMEL:
            bundles.append([])
            bundle_numels.append(0)
        bundles[-1].append(index)
        bundle_numels[-1] += numel

    zeros = torch.zeros(_ROW_NUMEL, device=on)
    paddings = []
    bundle_of_shard = []
    bundle_of_row = []
    for number, bundle in enumerate(bundles):
        rows, left_over = divmod(sum(numels[index] for index in bundle), _ROW_NUMEL)
        paddings.append(zeros[left_over:])
        bundle_of_row += [number] * (rows + 1)
        bundle_of_shard += [number for index in bundle if numels[index]]

    # A square must fit a double's mantissa, and the sum of a bundle's squares must fit an int64.
    value_bits = [min(63 - n.bit_length(), _MANTISSA_BITS) // 2 for n in bundle_numels]
    return _Layout(
        bundles=bundles,
        paddings=paddings,
        value_bits=torch.tensor(value_bits, device=on),
        bundle_of_shard=torch.tensor(bundle_of_shard, dtype=torch.int64, device=on),
        bundle_of_row=torch.tensor(bundle_of_row, device=on),
        bundle_of_row_on_host=torch.tensor(bundle_of_row),
    )


def _peaks(shards: Sequence[Tensor], layout: _Layout, group: Group) -> Tensor:
    """The largest magnitude in each bundle on any rank, or NaN if the bundle holds a NaN.

    The floats are compared by their bit patterns, as integers. That keeps their order, and makes
    NaN the largest. A maximum of floats could drop a NaN, depending on which rank holds it.
    """
    bits = torch.zeros(len(layout.bundles), dtype=torch.int32, device=group.device)
    if filled := [shard for shard in shards if shard.numel()]:
        of_shards = foreach.largest_magnitudes(filled).abs().view(torch.int32)
        bits.scatter_reduce_(0, layout.bundle_of_shard, of_shards, "amax")
    group.all_reduce(bits, largest=True)
    return bits.view(torch.float32)


def _row_sums(shards: Sequence[Tensor], shifts: Tensor, layout: _Layout) -> Tensor:
    """For each row, the sum of `round(value**2 * 4**shift)` as an integer.

    One addition does both the scaling and the rounding. The square of a float is exact in a double.
    Adding it to the offset `2**52 / 4**shift` rounds it to a multiple of `1 / 4**shift`. The
    result's bit pattern is then the offset's pattern plus the integer that we want.
    """
    exponents = _EXPONENT_BIAS + _MANTISSA_BITS - 2 * shifts
    offset_bits = (exponents << _MANTISSA_BITS)[layout.bundle_of_row]
    # A row's sum of bit patterns wraps round in an int64. So does this, and the two cancel.
    excess = offset_bits * _ROW_NUMEL

    pieces = []
    for bundle, padding in zip(layout.bundles, layout.paddings, strict=True):
        pieces += [shards[index].view(-1) for index in bundle]
        pieces.append(padding)
    chunk_numel = device.chunk_numel(shifts.device)
    chunk_rows = chunk_numel // _ROW_NUMEL
    offsets = offset_bits.view(torch.float64).unsqueeze(1).split(chunk_rows)
    sums = []
    for chunk, offset in zip(_chunks(pieces, chunk_numel), offsets, strict=True):
        rows = chunk.view(-1, _ROW_NUMEL)
        sums.append(torch.addcmul(offset, rows, rows).view(torch.int64).sum(1))
    return torch.cat(sums) - excess


def _chunks(pieces: Iterable[Tensor], numel: int) -> Iterator[Tensor]:
    """Yield what `torch.cat(pieces).split(numel)` would, without holding all of it at once."""
    chunk: list[Tensor] = []
    room = numel
    for piece in pieces:
        while len(piece) >= room:
            yield torch.cat([*chunk, piece[:room]])
            piece = piece[room:]
            chunk = []
            room = numel
        chunk.append(piece)
        room -= len(piece)
    if room < numel:
        yield torch.cat(chunk)
