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

from data import marks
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


def read_rows(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield each row, with all its columns."""
    with _open(folder) as dataset:
        for batch in dataset.iter(_BATCH_ROWS):
            yield from batch.to_pylist()


def read_ids(folder: Path) -> Iterator[Ids]:
    """Yield the ids of all rows, with nothing between them, and without the padding."""
    with _open(folder) as dataset:
        column = _id_column(dataset, folder)
        for batch in dataset.select_columns([column, *_padding_column(dataset)]).iter(_BATCH_ROWS):
            ids = _integers(batch, column)
            if len(ids := ids[_is_token(batch, len(ids), column)]):
                yield ids


def has_loss_mask(folder: Path) -> bool:
    """Return whether the dataset's labels or masks leave some of its tokens out of the loss."""
    with _open(folder) as dataset:
        for column in _loss_columns(dataset):
            columns = [column, *_padding_column(dataset)]
            for batch in dataset.select_columns(columns).iter(_BATCH_ROWS):
                left_out = ~_is_counted(batch, column)
                if left_out.any() and left_out[_is_token(batch, len(left_out), column)].any():
                    return True
    return False


def read_marked(folder: Path, bad: BadRecords) -> Iterator[Ids]:
    """Yield each row's ids without the padding, marked by its labels or masks."""
    with _open(folder) as dataset:
        if packed := {"position_ids", "seq_lengths"} & set(dataset.column_names):
            raise CorpusError(
                f"by its column {min(packed)}, {folder} has several conversations in a row. "
                "Save it with one in each, and without that column"
            )
        column, loss_columns = _id_column(dataset, folder), _loss_columns(dataset)
        batches = dataset.iter(_BATCH_ROWS)
        rows = (batch.slice(index, 1) for batch in batches for index in range(len(batch)))
        for number, row in enumerate(rows, start=1):
            try:
                yield _marked(row, column, loss_columns)
            except BadRecord as problem:
                bad.add(f"{folder}, row {number}", problem)


def _marked(row: Any, column: str, loss_columns: Sequence[str]) -> Ids:
    ids = _integers(row, column)
    is_target = np.ones(len(ids), bool)
    for name in loss_columns:
        values, is_counted = _numbers(row, name), _is_counted(row, name)
        if len(values) != len(ids):
            raise BadRecord(f"{name} is not as long as {column}")
        if (values != (1 if _is_mask(name) else ids))[is_counted].any():
            wanted = "only 0 and 1" if _is_mask(name) else f"-100, or {column} with no shift"
            raise BadRecord(f"{name} must hold {wanted}")
        is_target &= is_counted
    is_token = _is_token(row, len(ids), column)
    if not is_target[is_token][1:].any():
        raise BadRecord("it has no target")
    return marks.marked(ids[is_token], is_target[is_token])


def _id_column(dataset: Any, folder: Path) -> str:
    names = dataset.column_names
    if column := next((name for name in _ID_COLUMNS if name in names), None):
        return column
    raise CorpusError(
        f"{folder} has no column of ids, only {', '.join(names):.200}. "
        "For text, use data=text. For ids, rename their column to input_ids"
    )


def _padding_column(dataset: Any) -> list[str]:
    return [_MASK_COLUMN] if _MASK_COLUMN in dataset.column_names else []


def _is_token(batch: Any, count: int, column: str) -> Any:
    """Which of the `count` values in a column are not padding."""
    if _MASK_COLUMN not in batch.column_names:
        return np.ones(count, bool)
    mask = _integers(batch, _MASK_COLUMN)
    if len(mask) != count:
        raise BadRecord(f"{_MASK_COLUMN} is not as long as {column}")
    return mask != 0


def _loss_columns(dataset: Any) -> list[str]:
    types = zip(dataset.column_names, dataset.data.schema.types, strict=True)
    per_token = [name for name, kind in types if hasattr(kind, "value_type")]
    return list(filter(_LOSS_COLUMN.fullmatch, per_token))


def _is_mask(column: str) -> bool:
    return "mask" in column or "loss" in column


def _is_counted(batch: Any, column: str) -> Any:
    values = _numbers(batch, column)
    return values != 0 if _is_mask(column) else values >= 0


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
