"""What decides a corpus's tokens, besides its config and its files.

A run records its `Reading` at the first launch, and passes it to `prepare` at every later one. So
it gets the same tokens again even from an empty cache, after ftgpt or the Hub has changed.

To correct how something is read, raise `LATEST`, and apply the correction only under a new
property of `Reading`. The version is in the cache key, so a new run finds no corpus that was
misread.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from data.config import CorpusError

LATEST = 3


@dataclass(frozen=True)
class Reading:
    """How a source is read. The default is that of a new run.

    Args:
        version: Which corrections apply. Version 1 is that of the first release.
        revisions: The commit that each name on the Hub stands for, as in `datasets/a/b@main`.
    """

    version: int = LATEST
    revisions: dict[str, str] = field(default_factory=dict, hash=False)

    @classmethod
    def from_record(cls, fields: dict[str, Any] | None) -> "Reading":
        """Return the reading that `asdict` has recorded. The first release recorded none."""
        if fields is None:
            return cls(version=1)
        if fields["version"] > LATEST:
            raise CorpusError(
                f"a later ftgpt has read this run's data, in version {fields['version']}. "
                f"This one has versions up to {LATEST}, so upgrade it"
            )
        return cls(**fields)

    def with_revision(self, name: str, commit: str) -> "Reading":
        return replace(self, revisions=self.revisions | {name: commit})

    @property
    def keeps_splits_apart(self) -> bool:
        """Whether validation and test files of text are kept out of the training tokens."""
        return self.version >= 2

    @property
    def checks_content(self) -> bool:
        """Whether containers, pointers, masks and the like are refused or left out."""
        return self.version >= 2

    @property
    def reads_tokenizer_configs(self) -> bool:
        """Whether a tokenizer's own config names its special tokens, and documents get its BOS."""
        return self.version >= 2

    @property
    def reads_datatrove(self) -> bool:
        """Whether `.ds` files are token files, with the width that their index gives."""
        return self.version >= 2

    @property
    def reads_saved_datasets(self) -> bool:
        """Whether a folder from `save_to_disk` is read through `datasets`."""
        return self.version >= 2

    @property
    def reads_loss_masks(self) -> bool:
        """Whether the labels or the mask that come with ids are followed, or else refused."""
        return self.version >= 3

    @property
    def reads_literal_quotes(self) -> bool:
        """Whether the quotation marks in a table with tabs may be ordinary characters."""
        return self.version >= 3

    @property
    def joins_pieces(self) -> bool:
        """Whether a long document's later pieces lack the space that a tokenizer puts first."""
        return self.version >= 3
