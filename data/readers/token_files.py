"""Finds the token files at `data.path`, and decides which are trained on and which are held out."""

import logging
from pathlib import Path

import numpy as np

from data.config import CorpusError, DataConfig
from data.readers import saved_datasets, signatures, splits, token_checks, token_formats
from data.readers.files import find_files
from data.readers.opening import raw_head
from data.reading import Reading
from data.shard import Shard

log = logging.getLogger(__name__)

# Words in the names of the arrays that people keep beside their ids.
_LOSS_WORDS = {"mask", "masks", "label", "labels", "targets", "loss"}
_NOT_IDS_WORDS = {
    *_LOSS_WORDS,
    *("weights", "scores", "type"),
    *("offset", "offsets", "starts", "ends", "boundaries", "pointers", "position", "positions"),
    *("lengths", "lens", "seqlens", "sizes", "counts", "idx", "index", "indices", "indexes"),
}
_INDEX_SUFFIXES = (".idx", ".ds.index", ".ds.metadata")


def files_at(pattern: str) -> list[Path]:
    """Return the files of a path, a glob, or the prefix of Megatron's `.bin` and `.idx` files."""
    path = Path(pattern).expanduser()
    is_megatron_prefix = not path.exists() and Path(f"{path}.idx").exists()
    if path.suffix == ".idx" or is_megatron_prefix:
        pattern = f"{str(path).removesuffix('.idx')}.bin"
    return find_files(pattern)


def saved_datasets_in(files: list[Path], reading: Reading) -> list[Path]:
    """Return the folders from `save_to_disk`, unless there are token files beside them."""
    paths = saved_datasets.group(files) if reading.reads_saved_datasets else files
    folders = sorted(set(paths) - set(files))
    others = (path for path in paths if path not in folders)
    if not folders or any(token_formats.may_hold_tokens(file, reading) for file in others):
        return []
    return folders


def shards_of(
    files: list[Path], config: DataConfig, reading: Reading
) -> tuple[list[Shard], list[Shard]]:
    """Return the shards to train on, and the shards to hold out for validation."""
    if reading.reads_loss_masks:
        _refuse_loss_masks(files, reading)
    shards = {}
    bare = []
    for file in _candidates(files, reading):
        shard = token_formats.with_stated_width(file, reading)
        if shard is None:
            shard = token_formats.without_header(file, config.format, reading)
            bare.append(file)
        shards[file] = shard
    if not shards:
        raise _nothing_found(files, str(config.path))

    train, held_out = splits.split_by_name(list(shards))
    if not any(shards[file].tokens for file in train):
        raise CorpusError(f"data.path: the files at {config.path} hold no tokens to train on")
    if reading.checks_content:
        token_checks.check_arrays([shards[file] for file in (*train, *held_out)])
    listed = [file for file in files if file in shards or not file.name.endswith(_INDEX_SUFFIXES)]
    splits.log_roles(listed, train, held_out)
    if bare:
        _log_width(bare, shards[bare[0]], config.format)
    return (
        [shards[file] for file in train if shards[file].tokens],
        [shards[file] for file in held_out if shards[file].tokens],
    )


def _refuse_loss_masks(files: list[Path], reading: Reading) -> None:
    arrays = [file for file in files if token_formats.may_hold_tokens(file, reading)]
    masks = [file for file, words in splits.own_words(arrays).items() if words & _LOSS_WORDS]
    masks += [file for file in files if file.name.endswith(".ds.loss")]
    if masks:
        raise CorpusError(
            f"by its name, {masks[0]} says which tokens count in the loss, but such files do not "
            "say where a conversation ends. Save them with save_to_disk, one in each row. "
            "Or, to train on every token, make data.path a glob that has only the ids"
        )


def _candidates(files: list[Path], reading: Reading) -> list[Path]:
    """Return the files that must hold ids. The only file does so, whatever its name."""
    is_only_file = len(files) == 1
    files = [file for file in files if is_only_file or token_formats.may_hold_tokens(file, reading)]
    files = [file for file in files if not token_formats.is_no_corpus(file, reading, is_only_file)]
    if not reading.checks_content:
        return files
    words = splits.own_words(files)
    others = [file for file in files if words[file] & _NOT_IDS_WORDS]
    if others:
        log.warning(
            "by their names, %d of the arrays are not token ids, and are left out, such as %s",
            len(others),
            others[0],
        )
    return [file for file in files if not words[file] & _NOT_IDS_WORDS]


def _nothing_found(files: list[Path], pattern: str) -> CorpusError:
    """Name the first file whose kind is known, because the user probably meant that one."""
    for file in sorted(files, key=lambda file: file.name == "meta.pkl"):
        if kind := signatures.kind_of(raw_head(file)):
            return signatures.refusal(file, kind, "tokens")
    return CorpusError(
        f"data.path: found no token files at {pattern}. Those without a header must end in "
        ".bin, .npy or .ds. For text, use data=text"
    )


def _log_width(files: list[Path], shard: Shard, given_dtype: str) -> None:
    names = files[0].name if len(files) == 1 else f"{files[0].name} and {len(files) - 1} more"
    dtype = np.dtype(shard.dtype).name
    if given_dtype == "auto":
        log.info("no header in %s: assuming %s ids. If not, set data.format=uint32", names, dtype)
    else:
        log.info("no header in %s: reading %s ids, as data.format says", names, dtype)
