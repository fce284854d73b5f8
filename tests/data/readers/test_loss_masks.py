"""Ids that come with a mask for the loss are refused, because every token is trained on."""

import numpy as np
import pytest
from support import tokens

from data import CorpusError

IDS = {"input_ids": [[5, 6, 7], [8, 9, 0]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}


def saved(folder, **columns):
    import datasets

    datasets.Dataset.from_dict(IDS | columns).save_to_disk(folder)
    return folder


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("labels", [[-100, 6, 7], [8, 9, -100]]),
        ("completion_mask", [[0, 1, 1], [1, 1, 0]]),
        ("assistant_masks", [[True, True, True], [False, True, False]]),
        ("loss_mask", [[1.0, 0.0, 1.0], [1.0, 1.0, 0.0]]),
    ],
)
def test_a_column_that_masks_a_token_is_refused(prepare, tmp_path, column, values):
    with pytest.raises(CorpusError, match=f"the column {column} of .* leaves tokens out"):
        prepare(saved(tmp_path / "saved", **{column: values}), "tokens")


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
