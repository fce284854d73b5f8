"""A *record*: a JSON file with a checksum. Every file that a run's bits depend on is one.

A flipped digit leaves valid JSON, and would change the run without a word. So the environment, the
claims and the spike records hold a checksum of their other fields, as the manifests do. That is
their format 2. Format 1 is the same without the checksum, and is still read.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import xxhash

from ft.base import durable

FORMAT = 2


def checksum(value: Any) -> str:
    """Return a hash of a value's JSON form."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def write(
    path: Path, fields: dict[str, Any], unchecked: Collection[str] = (), *, exclusive: bool = False
) -> None:
    """Write a record durably. Its checksum leaves out the `unchecked` fields."""
    durable.write(path, json.dumps(add(fields, unchecked), indent=2) + "\n", exclusive=exclusive)


def read(path: Path, unchecked: Collection[str] = ()) -> dict[str, Any]:
    """Return the fields that `write` was given. Raises ValueError if they are not intact."""
    return verify(json.loads(path.read_bytes()), unchecked)


def add(fields: dict[str, Any], unchecked: Collection[str] = ()) -> dict[str, Any]:
    """Return `fields` with a `format` and a `checksum`, which leaves out the `unchecked` fields."""
    record = {"format": FORMAT, **fields}
    return record | {"checksum": _checksum_of_fields(record, unchecked)}


def verify(record: Any, unchecked: Collection[str] = ()) -> dict[str, Any]:
    """Return the fields that were passed to `add`. Raises ValueError if they are not intact."""
    if not isinstance(record, dict):
        raise ValueError("it is not what ftgpt wrote")
    version = record.get("format", 1)
    if version not in (1, FORMAT):
        raise ValueError(f"it has format {version}, and this ftgpt reads 1 and {FORMAT}")
    needs_checksum = version == FORMAT or "checksum" in record
    if needs_checksum and record.get("checksum") != _checksum_of_fields(record, unchecked):
        raise ValueError("it fails its checksum")
    return {name: value for name, value in record.items() if name not in ("format", "checksum")}


def _checksum_of_fields(record: dict[str, Any], unchecked: Collection[str]) -> str:
    left_out = {"checksum", *unchecked}
    return checksum({name: value for name, value in record.items() if name not in left_out})
