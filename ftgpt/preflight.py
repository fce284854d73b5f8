"""Checking a launch's config against its run folder, before any worker starts."""

from dataclasses import asdict
from typing import Any

from configs import keys
from configs.keys import Kind
from configs.schema import Config
from ft import InputError, RunDir
from ft.base import durable
from ft.base.cursor import Cursor
from ft.checkpoint.format.manifest import Manifest, SnapshotManifest
from ft.checkpoint.tiers.storage import Storage
from ft.records.decisions import read_history
from ft.records.history import History
from ftgpt import corpora, init_from
from ftgpt.run_kind import require_train_run


def check_fixed_keys(config: Config, run: RunDir) -> None:
    """Refuse to resume a run that has begun, if a fixed key has changed."""
    require_train_run(run)
    corpora.check_same_kind(config.data, run)
    first = keys.stored_values(run.first_config(), Kind.FIXED)
    # A source may be new, so `corpora.check` compares the sources' keys.
    now = {
        k: value for k, value in keys.values(config, Kind.FIXED).items() if not keys.source_of(k)
    }
    if changes := keys.changes(first, now):
        raise InputError(f"{run.path} cannot resume: {changes}. Put that back, or set run.dir")


def is_finished(config: Config, run: RunDir) -> bool:
    """Whether there is nothing left to do. Refuses new settings if no step is left to use them."""
    step = run.progress().finished_step
    if step is None:
        return False
    history = read_history(run)
    first = keys.stored_values(run.first_config(), Kind.DECISION)
    done = history.settings(first)["train.steps"]
    check_length(config, run, history, step, done)
    if config.train.steps > done:
        return False
    storage = Storage.of(config.checkpoint, run)
    entry = next((entry for entry in storage.survey(run, history) if entry.step == step), None)
    if entry is None:
        return True  # the user has moved the last checkpoint away
    # If it is damaged, the run goes on and makes it again.
    return entry.manifest is not None and not storage.problem(entry.manifest)


def steps_done(config: Config, decisions: History, saved: Manifest | SnapshotManifest) -> int:
    """Return how many of `train.steps` a checkpoint has done.

    Under `elastic.batch=per_rank` that is not its step: `train.steps` counts full batches.
    """
    if config.elastic.batch != "per_rank":
        return saved.step
    cursor = Cursor()
    cursor.leave_out(decisions.ranges("skip"))
    cursor.position = saved.values["stream.position"]
    return cursor.taken // config.train.global_batch


def check_length(config: Config, run: RunDir, decisions: History, step: int, done: int) -> None:
    """Refuse a `train.steps` below `done`, and new settings that no step is left to use."""
    reached = done
    if config.elastic.batch == "fixed":  # a later change shows that the run has been there
        reached = max(done, decisions.first_open_step(step) - 1)
    if config.train.steps < reached:
        raise InputError(f"train.steps={config.train.steps}, but {run.path} is at step {reached}")
    if config.train.steps > done:
        return
    first = keys.stored_values(run.first_config(), Kind.DECISION)
    in_force = decisions.settings(first, step) | {"train.steps": done}
    if changes := keys.changes(in_force, keys.values(config, Kind.DECISION)):
        raise InputError(
            f"{run.path} has made all its {done} steps, so this cannot take effect: "
            f"{changes}. Raise train.steps, or set run.dir"
        )


def record_first_launch(
    config: Config, run: RunDir, corpus: corpora.Data, environment: dict[str, Any]
) -> None:
    """Write the config, the corpus's identity and the tokenizer into a new run folder."""
    steps = config.train.steps
    for fault in config.inject:
        if fault.step > steps:
            raise InputError(f"inject: step {fault.step} would never fire, with {steps} steps")
    if config.train.profile and config.train.profile[0] > steps:
        raise InputError(f"train.profile={config.train.profile} is beyond train.steps={steps}")
    if run.tokenizer_file.exists() and not run.environment_file.exists():
        raise InputError(f"run.dir={run.path} holds a tokenizer.json that is not a run's")

    inputs: dict[str, Any] = {}
    if config.run.init_from:
        inputs["init_from"] = init_from.pin(config, run, corpus)
    inputs["data"] = corpora.identity(corpus)
    run.create(asdict(config), environment | inputs)
    durable.write(run.tokenizer_file, corpus.tokenizer().to_json().encode())
