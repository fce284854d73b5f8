"""`sources.json`: every source that a mixture's run has had, with its tokens' fingerprint.

A source's name stands for the same tokens through the whole run, because the run counts how far it
has read under that name. A dropped source stays listed, since its steps may have to be made again.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from data import DataConfig, SourceConfig
from data.mixture import Mixture
from data.reading import Reading
from ft import InputError, RunDir
from ft.base import checksums, credentials
from ft.base.errors import LASTING


@dataclass
class SourceRecord:
    fingerprint: str
    val_fraction: float
    folder: str  # of the prepared corpus, at the last launch that had this source
    settings: SourceConfig  # of that launch
    reading: Reading


def read(run: RunDir) -> dict[str, SourceRecord]:
    """Return the records of a mixture's run, by the sources' names."""
    try:
        stored = checksums.read(run.sources_file)["sources"]
        return {name: _record_of(fields) for name, fields in stored.items()}
    except (*LASTING, ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"{run.sources_file} is missing or damaged ({error}); restore it from a backup"
        ) from error


def _record_of(fields: dict[str, Any]) -> SourceRecord:
    settings = SourceConfig(**fields["settings"])
    reading = Reading.from_record(fields.get("reading"))
    return SourceRecord(
        fields["fingerprint"], fields["val_fraction"], fields["folder"], settings, reading
    )


def write(
    run: RunDir, earlier: Mapping[str, SourceRecord], mixture: Mixture, config: DataConfig
) -> None:
    """Record the sources of this launch, and keep the `earlier` records of all others."""
    records = dict(earlier)
    for name, settings in config.mix.items():
        corpus = mixture.corpora[name]
        val_fraction = mixture.configs[name].val_fraction
        records[name] = SourceRecord(
            corpus.fingerprint, val_fraction, str(corpus.folder), settings, corpus.reading
        )
    sources = {name: asdict(record) for name, record in records.items()}
    fields = {"sources": credentials.hide(sources)}
    checksums.write(run.sources_file, fields)
