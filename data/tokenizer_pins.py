"""Decides which tokenizer `data.tokenizer` stands for, so that a run keeps the same one.

A tokenizer of the Hub is fetched once for its name. The cache then has, under `tokenizers/`, the
name's commit and the tokenizer of that commit, so later launches need no network.
"""

import logging
from pathlib import Path

import xxhash

from data.readers import hub_tokenizers
from data.reading import Reading
from data.tokenizer import BUILT_IN, as_corpus_error, local_path, read_definition
from ft.base import durable

log = logging.getLogger(__name__)


def pin(
    name: str | None, cache: Path, reading: Reading, stored: str | None = None
) -> tuple[str | None, Reading]:
    """Return the tokenizer's `to_json`, and the reading, which then has a Hub tokenizer's commit.

    The `to_json` is None for `byte` and `char`, and in `Reading` version 1. In those cases the
    tokenizer is made from its name when the corpus is built.

    Args:
        name: The value of `data.tokenizer`.
        cache: The folder of `data.cache_dir`.
        reading: How the run's data is read.
        stored: The run's own copy of the tokenizer with this name, if it has one.
    """
    if not name or name in BUILT_IN or not reading.reads_tokenizer_configs:
        return None, reading
    if stored:
        return stored, reading
    if path := local_path(name):
        with as_corpus_error(name):
            return read_definition(path, name), reading

    key = f"models/{name}" if "@" in name else f"models/{name}@main"
    repository = name.partition("@")[0]
    commit_file = _file_for(key, cache, ".commit")
    commit = reading.revisions.get(key)
    if commit is None:
        if not durable.exists_now(commit_file):
            with as_corpus_error(name):
                _store(commit_file, hub_tokenizers.download(name).name)
        commit = commit_file.read_text(encoding="utf-8").strip()
    exact = f"{repository}@{commit}"
    file = _file_for(exact, cache, ".json")
    log.info("the commit of the tokenizer %s is %s", repository, commit)
    reading = reading.with_revision(key, commit)
    if not durable.exists_now(file):
        with as_corpus_error(name):
            definition = read_definition(hub_tokenizers.download(exact), name)
            if hub_tokenizers.is_offline():  # the Hub may have files that its cache here lacks
                return definition, reading
            _store(file, definition)
    return file.read_text(encoding="utf-8"), reading


def _file_for(key: str, cache: Path, suffix: str) -> Path:
    return cache / "tokenizers" / f"{xxhash.xxh3_64_hexdigest(key.encode())}{suffix}"


def _store(file: Path, text: str) -> None:
    """The first writer wins, so processes that start at once all get the same tokenizer."""
    file.parent.mkdir(parents=True, exist_ok=True)
    durable.write_if_absent(file, text)
