from dataclasses import dataclass


class CorpusError(Exception):
    """The user's data cannot be used. The message names the cause."""


@dataclass
class DataConfig:
    source: str = "torch"  # torch, text, hub or tokens
    path: str | None = None  # a file, folder or glob; for `hub`, also a dataset's name
    format: str = "auto"  # text: text, json, csv or parquet. tokens: uint16 or uint32, if bare
    url: str | None = None  # text: where to fetch the file when there is no path
    sha256: str | None = None  # text: the checksum of the file at `url`
    subset: str | None = None  # hub: the dataset's configuration
    split: str = "train"  # hub
    field: str = "text"  # the column or key that holds the text
    tokenizer: str | None = None  # byte (the default for text), char, a Hub name or a file
    max_tokens: int | None = None  # stop preparing after this many
    val_fraction: float = 0.05  # the end of the corpus that is held out
    shuffle: bool = True
    cache_dir: str = "~/.cache/ftgpt"
