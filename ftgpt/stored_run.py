"""What a run's folder says about the run, read once. A launch decides everything from this.

Fixed keys are in config.yaml. Keys that change the bits are there too, as amended by
decisions.jsonl. Operational keys are those of the last launch, in last_launch.json.
"""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from configs import keys
from configs.keys import Kind
from configs.schema import Config
from data import DataConfig, SourceConfig
from ft import InputError, RunDir
from ft.records.claims import Progress
from ft.records.decisions import read_history
from ft.records.history import History, Settings
from ft.records.stages import planned_changes
from ftgpt import composing, source_records
from ftgpt.source_records import SourceRecord

# These belong to one node or to one launch, so a later launch does not inherit them.
NOT_INHERITED: tuple[str, ...] = ("launch.node", "launch.addr", "inject", "checkpoint.start_over")
NOT_INHERITED += ("train.profile", "train.stop_at", "launch.on_event", "launch.health_check")


@dataclass(frozen=True)
class StoredRun:
    """A run of `ftgpt train`, as its folder had it at one moment.

    Args:
        folder: The run's folder.
        environment: The record of its first launch's data, weights and software.
        first: That launch's config.
        added_since: The keys that did not exist yet at that launch.
        latest: `first`, with the last launch's operational keys, and every source there has been.
        last_sources: The sources that the last launch had.
        named: The keys that the run's commands have named. Earlier releases did not record them.
        sources: For a mixture, the record of every source there has been.
        history: The run's decisions.
        progress: How far it has got.
        saved_step: The step that a restart will probably restore. Only the ranks can be sure.
    """

    folder: RunDir
    environment: dict[str, Any]
    first: Config
    added_since: set[str]
    latest: Config
    last_sources: set[str | None]
    named: set[str] | None
    sources: dict[str, SourceRecord]
    history: History
    progress: Progress
    saved_step: int

    @classmethod
    def read(cls, run: RunDir) -> Self:
        first = first_config(run)
        values = run.first_config()
        sources = source_records.read(run) if first.data.source == "mix" else {}
        progress = run.progress()
        launch = run.last_launch() or _last_launch_of_release_1(values, progress)
        of_last_launch = _operational_keys(launch["config"])

        latest = keys.replace(first, {})
        for name, record in sources.items():
            latest.data.mix[name] = dataclasses.replace(record.settings, weight=None)
        defaults = keys.flatten(asdict(Config()))
        latest = keys.replace(latest, of_last_launch | {k: defaults[k] for k in NOT_INHERITED})
        latest.run.dir = str(run.path)
        _resolve_paths(latest, Path(launch["working_directory"]))
        return cls(
            folder=run,
            environment=run.environment(),
            first=first,
            added_since=set(keys.keys_added_since(values)),
            latest=latest,
            last_sources=set(map(keys.source_of, of_last_launch)),
            named=set(launch["named"]) if "named" in launch else None,
            sources=sources,
            history=read_history(run),
            progress=progress,
            saved_step=run.saved_step() or progress.stored_step,
        )

    @classmethod
    def if_begun(cls, run: RunDir) -> Self | None:
        """Read the run if it has made a step. Until then, nothing in its folder binds a launch."""
        return cls.read(run) if run.has_begun() else None

    @property
    def path(self) -> Path:
        return self.folder.path

    def decided(self, step: float = math.inf) -> Settings:
        """Return the settings that change the bits, as they hold at `step`."""
        return self.history.settings(keys.values(self.first, Kind.DECISION), step)

    def all_settings(self) -> list[Settings]:
        """Return the first settings, and what each decision and each stage sets."""
        first = keys.values(self.first, Kind.DECISION)
        rows = *self.history.decisions, *planned_changes(self.history, first)
        return [first, *(row["settings"] for row in rows if "settings" in row)]

    def has_had_native_sum(self) -> bool:
        """Whether the bits of some step depend on the ranks and the replicas."""
        return any(each.get("parallel.reduce") == "native" for each in self.all_settings())

    def config(self, step: float = math.inf, sources: Collection[str | None] = ()) -> Config:
        """Return the config that the run has for `step`.

        Args:
            step: The step whose decisions count.
            sources: Dropped sources that are to stay in the config.
        """
        config = keys.replace(self.latest, self.decided(step))
        if config.parallel.reduce == "ordered":  # the replicas are then no decision
            config.parallel.replicas = self.latest.parallel.replicas
        # A source that the last launch left out is listed only while it has a weight.
        listed = {*sources, *self.last_sources}
        listed.update(name for phase in config.data.phases for name in phase.weights)
        mix = config.data.mix
        config.data.mix = {name: mix[name] for name in mix if name in listed or mix[name].weight}
        for source in config.data.mix.values():
            source.weight = source.weight or 0.0  # it has none if it was added after `step`
        return config


def is_train_run(run: RunDir) -> bool:
    """Tell a run of `ftgpt train` from a run of a user's own loop, which records no data."""
    return "data" in run.environment()


def first_config(run: RunDir) -> Config:
    """Return the config of a run's first launch. That is enough to build its model."""
    if not is_train_run(run):
        raise InputError(
            f"{run.path} is not a run of `ftgpt train`, so ftgpt does not know its model"
        )
    values = run.first_config()
    try:
        config = composing.typed(values)
    except InputError as error:
        raise InputError(f"{run.config_file}: {error}") from error
    return keys.replace(config, keys.keys_added_since(values))


def _last_launch_of_release_1(first: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """That release recorded only its first launch, and where each checkpoint went."""
    config = dict(first)
    if progress.stored_step:
        config["checkpoint"] = first["checkpoint"] | {"dir": progress.storage}
    return {"config": config, "working_directory": Path.cwd()}


def _operational_keys(config: dict[str, Any]) -> Settings:
    """Return the operational keys of a launch, and all that it said of its sources."""
    return {
        key: value
        for key, value in keys.flatten(config).items()
        if keys.kind_of(key) is Kind.OPERATIONAL
        or (keys.source_of(key) and keys.kind_of(key) is Kind.FIXED)
    }


def _resolve_paths(config: Config, base: Path) -> None:
    """Make relative paths mean what they meant in the last launch's working directory."""
    if not base.is_dir() or base == Path.cwd():
        return

    def resolved(path: str) -> str:
        return path if "://" in path else str(base / Path(path).expanduser())

    def resolved_if_a_file(name: str) -> str:
        """For a value that may be a name on the Hub."""
        is_local = "*" in name or Path(resolved(name)).exists()
        return resolved(name) if is_local else name

    corpora: list[DataConfig | SourceConfig] = [config.data, *config.data.mix.values()]
    for corpus in corpora:
        if corpus.path:
            is_hub = corpus.source == "hub"
            corpus.path = resolved_if_a_file(corpus.path) if is_hub else resolved(corpus.path)
    if config.data.tokenizer and config.data.tokenizer not in ("byte", "char"):
        config.data.tokenizer = resolved_if_a_file(config.data.tokenizer)
    if config.data.chat_template not in (None, "simple"):
        config.data.chat_template = resolved_if_a_file(str(config.data.chat_template))
    config.data.cache_dir = resolved(config.data.cache_dir)
    config.checkpoint.memory_dir = resolved(config.checkpoint.memory_dir)
    if config.checkpoint.dir:
        config.checkpoint.dir = resolved(config.checkpoint.dir)
