"""The manifest. A checkpoint exists once this file does, and consists of what it lists."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from ft.errors import InputError

FORMAT = 1
NAME = "manifest.json"
SHARD_NAME = re.compile(r"rank-\d+-gen-\d+\.safetensors")  # so never a path that leads elsewhere


class Damaged(Exception):
    """A checkpoint's file is missing or wrong. The message names it."""


@dataclass(frozen=True)
class ShardFile:
    name: str
    size: int
    xxh3_128: str

    @classmethod
    def of(cls, path: Path) -> "ShardFile":
        checksum = xxhash.xxh3_128()
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                checksum.update(chunk)
            return cls(path.name, file.tell(), checksum.hexdigest())

    def problem(self, folder: Path) -> str | None:
        path = folder / self.name
        try:
            found = ShardFile.of(path)
        except OSError as error:
            return f"{path}: {error.strerror}"
        if found.size != self.size:
            return f"{path} has {found.size} bytes, not {self.size}"
        return None if found == self else f"{path} fails its checksum"


@dataclass(frozen=True)
class Manifest:
    run_id: str
    generation: int
    step: int
    decisions: list[dict[str, Any]]  # those that the state embodies
    values: dict[str, Any]  # the state that is not tensors
    tensors: dict[str, dict[str, Any]]  # the shape and dtype of each whole tensor
    files: list[ShardFile]  # in rank order

    def to_json(self) -> str:
        body = {"format": FORMAT, **asdict(self)}
        return json.dumps({**body, "checksum": _checksum(body)})

    @classmethod
    def from_json(cls, text: str | bytes, where: object = NAME) -> "Manifest":
        try:
            body = json.loads(text)
            if body.pop("checksum") != _checksum(body):
                raise Damaged(f"{where} fails its checksum")
            # Only now, or a flipped bit in the version would pass for a later release's work.
            if (version := body.pop("format")) != FORMAT:
                raise InputError(f"{where} has format {version}; this ftgpt reads {FORMAT}")
            files = [ShardFile(**entry) for entry in body.pop("files")]
            if not all(SHARD_NAME.fullmatch(file.name) for file in files):
                raise Damaged(f"{where} lists a file that is no shard of its folder")
            return cls(**body, files=files)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Damaged(f"{where} is not a whole manifest") from error


def shard_name(rank: int, generation: int) -> str:
    # With the generation in it, a superseded writer cannot overwrite its successor's file.
    return f"rank-{rank:05d}-gen-{generation:06d}.safetensors"


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(body, sort_keys=True).encode())
