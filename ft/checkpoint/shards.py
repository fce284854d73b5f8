"""Shard files: safetensors, with each tensor's offset where torch.distributed.checkpoint looks."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from ft import durable
from ft.sharding import local_rows

SHARDING_INFO = "DCP_SHARDING_INFO"


def write(path: Path, tensors: Mapping[str, Tensor], rank: int) -> None:
    parts, offsets = {}, {}
    for name, tensor in tensors.items():
        part, first_row = local_rows(tensor)
        # An empty shard would mislead DCP's reader, and what every rank holds is saved once.
        if part.numel() and (isinstance(tensor, DTensor) or rank == 0):
            parts[name] = part.to("cpu", copy=True)  # safetensors refuses tied tensors
            offsets[name] = {"saved_offsets": [first_row, *[0] * part.dim()][: part.dim()]}
    save_file(parts, path, metadata={SHARDING_INFO: json.dumps(offsets)})
    durable.sync(path)


def read(paths: Iterable[Path], tensors: Mapping[str, Tensor]) -> None:
    """Fill this rank's rows of each tensor from files that any number of ranks wrote.

    DCP's own reader would do, but it trusts every file in a folder, listed in a manifest or not.
    """
    for path in paths:
        with safe_open(path, framework="pt") as file:
            for name, first_row in _first_rows(file).items():
                mine, my_first_row = local_rows(tensors[name])
                if not mine.dim():
                    mine.copy_(file.get_tensor(name))
                    continue
                stored = file.get_slice(name)
                start = max(first_row, my_first_row)
                end = min(first_row + stored.get_shape()[0], my_first_row + len(mine))
                if start < end:
                    rows = stored[start - first_row : end - first_row]
                    mine[start - my_first_row : end - my_first_row] = rows


def digest(paths: Iterable[Path]) -> str:
    """SHA-256 over each tensor's name and the SHA-256 of its bytes, whatever the sharding.

    The files must come in rank order, which is the order of the rows.
    """
    hashes: dict[str, hashlib._Hash] = {}
    for path in paths:
        with safe_open(path, framework="pt") as file:
            for name in _first_rows(file):
                content = file.get_tensor(name).reshape(-1).view(torch.uint8).numpy()
                hashes.setdefault(name, hashlib.sha256()).update(content.data)
    lines = (f"{name} {hashes[name].hexdigest()}\n" for name in sorted(hashes))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _first_rows(file: safe_open) -> dict[str, int]:
    info = json.loads(file.metadata()[SHARDING_INFO])
    return {name: (entry["saved_offsets"] or [0])[0] for name, entry in info.items()}
