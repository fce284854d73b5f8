"""Opens a run's corpus or mixture, and refuses other tokens than those that the run began with."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import data
from configs import keys
from configs.schema import Config
from data import Corpus, CorpusError, DataConfig, Mixture
from data.mixture import mixture_of, prepare_source
from data.reading import Reading
from data.tokenizer import NoTokenizer, give_the_same_ids, stored_tokenizer
from ft import InputError, RunDir
from ft.base.remote import UnreachableError
from ftgpt import resolve, resume_checks
from ftgpt.source_records import SourceRecord
from ftgpt.stored_run import StoredRun

Data = Corpus | Mixture


def prepare(config: Config) -> Data:
    """Prepare the data of a config that belongs to no run."""
    if config.data.source == "mix":
        return data.prepare_mixture(config.data, block_size=config.model.block_size)
    return data.prepare(config.data, block_size=config.model.block_size)


def open_for_run(
    config: DataConfig,
    run: RunDir,
    begun: StoredRun | None,
    last_used: DataConfig | None = None,
    block_size: int | None = None,
) -> Data:
    """Prepare a run's data. Call `check` next.

    Args:
        config: Where the data is.
        run: The run's folder.
        begun: The run, if it has begun. It then keeps its tokenizer, and how its files were read.
        last_used: The settings of the run's last launch. If a corpus still has those settings, its
            prepared folder is tried first, so its text may be gone.
        block_size: The model's context, which conversations are packed to fit.
    """
    own_copy = _own_tokenizer(config, begun, last_used) if begun else None
    if begun and run.chat_template_file.exists():
        config = _with_own_template(config, begun)
        last_used = last_used and _with_own_template(last_used, begun)
    if config.source == "mix":
        records = begun.sources if begun else {}
        mixture = _open_mixture(config, run, records, last_used, own_copy, block_size)
        if not begun:
            return mixture
        # Without a tokenizer, the vocabulary would follow the sources' largest id.
        return dataclasses.replace(mixture, vocab_size=begun.environment["data"]["vocab_size"])
    if not begun:
        return data.prepare(config, [run.path], block_size=block_size)
    first = begun.environment["data"]
    if config == last_used:
        with contextlib.suppress(CorpusError):
            return _open_prepared(first["folder"], first["fingerprint"], config, run)
    reading = Reading.from_record(first.get("reading"))
    return data.prepare(
        config, [run.path], reading=reading, tokenizer_json=own_copy, block_size=block_size
    )


def open_for_reading(run: StoredRun, overrides: Sequence[str] = ()) -> tuple[Config, Data]:
    """Return a run's config and checked data. The overrides may say where the data is now."""
    request = resolve.for_reading(run, overrides)
    resume_checks.check(request.config, run)
    config = request.config
    corpus = open_for_run(config.data, run.folder, run, request.last_data, config.model.block_size)
    check(config, corpus, run)
    return config, corpus


def _with_own_template(config: DataConfig, run: StoredRun) -> DataConfig:
    """Use the run's copy of its chat template. The original may have changed or gone."""
    if config.chat_template not in (
        None,
        run.first.data.chat_template,
        run.latest.data.chat_template,
    ):
        raise InputError(
            f"{run.path} keeps the chat template that it has, so data.chat_template cannot become "
            f"{config.chat_template}. Leave that out, or start a new run with run.init_from"
        )
    return dataclasses.replace(config, chat_template=str(run.folder.chat_template_file))


def _own_tokenizer(config: DataConfig, run: StoredRun, last_used: DataConfig | None) -> str | None:
    """Return the run's copy of its tokenizer, unless `data.tokenizer` now names another.

    So the run keeps its tokens after the original has changed or gone.
    """
    names = [run.first.data.tokenizer, last_used and last_used.tokenizer]
    if not config.tokenizer or config.tokenizer not in names:
        return None
    try:
        definition = run.folder.tokenizer_file.read_text(encoding="utf-8")
        json.loads(definition)
    except (FileNotFoundError, ValueError):  # it is lost or damaged, so the original must serve
        return None
    return definition


def _open_mixture(
    config: DataConfig,
    run: RunDir,
    records: Mapping[str, SourceRecord],
    last_used: DataConfig | None,
    own_copy: str | None,
    block_size: int | None,
) -> Mixture:
    corpora = {}
    for name in config.mix:
        if name in records and last_used and _is_at_the_same_place(name, config, last_used):
            with contextlib.suppress(CorpusError):
                corpora[name] = _open_recorded_source(records[name], config, run)
        if name not in corpora:
            reading = records[name].reading if name in records else None
            corpora[name] = prepare_source(config, name, [run.path], reading, own_copy, block_size)
    mixture = mixture_of(corpora, config)

    # A dropped source is needed only if earlier steps are made again, so it may be missing.
    for name in sorted(records.keys() - config.mix.keys()):
        as_before = dataclasses.replace(config, mix={name: records[name].settings})
        with contextlib.suppress(CorpusError, UnreachableError):
            corpus = _open_dropped_source(name, records[name], as_before, run, own_copy, block_size)
            mixture = mixture.with_dropped_source(name, corpus, as_before.of_source(name))
    return mixture


def _is_at_the_same_place(name: str, config: DataConfig, last_used: DataConfig) -> bool:
    return name in last_used.mix and config.of_source(name) == last_used.of_source(name)


def _open_recorded_source(record: SourceRecord, config: DataConfig, run: RunDir) -> Corpus:
    corpus = _open_prepared(record.folder, record.fingerprint, config, run, rehash=False)
    return dataclasses.replace(corpus, reading=record.reading)


def _open_dropped_source(
    name: str,
    record: SourceRecord,
    config: DataConfig,
    run: RunDir,
    own_copy: str | None,
    block_size: int | None,
) -> Corpus:
    with contextlib.suppress(CorpusError):
        return _open_recorded_source(record, config, run)
    corpus = prepare_source(config, name, [run.path], record.reading, own_copy, block_size)
    if corpus.fingerprint != record.fingerprint:
        raise CorpusError(f"the source {name} has changed")
    return corpus


def _open_prepared(
    folder: str, fingerprint: str, config: DataConfig, run: RunDir, rehash: bool = True
) -> Corpus:
    """Open a folder that the run has used. Raises `CorpusError` if its tokens are not there."""
    cache = Path(config.cache_dir).expanduser().resolve()
    is_in_cache = Path(folder).parent == cache
    corpus = Corpus.open(Path(folder), [cache, run.path], is_in_cache, rehash)
    if corpus.fingerprint != fingerprint:
        raise CorpusError(f"{folder} holds other tokens than the run began with")
    return corpus


def identity(corpus: Data) -> dict[str, Any]:
    """Return what environment.json records of a run's data. A mixture also has sources.json."""
    if isinstance(corpus, Mixture):
        return {"vocab_size": corpus.vocab_size, "tokenizer": corpus.tokenizer_identity()}
    return {
        "fingerprint": corpus.fingerprint,
        "tokens": corpus.tokens,
        "folder": str(corpus.folder),
        "reading": dataclasses.asdict(corpus.reading),
    }


def check(config: Config, corpus: Data, run: StoredRun | None) -> None:
    """Refuse data that does not fit the model, or that differs from what the run has recorded."""
    data.stream_of(corpus, config.data, config.model.block_size, config.seed)  # refuses a tiny one
    if (config.model.vocab_size or corpus.vocab_size) < corpus.vocab_size:
        default_name = config.data.path if config.data.source == "tokens" else "byte"
        raise InputError(
            f"model.vocab_size={config.model.vocab_size} is too small for the ids of "
            f"{config.data.tokenizer or default_name}, which go up to "
            f"{corpus.vocab_size - 1}; raise it, or set it to null"
        )
    if config.model.document_mask:
        _check_document_mask(config, run, corpus)
    if corpus.is_packed:
        config.model.check_packing()
    if not run:
        return
    if isinstance(corpus, Mixture):
        _check_sources(config, run, corpus)
    elif run.environment["data"]["fingerprint"] != corpus.fingerprint:
        before = keys.flatten({"data": dataclasses.asdict(run.first.data)})
        now = keys.flatten({"data": dataclasses.asdict(config.data)})
        changes = keys.changes(before, now)
        raise InputError(
            f"{run.path} cannot resume on another corpus: {changes or 'its content has changed'}. "
            + _how_to_get_the_old_tokens(config.data, run)
        )


def _check_document_mask(config: Config, run: StoredRun | None, corpus: Data) -> None:
    config.model.check_document_mask()
    tokenizer = corpus.tokenizer()
    if isinstance(tokenizer, NoTokenizer):
        raise InputError(
            "model.document_mask=true needs an end-of-text id, and these token files have no "
            "tokenizer. Set data.tokenizer to the one that made them"
        )
    # Token files keep their fingerprint under another tokenizer, but the masks would change.
    if run and run.folder.tokenizer_file.exists():
        first = stored_tokenizer(run.folder.tokenizer_file).end_of_text
        if first != tokenizer.end_of_text:
            raise InputError(
                f"{run.path} cannot resume: the end-of-text id was {first} and is now "
                f"{tokenizer.end_of_text}. Put data.tokenizer back, or set run.dir"
            )


def _how_to_get_the_old_tokens(config: DataConfig, run: StoredRun) -> str:
    """Advise the run's first corpus only if it is whole. Otherwise, name the file that is not."""
    recorded = run.environment["data"]
    if problem := _why_unusable(recorded["folder"], recorded["fingerprint"], config, run):
        first = run.first.data
        source = first.path or first.url or f"data={first.source}"
        return (
            f"The old tokens cannot be read: {problem}. "
            f"Set run.dir, or go back to the first `data` settings and the original {source}"
        )
    return (
        f"Set run.dir, or go on with the old tokens: data=tokens data.path={recorded['folder']} "
        f"data.val_fraction={config.val_fraction}"
    )


def _why_unusable(folder: str, fingerprint: str, config: DataConfig, run: StoredRun) -> str | None:
    try:
        old = _open_prepared(folder, fingerprint, config, run.folder)
        if old.in_place:  # the user's own files, which are the likely cause
            old.check_tokens()
    except CorpusError as error:
        return str(error.__cause__ or error)  # without the advice, which is for another case
    return None


def _has_the_first_tokenizer(mixture: Mixture, run: StoredRun) -> bool:
    if mixture.tokenizer_identity() == run.environment["data"]["tokenizer"]:
        return True
    return give_the_same_ids(mixture.tokenizer(), stored_tokenizer(run.folder.tokenizer_file))


def _check_sources(config: Config, run: StoredRun, mixture: Mixture) -> None:
    if not _has_the_first_tokenizer(mixture, run):
        first = run.first.data.tokenizer or "null"
        raise InputError(
            f"{run.path} cannot resume with another tokenizer. It began with "
            f"data.tokenizer={first}, and keeps a copy as {run.folder.tokenizer_file}"
        )
    rows = config.model.vocab_size or mixture.vocab_size
    for name, corpus in mixture.corpora.items():
        if corpus.vocab_size > rows:
            raise InputError(
                f"source {name} has ids up to {corpus.vocab_size - 1}, and the model of "
                f"{run.path} only up to {rows - 1}"
            )

    for name in sorted(config.data.mix.keys() & _sources_with_weight(run)):
        record = run.sources[name]
        if mixture.corpora[name].fingerprint != record.fingerprint:
            problem = f"{run.path} cannot resume: the source {name} has other tokens than before"
            advice = "Put the old files back"
            if not _why_unusable(record.folder, record.fingerprint, config.data, run):
                advice = f"To go on with the old ones, set data.mix.{name}.path={record.folder}"
            raise InputError(f"{problem}. {advice}. To train on the new ones, give them a new name")
        if mixture.configs[name].val_fraction != record.val_fraction:
            raise InputError(
                f"{run.path} cannot resume: the source {name} must keep its held-out tokens. "
                f"Set data.mix.{name}.val_fraction={record.val_fraction}"
            )


def _sources_with_weight(run: StoredRun) -> set[str]:
    """Return the sources that the run has ever given a weight. Any other may still be replaced."""
    names = set()
    for settings in run.all_settings():
        for weights in keys.weights_in(settings), *(p["weights"] for p in _phases_in(settings)):
            names |= {name for name, weight in weights.items() if weight}
    return names


def _phases_in(settings: dict[str, Any]) -> list[dict[str, Any]]:
    return settings.get("data.phases", [])


def warnings(corpus: Data) -> Iterator[str]:
    """Yield a warning for each source that has the same tokens as another."""
    if not isinstance(corpus, Mixture):
        return
    first_with_tokens: dict[str, str] = {}
    for name, own in corpus.corpora.items():
        first = first_with_tokens.setdefault(own.fingerprint, name)
        if first != name:
            yield (
                f"the sources {first} and {name} have the same tokens. Each name has its own "
                "epochs, so the run may repeat sequences"
            )
