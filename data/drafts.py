"""The shards of a corpus that is being prepared, and the record from which that work resumes.

Nothing is ever written to a file with a shard's final name. Each attempt fills a draft of its own,
and publishes it once it is full. So an attempt that should not run, because its node cannot see the
finished corpus yet, or because it was frozen and has been replaced, harms no reader.

    tokens-00000.bin                     a finished shard
    tokens-00001.bin.<attempt>.partial   the shard that an attempt is writing
    progress-2.json                      [batches, tokens, attempt]: what is safely on disk
    training-end.json                    [batches, tokens] before those of the validation files

Earlier versions wrote in place, and kept [batches, tokens] in `progress.json`. That resumes too.
"""

import contextlib
import filecmp
import json
import os
import shutil
import uuid
from pathlib import Path

from data.corpus import INDEX, shard_path
from data.ids import Ids
from data.shard import BadFileError
from ft.base import durable
from ft.base.lease import Lease

_PROGRESS = "progress-2.json"
_OLD_PROGRESS = "progress.json"
_TRAINING_END = "training-end.json"


class ShardDrafts:
    """One attempt's writes to the shards in `folder`. It begins where the last record ends.

    Args:
        folder: The corpus's folder.
        shard_tokens: The number of tokens in a full shard.
        width: The number of bytes in a token.
        lease: The right to do this work.

    Attributes:
        batches: The number of batches that are written, by this attempt and the earlier ones.
        tokens: The number of tokens in them.
    """

    def __init__(self, folder: Path, shard_tokens: int, width: int, lease: Lease) -> None:
        self._folder = folder
        self._shard_tokens = shard_tokens
        self._width = width
        self._lease = lease
        self._attempt = uuid.uuid4().hex
        self.batches = 0
        self.tokens = 0

        # The lease is checked after this listing, so none of these drafts is a successor's.
        leftovers = list(folder.glob("tokens-*.partial"))
        self._resume()
        self.record_progress()
        for draft in leftovers:
            draft.unlink(missing_ok=True)

    def _resume(self) -> None:
        """Copy the recorded part of the unfinished shard. If that is gone, begin again."""
        if durable.exists_now(self._folder / _PROGRESS):
            batches, tokens, attempt = json.loads((self._folder / _PROGRESS).read_bytes())
        elif (self._folder / _OLD_PROGRESS).exists():
            batches, tokens = json.loads((self._folder / _OLD_PROGRESS).read_bytes())
            attempt = ""
        else:
            return
        index, offset = divmod(tokens, self._shard_tokens)
        if offset == 0 or self._copy_start(index, attempt, offset * self._width):
            self.batches = batches
            self.tokens = tokens

    def _copy_start(self, index: int, attempt: str, size: int) -> bool:
        """Begin our draft with `size` bytes of an earlier one. Returns whether it had them."""
        ours = self._draft(index, self._attempt)
        for theirs in self._draft(index, attempt), shard_path(self._folder, index):
            with contextlib.suppress(
                FileNotFoundError
            ):  # a draft that became full has been renamed
                shutil.copyfile(theirs, ours)
                if ours.stat().st_size >= size:
                    os.truncate(ours, size)  # it may have written more than it recorded
                    return True
        ours.unlink(missing_ok=True)
        return False

    def write_batch(self, ids: Ids) -> None:
        """Append a batch's tokens, and publish each shard that becomes full."""
        while len(ids):
            index, offset = divmod(self.tokens, self._shard_tokens)
            room = self._shard_tokens - offset
            part, ids = ids[:room], ids[room:]
            draft = self._draft(index, self._attempt)
            with draft.open("ab") as file:
                if file.tell() != offset * self._width:
                    raise BadFileError(draft, "has lost tokens that were written")
                file.write(part.tobytes())
            self.tokens += len(part)
            if len(part) == room:
                self._publish(index)
        self.batches += 1

    def record_progress(self) -> None:
        """Let a later attempt resume from here. Raises LeaseLostError if one has begun already."""
        index, offset = divmod(self.tokens, self._shard_tokens)
        if offset:
            durable.sync(self._draft(index, self._attempt))  # the record must not be ahead of it
        self._lease.check()
        record = json.dumps([self.batches, self.tokens, self._attempt])
        durable.write(self._folder / _PROGRESS, record)

    def training_end(self) -> tuple[int, int] | None:
        """Return the batches and the tokens for training, or None if they are not all written."""
        if not durable.exists_now(self._folder / _TRAINING_END):
            return None
        batches, tokens = json.loads((self._folder / _TRAINING_END).read_bytes())
        return (batches, tokens) if self.batches >= batches else None

    def end_training(self) -> tuple[int, int]:
        """Record that the next batches are held out. Every attempt gets here at the same token."""
        end = self.batches, self.tokens
        durable.write(self._folder / _TRAINING_END, json.dumps(end))
        return end

    def finish(self) -> None:
        """Publish the last shard."""
        index, offset = divmod(self.tokens, self._shard_tokens)
        if offset:
            self._publish(index)

    def _publish(self, index: int) -> None:
        draft = self._draft(index, self._attempt)
        shard = shard_path(self._folder, index)
        if durable.publish(draft, shard):
            return
        # A shard with other bytes is one that an earlier version left unfinished, or one of a
        # dataset that has changed on the Hub. It must stay if it is part of a finished corpus.
        is_same = filecmp.cmp(draft, shard, shallow=False)
        if is_same or durable.exists_now(self._folder / INDEX):
            draft.unlink()
        else:
            durable.rename(draft, shard)

    def _draft(self, index: int, attempt: str) -> Path:
        return Path(f"{shard_path(self._folder, index)}.{attempt}.partial")


def remove_leftovers(folder: Path) -> None:
    """Remove the drafts and the records of progress from a finished corpus's folder."""
    records = [folder / name for name in (_PROGRESS, _OLD_PROGRESS, _TRAINING_END)]
    for file in *folder.glob("*.partial"), *records:
        file.unlink(missing_ok=True)
