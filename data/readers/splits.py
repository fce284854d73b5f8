"""Tells training, validation and test files apart, by the words in their paths."""

import functools
import logging
import operator
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from data.config import DataConfig
from data.readers import text_formats

log = logging.getLogger(__name__)

_HELD_OUT_WORDS = {"val", "valid", "validation", "dev", "eval", "valset"}
_TEST_WORDS = {"test", "testset"}
_SPLIT_WORDS = _HELD_OUT_WORDS | _TEST_WORDS
# These are common words too, so they count only if every file is named for a split.
_LONG_FORMS = {"training": "train", "evaluation": "eval", "testing": "test"}
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join([*_SPLIT_WORDS, *_LONG_FORMS])})(?![a-z])")
# A dataset that was downloaded from the Hub has these beside its splits.
DATASET_CARD_FILES = ("README.md", "dataset_info.json", "dataset_infos.json")
_MAX_NAMES_LOGGED = 5


def own_words(files: Sequence[Path]) -> dict[Path, set[str]]:
    """Return the words in each path, without those that all the paths share.

    So `dev_corpus_1.bin` and `dev_corpus_2.bin` have none, and are both for training.
    """
    if not files:
        return {}
    counts = {file: Counter(re.findall("[a-z]+", str(file).lower())) for file in files}
    shared = functools.reduce(operator.and_, counts.values())
    return {file: set(counts[file] - shared) for file in files}


def split_by_name(files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the training and the validation files. Test files are in neither list."""
    return _split_by_words(own_words(files))


def _split_by_words(words_by_file: dict[Path, set[str]]) -> tuple[list[Path], list[Path]]:
    train = []
    held_out = []
    for file, words in words_by_file.items():
        if "train" in words:
            train.append(file)
        elif words & _HELD_OUT_WORDS:
            held_out.append(file)
        elif not words & _TEST_WORDS:
            train.append(file)
    return train, held_out


def split_text(files: list[Path], config: DataConfig) -> tuple[list[Path], list[Path]]:
    """Return the training and the validation files among files of text, and say which is which."""
    if not any(_SPLIT_WORD.search(str(file).lower()) for file in files):
        return files, []
    if words := _words_if_all_are_splits(files):
        train, held_out = _split_by_words(words)
        if len(train) == len(words):
            return files, []
        log_roles(files, train, held_out)
        return train, held_out
    train, held_out = split_by_name(files)
    not_trained_on = (set(files) - set(train)) & _may_be_splits(files, config)
    if not not_trained_on:
        return files, []
    held_out = [file for file in held_out if file in not_trained_on]
    train = [f for f in files if f not in not_trained_on and f.name not in DATASET_CARD_FILES]
    if not train:
        log.warning("all files at %s are named for validation or tests; reading all", config.path)
        return files, []
    log_roles(files, train, held_out)
    return train, held_out


def _words_if_all_are_splits(files: list[Path]) -> dict[Path, set[str]] | None:
    """Return each file's words, if all are named for a split, and at least one for training.

    Such a folder is a dataset, whatever its suffixes: `train.en` and `test.en`, for example.
    """
    own = own_words([file for file in files if file.name not in DATASET_CARD_FILES])
    words = {}
    for file, found in own.items():
        if found.isdisjoint(["train", *_SPLIT_WORDS]):  # `training_val.txt` is for validation
            found = {_LONG_FORMS.get(word, word) for word in found}
        words[file] = found
    are_all_splits = all(found & {"train", *_SPLIT_WORDS} for found in words.values())
    has_train = any("train" in found for found in words.values())
    return words if are_all_splits and has_train else None


def _may_be_splits(files: list[Path], config: DataConfig) -> set[Path]:
    """Return the files whose names decide their split.

    In source code and in notes, `test_cli.py` and `dev setup.txt` are no splits. So the name of a
    plain text file counts only beside a training file, or if it is nothing but a split's name.
    """
    if config.format not in ("auto", "text"):
        return set(files)
    with_records = {f for f in files if text_formats.format_by_name(f) != "text" or f.is_dir()}
    plain = {file for file in files if text_formats.has_neutral_name(file)}
    words = own_words(files)
    if any("train" in words[file] for file in plain | with_records):
        return with_records | plain
    return with_records | {f for f in plain if f.name.partition(".")[0].lower() in _SPLIT_WORDS}


def log_roles(files: Sequence[Path], train: Sequence[Path], held_out: Sequence[Path]) -> None:
    """Say which files are trained on, held out and left out, unless all are trained on."""
    if len(train) == len(files):
        return
    folder = os.path.commonpath([file.absolute().parent for file in files])
    left_out = sorted(set(files) - {*train, *held_out})
    for role, own in ("training on", train), ("holding out", held_out), ("leaving out", left_out):
        listed = ", ".join(os.path.relpath(file, folder) for file in own[:_MAX_NAMES_LOGGED])
        if len(own) > _MAX_NAMES_LOGGED:
            listed += f", ... ({len(own)})"
        if own:
            log.info("%s %s", role, listed)
