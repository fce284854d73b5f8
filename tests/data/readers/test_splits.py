"""Training, validation and test files of text, and folders from `save_to_disk`."""

import json

import datasets
import numpy as np
import pytest
from support import tokens, write_text

import data
from data import CorpusError, drafts, tokenizing
from data.readers import text


def folder_of(tmp_path, names):
    """Each file has one document, which is the file's name."""
    folder = tmp_path / "test set"  # the folder's own name must not count
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if ".jsonl" in name else name)
    return folder


def parts(corpus):
    """The documents to train on, and those that are held out."""
    ids = np.array(tokens(corpus))
    both = np.split(np.where(ids == 256, 10, ids).astype("u1"), [corpus.tokens - corpus.held_out])
    return [part.tobytes().decode().splitlines() for part in both]


@pytest.mark.parametrize(
    ("train", "held_out", "left_out"),
    [
        (["train.jsonl"], ["validation.jsonl"], ["README.md", "test.jsonl"]),
        (["shards/00.jsonl", "shards/01.jsonl"], ["val.jsonl"], []),
        (["wiki.train.raw"], ["wiki.valid.raw"], ["wiki.test.raw"]),
        (["train/a.txt", "train/b.txt"], ["dev/a.txt"], ["test/a.txt"]),
        (["input.txt"], [], ["test.txt"]),
        (["train.en"], ["dev.en"], ["test.en"]),
        (["train/a.md"], ["val/a.md"], ["README.md", "test/a.md"]),
        (["training.jsonl"], ["evaluation.jsonl"], ["testing.jsonl"]),
        (["training_1.txt", "training_2.txt"], ["validation_1.txt"], []),
        (["software testing.jsonl", "training dogs.jsonl", "wiki.jsonl"], [], []),
        (["eval.py", "model.py", "test/test_cli.py", "train.py"], [], []),
        (["blood test.txt", "dev setup.txt", "recipes.txt"], [], []),
        (["test.jsonl", "val.jsonl"], [], []),
    ],
)
def test_splits_are_kept_apart(prepare, tmp_path, caplog, train, held_out, left_out):
    caplog.set_level("INFO", "data")
    corpus = prepare(folder_of(tmp_path, train + held_out + left_out))
    assert parts(corpus) == [train, held_out]
    for role, names in ("holding out", held_out), ("leaving out", left_out):
        assert (f"{role} {', '.join(names)}" in caplog.text) == bool(names)


def test_each_split_has_its_own_limit_and_the_alphabet_is_of_both(prepare, tmp_path):
    folder = folder_of(tmp_path, ["train.txt", "val.txt"])
    corpus = prepare(folder, max_tokens=3, tokenizer="char")
    assert (corpus.tokenizer().decode(tokens(corpus)), corpus.held_out) == ("traval", 3)


@pytest.mark.parametrize("max_tokens", [None, 700])
def test_a_preparation_with_splits_resumes_from_any_batch(
    prepare, tmp_path, monkeypatch, max_tokens
):
    monkeypatch.setattr(text, "PIECE_CHARS", 300)
    monkeypatch.setattr(tokenizing, "PIECE_CHARS", 300)
    monkeypatch.setattr(tokenizing, "PROGRESS_EVERY_S", 0)
    folder = folder_of(tmp_path, ["train.txt", "val.txt"])
    write_text(folder / "train.txt", words=250)
    write_text(folder / "val.txt", words=200, seed=1)
    whole = prepare(folder, max_tokens=max_tokens, cache="undisturbed")
    record = drafts.ShardDrafts.record_progress
    stopped_at = set()

    def stop_after_each_new_batch(shards):
        record(shards)
        if shards.batches not in stopped_at:
            stopped_at.add(shards.batches)
            raise InterruptedError

    monkeypatch.setattr(drafts.ShardDrafts, "record_progress", stop_after_each_new_batch)
    for _ in range(20):
        try:
            resumed = prepare(folder, max_tokens=max_tokens)
            break
        except CorpusError as error:
            assert isinstance(error.__cause__, InterruptedError)
    assert len(stopped_at) >= 5
    assert (resumed.fingerprint, resumed.held_out) == (whole.fingerprint, whole.held_out)


def save(folder, **splits):
    saved = {name: datasets.Dataset.from_dict(columns) for name, columns in splits.items()}
    datasets.DatasetDict(saved).save_to_disk(folder)
    return folder


def test_saved_text(prepare, tmp_path):
    texts = {"train": ["NA", "", "007"], "validation": ["v"], "test": ["t"]}
    folder = save(tmp_path / "in", **{name: {"text": rows} for name, rows in texts.items()})
    assert parts(prepare(folder)) == [["NA", "007"], ["v"]]
    assert parts(prepare(folder / "test")) == [["t"], []]
    assert parts(prepare(folder, "hub")) == [["NA", "007"], []]
    assert parts(prepare(folder, "hub", split="test")) == [["t"], []]
    with pytest.raises(CorpusError, match="For text, use data=text"):
        prepare(folder, "tokens")
    np.array([9, 4, 7], "<u2").tofile(folder / "train.bin")
    assert tokens(prepare(folder, "tokens")) == [9, 4, 7]


def test_saved_ids(prepare, tmp_path):
    folder = save(
        tmp_path / "in",
        train={"input_ids": [[70_000, 6, 0], [7, 0, 9]], "attention_mask": [[1, 1, 0], [1, 1, 1]]},
        validation={"input_ids": [[8]], "attention_mask": [[1]]},
        test={"input_ids": [[1]], "attention_mask": [[1]]},
    )
    corpus = prepare(folder, "tokens")
    assert (tokens(corpus), corpus.held_out) == ([70_000, 6, 7, 0, 9, 8], 1)
    assert data.Corpus.open(corpus.folder).vocab_size == 70_001
    with pytest.raises(CorpusError, match="70000 is none of the 257 ids"):
        prepare(folder, "tokens", tokenizer="byte")
    with pytest.raises(CorpusError, match="Use data=tokens"):
        prepare(folder)
    with pytest.raises(CorpusError, match=r"an Arrow file\. Give data\.path the whole folder"):
        prepare(folder / "train/*.arrow", "tokens")
    assert tokens(prepare(folder / "train", "tokens")) == [70_000, 6, 7, 0, 9]


@pytest.mark.parametrize(
    ("ids", "message"),
    [([[1], None], "has a null"), ([[1, None]], "has a null"), (["a"], "string")],
)
def test_saved_ids_that_are_no_ids_are_refused(prepare, tmp_path, ids, message):
    with pytest.raises(CorpusError, match=message):
        prepare(save(tmp_path / "in", train={"input_ids": ids}), "tokens")
