"""Ids that come with a mask for the loss are packed by that mask, or refused."""

import numpy as np
import pytest
from support import tokens

import data
from data import CorpusError

IDS = {"input_ids": [[5, 6, 7], [8, 9, 0]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}


def saved(folder, **columns):
    import datasets

    datasets.Dataset.from_dict(IDS | columns).save_to_disk(folder)
    return folder


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("labels", [[-100, -100, 7], [8, 9, -100]]),
        ("completion_mask", [[0, 0, 1], [1, 1, 0]]),
        ("assistant_masks", [[True, False, True], [False, True, False]]),
        ("loss_mask", [[1.0, 0.0, 1.0], [1.0, 1.0, 0.0]]),
    ],
)
def test_a_column_that_masks_a_token_is_followed(tmp_path, column, values):
    assert packed(saved(tmp_path / "saved", **{column: values}), tmp_path) == [
        [[5, 6, 7, 8, 9, 9]],
        [[-100, 7, -100, 9, -100, -100]],
        [[0, 1, 2, 0, 1, 0]],
    ]


def packed(folder, tmp_path):
    config = data.DataConfig("tokens", str(folder), val_fraction=0, cache_dir=str(tmp_path / "c"))
    stream = data.Stream(data.prepare(config, block_size=6), config, 6, seed=0)
    return [tensor.tolist() for tensor in stream.batch(0, 1)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"labels": [[-100, 7, 8], [9, 0, -100]]}, "row 1: labels must hold .* no shift"),
        ({"loss_weights": [[0, 1, 1], [1, 0.5, 0]]}, "row 2: loss_weights must hold only 0 and 1"),
        ({"loss_mask": [[0, 1, 1], [1, 0, 0]]}, "row 2: it has no target"),
        ({"loss_mask": [[0, 1, 1]] * 2, "seq_lengths": [[3], [2]]}, "several conversations"),
    ],
)
def test_labels_that_would_be_misread_are_refused(tmp_path, columns, message):
    with pytest.raises(CorpusError, match=message):
        packed(saved(tmp_path / "saved", **columns), tmp_path)


def test_columns_that_mask_only_padding_change_nothing(prepare, tmp_path):
    columns = {"labels": [[5, 6, 7], [8, 9, -100]], "special_tokens_mask": [[1, 0, 0]] * 2}
    folder = saved(tmp_path / "saved", label=[-1, 0], **columns)
    assert tokens(prepare(folder, "tokens")) == [5, 6, 7, 8, 9]


@pytest.mark.parametrize(("ids", "mask"), [("ids.bin", "label_mask.bin"), ("a.ds", "a.ds.loss")])
def test_a_mask_in_a_file_of_its_own_is_refused_and_the_advice_works(prepare, tmp_path, ids, mask):
    (folder := tmp_path / "arrays").mkdir()
    np.arange(300, 900, dtype="<u2").tofile(folder / ids)
    np.ones(600, "u1").tofile(folder / mask)
    with pytest.raises(CorpusError, match=f"{mask} says which tokens count in the loss"):
        prepare(folder, "tokens")
    assert prepare(folder / f"*{ids}", "tokens").tokens == 600
