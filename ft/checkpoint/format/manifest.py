"""Manifests: the JSON files that say which shards make up a checkpoint.

In storage, one `Manifest` describes all the shards of a step. In RAM, each shard has its own
`SnapshotManifest`. A manifest is written after the shards that it describes, so it proves that
they are complete. It holds their checksums, and one of its own content.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

import xxhash

from ft.base.checksums import checksum
from ft.base.errors import InputError
from ft.checkpoint.format.shards import Buffer
from ft.checkpoint.format.state import Description

FORMAT = 1
NAME = "manifest.json"
# A manifest may list only such names, so that it cannot point outside its own folder.
SHARD_NAME = re.compile(r"rank-\d+-gen-(\d+)\.safetensors")


class Damaged(Exception):
    """A checkpoint's file is missing or wrong. The message names it."""


@dataclass(frozen=True)
class ShardFile:
    """A manifest's entry for one shard: the file's name, its size in bytes, and its checksum."""

    name: str
    size: int
    xxh3_128: str

    @classmethod
    def of(cls, content: Buffer, rank: int, generation: int) -> Self:
        # The name includes the generation, so a superseded rank cannot overwrite a newer shard.
        name = f"rank-{rank:05d}-gen-{generation:06d}.safetensors"
        return cls(name, len(content), _hash(content))

    def verify(self, content: Buffer, where: object) -> None:
        """Raise Damaged, with `where` in the message, unless `content` is this shard."""
        if len(content) != self.size:
            raise Damaged(f"{where} has {len(content)} bytes, not {self.size}")
        if _hash(content) != self.xxh3_128:
            raise Damaged(f"{where} fails its checksum")


@dataclass(frozen=True)
class _BaseManifest:
    """The fields that both kinds of manifest have, and their JSON form."""

    generation: int
    step: int
    decisions: list[dict[str, Any]]  # those that were in force at this step
    values: dict[str, Any]  # the state that is not tensors
    files: list[ShardFile]

    def to_json(self) -> str:
        body = {"format": FORMAT, **vars(self), "files": [vars(file) for file in self.files]}
        return json.dumps({**body, "checksum": checksum(body)})

    @classmethod
    def from_json(cls, text: str | bytes | bytearray, where: object = NAME) -> Self:
        """Parse and verify a manifest. `where` names its file in the error messages."""
        try:
            body = json.loads(text)
            if body.pop("checksum") != checksum(body):
                raise Damaged(f"{where} fails its checksum")
            # Check this after the checksum, or a flipped bit could look like a later format.
            version = body.pop("format")
            if version != FORMAT:
                raise InputError(f"{where} has format {version}; this ftgpt reads {FORMAT}")
            _drop_empty_shards(body)
            files = [ShardFile(**entry) for entry in body.pop("files")]
            if not all(SHARD_NAME.fullmatch(file.name) for file in files):
                raise Damaged(f"{where} lists a file that is no shard of its folder")
            return cls(**body, files=files)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Damaged(f"{where} is cut short or garbled") from error


@dataclass(frozen=True)
class Manifest(_BaseManifest):
    """Describes a whole checkpoint. Its files are in the order of the rows."""

    run_id: str
    tensors: Description
    milestone: bool  # retention never deletes a milestone


@dataclass(frozen=True)
class SnapshotManifest(_BaseManifest):
    """Describes one shard. A snapshot in RAM exists while every shard has one, on some node."""

    token: str  # the generation's random token; see `Generation.descends_from`
    rank: int  # within its replica, so this is the shard's number
    world_size: int  # of a replica, so this is the number of shards
    layout: str  # a checksum of the tensors' description, which is too long to repeat


def _drop_empty_shards(body: dict[str, Any]) -> None:
    """Under HSDP, earlier releases wrote a file with no rows for each rank of a later replica."""
    replicas = body.pop("replicas", 1)
    if "world_size" in body:
        body["world_size"] //= replicas
    else:
        body["files"] = body["files"][: len(body["files"]) // replicas]


def _hash(content: Buffer | bytes) -> str:
    # `xxh3_128_hexdigest` gives the same digest, but in xxhash 3 it holds the GIL. The training
    # thread could then launch no kernel while a background thread hashed a shard.
    return xxhash.xxh3_128(content).hexdigest()
