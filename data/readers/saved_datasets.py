"""Reads a folder from `save_to_disk`, through `datasets`.

A `DatasetDict` is a folder with one such dataset for each split. So in a list of files, each
dataset is replaced by its folder, and the splits are told apart by name, as files are.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data.config import CorpusError
from data.ids import Ids
from data.readers import records, signatures
from data.readers.files import file_identity
from data.readers.parquet_files import texts_in_batches
from data.readers.records import BadRecord, BadRecords

_ID_COLUMNS = ("input_ids", "token_ids", "tokens", "ids")
_MASK_COLUMN = "attention_mask"
# Such as `labels`, `loss_mask`, `completion_mask`, `assistant_masks` and `loss_weights`.
_LOSS_COLUMN = re.compile(
    r"(labels?|targets?)(_ids)?|(?!attention_|special_tokens_).*masks?|loss_weights?"
)
_BATCH_ROWS = 64


def group(files: Sequence[Path]) -> list[Path]:
    """Return the files in order, but with each saved dataset's folder in place of its files."""
    with_state = {file.parent for file in files if file.name == "state.json"}
    folders = {folder for folder in with_state if (folder / "dataset_info.json").exists()}
    if not folders:
        return list(files)
    paths = {file.parent if file.parent in folders else file for file in files}
    return sorted(path for path in paths if path.name != "dataset_dict.json")


def identity(path: Path) -> list[Any]:
    """Return `file_identity` of a file, or of the files of a saved dataset."""
    return (
        [file_identity(file) for file in _files_of(path)] if path.is_dir() else file_identity(path)
    )


def _files_of(folder: Path) -> list[Path]:
    """`map` leaves files named `cache-*` in the folder, which are no part of the dataset."""
    arrow_files = (file for file in folder.glob("*.arrow") if not file.name.startswith("cache-"))
    return [folder / "state.json", *sorted(arrow_files)]


def read_texts(folder: Path, field: str, bad: BadRecords) -> Iterator[str]:
    """Yield the text in the column `field` of each row."""
    with _open(folder) as dataset:
        names = dataset.column_names
        if "input_ids" in names and not records.matching_columns(names, field):
            raise CorpusError(f"{folder} has input_ids, and no data.field={field}. Use data=tokens")
        column = names[records.find_column(names, field)]
        yield from texts_in_batches(folder, dataset.select_columns(column).iter(_BATCH_ROWS), bad)


def read_ids(folder: Path) -> Iterator[Ids]:
    """Yield the ids of all rows, with nothing between them, and without the padding."""
    with _open(folder) as dataset:
        names = dataset.column_names
        column = next((name for name in _ID_COLUMNS if name in names), None)
        if column is None:
            raise CorpusError(
                f"{folder} has no column of ids, only {', '.join(names):.200}. "
                "For text, use data=text. For ids, rename their column to input_ids"
            )
        columns = [column, _MASK_COLUMN] if _MASK_COLUMN in names else [column]
        for batch in dataset.select_columns(columns).iter(_BATCH_ROWS):
            ids = _integers(batch, column)
            if _MASK_COLUMN in names:
                mask = _integers(batch, _MASK_COLUMN)
                if len(mask) != len(ids):
                    raise BadRecord(f"{_MASK_COLUMN} is not as long as {column}")
                ids = ids[mask != 0]
            if len(ids):
                yield ids


def refuse_loss_mask(folder: Path) -> None:
    """Refuse a dataset whose labels or masks leave some of its tokens out of the loss."""
    with _open(folder) as dataset:
        types = dict(zip(dataset.column_names, dataset.data.schema.types, strict=True))
        per_token = [name for name in types if hasattr(types[name], "value_type")]
        padding = [_MASK_COLUMN] if _MASK_COLUMN in types else []
        for column in filter(_LOSS_COLUMN.fullmatch, per_token):
            for batch in dataset.select_columns([column, *padding]).iter(_BATCH_ROWS):
                values = _numbers(batch, column)
                is_left_out = (
                    values < 0 if "mask" not in column and "loss" not in column else values == 0
                )
                if padding and len(is_token := _numbers(batch, _MASK_COLUMN) != 0) == len(values):
                    is_left_out &= is_token
                if is_left_out.any():
                    raise CorpusError(
                        f"the column {column} of {folder} leaves tokens out of the loss, and "
                        "data=tokens trains on every token. If that is what you want, save the "
                        f"dataset again after remove_columns({column!r})"
                    )


def _integers(batch: Any, column: str) -> Ids:
    numbers = _numbers(batch, column)
    if numbers.dtype.kind not in "iub":
        raise BadRecord(
            f"the column {column} holds {batch.column(column).type}, and ids are integers"
        )
    return numbers.astype(np.int64)


def _numbers(batch: Any, column: str) -> Any:
    """Return all the values in a column of lists, as one array."""
    values = batch.column(column).combine_chunks()
    while not values.null_count and hasattr(values.type, "value_type"):
        values = values.flatten()
    if values.null_count:
        raise BadRecord(f"the column {column} has a null")
    return values.to_numpy(zero_copy_only=False)


@contextlib.contextmanager
def _open(folder: Path) -> Iterator[Any]:
    """Load a dataset that gives Arrow batches. An error becomes a `CorpusError` naming it."""
    for file in _files_of(folder):
        signatures.refuse_placeholder(file)
    import datasets  # imported only here, because it takes seconds

    try:
        yield datasets.load_from_disk(str(folder.resolve())).with_format("arrow")
    except CorpusError:
        raise
    except Exception as error:  # the errors of datasets and pyarrow share no base class
        raise CorpusError(f"cannot read the saved dataset {folder}: {error}") from error
