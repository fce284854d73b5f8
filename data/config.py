from dataclasses import dataclass


class CorpusError(Exception):
    """The user's data cannot be used. The message names the cause."""


@dataclass
class DataConfig:
    source: str = "torch"  # torch, text, hub or tokens
    path: str | None = None  # a file, folder or glob; for `hub`, also a dataset's name
    url: str | None = None  # text: where to fetch the file when there is no path
    sha256: str | None = None  # text: the checksum of the file at `url`
    subset: str | None = None  # hub: the dataset's configuration
    split: str = "train"  # hub
    field: str = "text"  # hub: the column that holds the text
    tokenizer: str = "byte"  # byte, char, a Hub name or a tokenizer.json
    max_tokens: int | None = None  # stop preparing after this many
    val_fraction: float = 0.05  # the end of the corpus that is held out
    shuffle: bool = True
    cache_dir: str = "~/.cache/ftgpt"
