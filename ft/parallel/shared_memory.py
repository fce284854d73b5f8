"""A transport for CPU ranks on one machine, which passes collectives through shared memory.

gloo would pass each collective through three threads and a loopback socket, all on cores that
training needs. Here a rank writes its part to shared memory, and then sends a short notice down a
pipe to every other rank. When a rank dies its pipes close, and that ends the others' wait.
"""

import contextlib
import itertools
import mmap
import os
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ft.base.ranks import in_shared_memory

_PIECE_BYTES = 4 << 20  # the most that a rank sends at a time; a larger tensor goes in pieces

_Address = tuple[str, list[int]]  # a file's path in /proc, and its device and inode numbers


class SharedMemoryTransport:
    def __init__(
        self, rank: int, memory: mmap.mmap, writers: list[FileIO], readers: list[FileIO]
    ) -> None:
        self._rank = rank
        self._size = len(readers) + 1
        self._others = [other for other in range(self._size) if other != rank]
        self._writers = writers
        self._readers = readers
        # There are two buffers, each with a cell for every sender and receiver. They are used in
        # turn. A rank gets back to a buffer only after the barrier of the other one, and every
        # rank has finished reading this buffer before it enters that barrier.
        buffers = torch.frombuffer(memory, dtype=torch.uint8).view(2, self._size, self._size, -1)
        self._buffers = itertools.cycle(buffers)
        self._cell_bytes = buffers.size(-1)

    def all_gather(self, parts: Tensor) -> None:
        """Fill in the other ranks' parts of `parts`. This rank's part must be filled already."""
        self._exchange(parts, [self._rank] * self._size, "all-gather")

    def all_to_all(self, parts: Tensor) -> None:
        """Send part k to rank k, and replace it with the part that rank k sends to this rank."""
        self._exchange(parts, list(range(self._size)), "all-to-all")

    def close(self) -> None:
        for pipe in self._writers + self._readers:
            pipe.close()

    def _exchange(self, parts: Tensor, part_for_rank: list[int], name: str) -> None:
        notice = f"an {name} of {parts.nbytes:15} bytes".encode()  # every notice has this length
        rows = parts.view(torch.uint8).view(self._size, -1)
        for piece in rows.split(self._cell_bytes, dim=1):
            cells = next(self._buffers)[..., : piece.size(1)]
            for other in self._others:
                cells[self._rank, other] = piece[part_for_rank[other]]
            self._barrier(notice)  # no rank may read before all have written
            for other in self._others:
                piece[other] = cells[other, self._rank]

    def _barrier(self, notice: bytes) -> None:
        """Wait for the other ranks, and check that they are in the same collective."""
        in_shared_memory.entered += 1
        in_shared_memory.waiting = True
        for pipe in self._writers:
            with contextlib.suppress(BrokenPipeError):  # the read below reports that rank's death
                pipe.write(notice)
        for other, pipe in zip(self._others, self._readers, strict=True):
            theirs = pipe.read(len(notice))
            if not theirs:
                raise dist.DistError(f"rank {other} has gone")
            if theirs != notice:
                both = b" ".join((notice + b" met " + theirs).split()).decode()
                raise RuntimeError(f"ranks {self._rank} and {other} are out of step: {both}")
        in_shared_memory.waiting = False


def connect(
    rank: int, size: int, gather: Callable[[Any], list[Any]]
) -> SharedMemoryTransport | None:
    """Return a transport on every rank, or None on every rank if one cannot reach the others.

    The ranks open one another's memory and pipes through /proc. Those files have no name in any
    folder, so a kill leaves nothing behind.
    """
    others = [other for other in range(size) if other != rank]
    with contextlib.ExitStack() as offered:
        memory = offered.enter_context(FileIO(os.memfd_create("collectives"), "w"))
        memory.truncate(2 * size * size * (_PIECE_BYTES // size))
        writers, addresses = [], {}
        for other in others:
            read_end, write_end = os.pipe()
            addresses[str(other)] = _address_of(offered.enter_context(FileIO(read_end)))
            writers.append(FileIO(write_end, "w"))
        offers = gather({"memory": _address_of(memory), "pipes": addresses})

        transport = None
        with contextlib.suppress(OSError), _open(offers[0]["memory"], "r+") as shared:
            readers = [_open(offers[other]["pipes"][str(rank)], "r") for other in others]
            transport = SharedMemoryTransport(rank, mmap.mmap(shared.fileno(), 0), writers, readers)
        # The files that this rank offered must stay open until every rank has opened them.
        all_connected = all(gather(transport is not None))
    return transport if all_connected else None


def _address_of(file: FileIO) -> _Address:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}", _identity(os.fstat(file.fileno()))


def _identity(status: os.stat_result) -> list[int]:
    return [status.st_dev, status.st_ino]


def _open(address: _Address, mode: str) -> FileIO:
    path, identity = address
    # If the rank is in another container, its process id means an unrelated process here.
    if _identity(Path(path).stat()) != identity:
        raise FileNotFoundError(path)
    return FileIO(path, mode)
