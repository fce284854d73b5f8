"""The `data.*` settings, and the errors for data that cannot be used."""

import dataclasses
from dataclasses import dataclass

from ft.base.errors import Exit, InputError


class CorpusError(InputError):
    """The user's data cannot be used. The message names the cause."""


class CacheClearedError(CorpusError):
    """A file that ftgpt has made is gone. The user need do nothing: `prepare` makes it again."""

    status = Exit.STOPPED


@dataclass
class SourceConfig:
    """One source of a mixture. The fields that `DataConfig` has too mean the same as there.

    Args:
        weight: Its share of the sequences, relative to the other sources' weights. It must be
            given. With 0 the source is not trained on, but it is still evaluated.
        val_fraction: By default it is that of the mixture.
    """

    weight: float | None = None
    source: str = "text"
    path: str | None = None
    format: str = "auto"
    url: str | None = None
    sha256: str | None = None
    subset: str | None = None
    split: str = "train"
    field: str = "text"
    max_tokens: int | None = None
    val_fraction: float | None = None
    revision: str | None = None
    skip_bad_records: bool = False
    parse_special_tokens: bool = False
    columns: list[str] | None = None


@dataclass
class Phase:
    """New weights for some sources of a mixture, from `step` on. The others keep theirs."""

    step: int
    weights: dict[str, float]


@dataclass
class DataConfig:
    """Where the training data comes from, and how it is tokenized and split.

    Args:
        source: `torch` (PyTorch's own source code), `text` (local files or a URL), `hub` (a
            Hugging Face dataset), `tokens` (files that are already tokenized), `chat` (files of
            conversations) or `mix` (the sources in `mix`).
        path: A file, a folder or a glob. For `hub`, it may also be a dataset's name.
        format: For `text`: `text`, `json`, `csv`, `tsv` or `parquet`. `auto` goes by each file's
            name. In `csv` a cell may be in quotes, and in `tsv` quotes are ordinary characters.
            For `tokens`: `uint16` or `uint32`, the type of the ids in files that have no header.
        url: For `text`: where to download the file from, if there is no `path`.
        sha256: For `text`: the checksum of the file at `url`.
        subset: For `hub`: the name of the dataset's configuration.
        split: For `hub`: the split to read.
        field: The column or JSON key that holds the text.
        tokenizer: `byte` (the default for text), `char`, a Hub name, a `tokenizer.json` or a
            model's folder.
        max_tokens: Preparation stops after this many tokens.
        val_fraction: The share of the corpus that is held out for validation.
        shuffle: Whether each epoch visits the sequences in a new random order.
        cache_dir: The folder in which prepared corpora are kept.
        val_split: `end` holds out the corpus's end, and `spread` stretches from all over it.
        mix: For `mix`: the sources, by name.
        phases: For `mix`: changes of the weights, in the order of their steps.
        revision: For `hub`: a branch, a tag or a commit. A run keeps the commit that it first got.
        skip_bad_records: Whether a record with no valid text is counted and left out, or refused.
        parse_special_tokens: Whether text that spells a special token gets that token's id.
        columns: For tables that have no header: a name for each column.
        chat_template: For `chat`, in place of the tokenizer's: `simple`, a file or a model.
        order: Another number gives another shuffle under the same seed.
    """

    source: str = "torch"
    path: str | None = None
    format: str = "auto"
    url: str | None = None
    sha256: str | None = None
    subset: str | None = None
    split: str = "train"
    field: str = "text"
    tokenizer: str | None = None
    max_tokens: int | None = None
    val_fraction: float = 0.05
    shuffle: bool = True
    cache_dir: str = "~/.cache/ftgpt"
    val_split: str = "end"
    mix: dict[str, SourceConfig] = dataclasses.field(default_factory=dict)
    phases: list[Phase] = dataclasses.field(default_factory=list)
    revision: str | None = None
    skip_bad_records: bool = False
    parse_special_tokens: bool = False
    columns: list[str] | None = None
    chat_template: str | None = None
    order: int = 0

    def of_source(self, name: str) -> "DataConfig":
        """Return the settings that a mixture's source would have as a single corpus."""
        own = dataclasses.asdict(self.mix[name])
        del own["weight"]
        if own["val_fraction"] is None:
            del own["val_fraction"]
        return dataclasses.replace(self, **own, mix={}, phases=[])

    def weights_at(self, step: float) -> dict[str, float]:
        """Return the weight that each source of a mixture has at `step`."""
        weights = {name: source.weight or 0.0 for name, source in self.mix.items()}
        for phase in self.phases:
            if phase.step <= step:
                weights |= phase.weights
        return weights
