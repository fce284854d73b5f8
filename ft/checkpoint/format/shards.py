"""A shard file: one rank's rows of every tensor, in the safetensors format.

The file has 8 bytes that give the header's length, then a JSON header, then the tensors' bytes.
The header also says where each tensor's rows belong in the whole tensor, in the form that
torch.distributed.checkpoint (DCP) reads.

We do not use the safetensors library, because it can only serialize a whole new file. We compute
the header once and overwrite the tensors in place, so that a snapshot is just a memory copy.
"""

import hashlib
import json
import math
import mmap
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ft.checkpoint.format.state import Description
from ft.parallel.sharding import rows_of

Buffer = mmap.mmap | bytearray

_LENGTH_BYTES = 8  # the size of the number at the start of the file
_ALIGNMENT = 64  # the header is padded, so that the tensors start at a multiple of this
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def lay_out(tensors: Description, rank: int, world_size: int) -> tuple[bytes, int]:
    """Return the bytes that come before the tensors in one rank's file, and the file's size."""
    entries = {}
    offsets = {}
    end = 0
    dtypes = {name: getattr(torch, tensor["dtype"]) for name, tensor in tensors.items()}
    # With the widest types first, every tensor is aligned for its type without any padding.
    for name in sorted(tensors, key=lambda name: -dtypes[name].itemsize):
        shape = list(tensors[name]["shape"])
        offset = [0] * len(shape)
        if tensors[name]["sharded"]:
            rows = rows_of(shape[0], rank, world_size)
            offset[0] = rows.start
            shape[0] = len(rows)
        elif rank != 0:
            continue  # an unsharded tensor is the same on every rank, so only rank 0 saves it
        size = math.prod(shape) * dtypes[name].itemsize
        if size == 0:
            continue  # DCP's reader infers a tensor's shape from its pieces; empty ones mislead it
        entries[name] = {
            "dtype": _DTYPE_NAMES[dtypes[name]],
            "shape": shape,
            "data_offsets": [end, end + size],
        }
        offsets[name] = {"saved_offsets": offset}
        end += size
    text = json.dumps({"__metadata__": {"DCP_SHARDING_INFO": json.dumps(offsets)}, **entries})
    text += " " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text.encode()
    return header, len(header) + end


def views(buffer: Buffer) -> dict[str, Tensor]:
    """Return a file's tensors by name. They share its memory, so writing to one changes it."""
    start = _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES], "little")
    entries = json.loads(buffer[_LENGTH_BYTES:start])
    del entries["__metadata__"]
    content = torch.frombuffer(buffer, dtype=torch.uint8)[start:]
    tensors = {}
    for name, entry in entries.items():
        begin, end = entry["data_offsets"]
        tensors[name] = content[begin:end].view(_DTYPES[entry["dtype"]]).view(entry["shape"])
    return tensors


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def digest(files: Iterable[Buffer]) -> str:
    """Return a hash of a checkpoint's tensors that does not depend on how they are sharded.

    It is the SHA-256 of a list of each tensor's name and the SHA-256 of its bytes. The files must
    come in rank order, which is the order of the rows.
    """
    hashes = {}
    for file in files:
        for name, rows in views(file).items():
            if name not in hashes:
                hashes[name] = hashlib.sha256()
            hashes[name].update(as_bytes(rows).numpy().data)
    return digest_of_hashes({name: checksum.hexdigest() for name, checksum in hashes.items()})


def digest_of_hashes(hashes: Mapping[str, str]) -> str:
    """Return the digest, given the SHA-256 of each tensor that is not empty."""
    lines = (f"{name} {hashes[name]}\n" for name in sorted(hashes))
    return hashlib.sha256("".join(lines).encode()).hexdigest()
