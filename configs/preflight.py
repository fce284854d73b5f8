"""Holding a launch against its run folder and its corpus, before any worker starts."""

from dataclasses import asdict
from typing import Any

import data
from configs import keys
from configs.keys import Kind
from configs.schema import Config
from ft import InputError, RunDir, environment
from ft.checkpoint import Storage
from ft.timeline import Timeline


def check_fixed_keys(config: Config, run: RunDir) -> None:
    if run.has_begun():
        first = keys.stored_values(run.first_config(), Kind.FIXED)
        if changes := _changes(first, keys.values(config, Kind.FIXED)):
            raise InputError(f"{run.path} cannot resume: {changes}. Put that back, or set run.dir")


def check_corpus(config: Config, run: RunDir, corpus: data.Corpus) -> None:
    data.Stream(corpus, config.data, config.model.block_size, config.seed)  # is it large enough?
    if (config.model.vocab_size or corpus.vocab_size) < corpus.vocab_size:
        raise InputError(
            f"model.vocab_size={config.model.vocab_size} is below the tokenizer's "
            f"{corpus.vocab_size}; raise it, or set it to null"
        )
    if (
        run.has_begun()
        and (first := run.environment()["data"])["fingerprint"] != corpus.fingerprint
    ):
        before = keys.flatten({"data": run.first_config()["data"]})
        changes = _changes(before, keys.flatten({"data": asdict(config.data)}))
        raise InputError(
            f"{run.path} cannot resume on another corpus: {changes or 'the text has changed'}. "
            f"Set run.dir, or go on with the old tokens: data=tokens data.path={first['folder']} "
            f"data.val_fraction={config.data.val_fraction}"
        )


def is_finished(config: Config, run: RunDir) -> bool:
    """Whether there is nothing left to do. Refuses a change that no step is left to feel."""
    if not run.has_begun():
        return False
    storage, timeline = Storage(config.checkpoint, run), Timeline.read(run)
    manifests, _ = storage.survey(timeline)
    last = (run.events("start", "finish") or [{}])[-1]
    finished_at = last["step"] if last.get("event") == "finish" else 0
    step = max([finished_at] + [manifest.step for manifest in manifests])
    if config.train.steps > step:
        return False
    if config.train.steps < step:
        raise InputError(f"train.steps={config.train.steps}, but {run.path} is at step {step}")
    in_force = timeline.settings(keys.stored_values(run.first_config(), Kind.DECISION), step)
    if changes := _changes(in_force | {"train.steps": step}, keys.values(config, Kind.DECISION)):
        raise InputError(
            f"{run.path} has made all its {step} steps, so this cannot take effect: {changes}. "
            "Raise train.steps, or set run.dir"
        )
    # A last checkpoint that was moved away is the user's business. A damaged one is made again.
    whole = any(m.step == step and not storage.problem(m) for m in manifests)
    return finished_at == step and (whole or step not in storage.steps())


def record_launch(config: Config, run: RunDir, corpus: data.Corpus, world_size: int) -> None:
    storage = Storage(config.checkpoint, run)
    storage.check_writable()
    if run.has_begun():
        environment.warn_if_changed(run, config.train.device)
    else:
        for fault in config.inject:
            if fault.rank >= world_size or fault.step > config.train.steps:
                raise InputError(
                    f"inject: rank {fault.rank} at step {fault.step} would never fire, "
                    f"with {world_size} ranks and {config.train.steps} steps"
                )
        if storage.steps():
            raise InputError(
                f"{storage.path} holds checkpoints, but {run.metrics_file} does not exist. "
                "They are another run's: choose another checkpoint.dir"
            )
        tokens = {"fingerprint": corpus.fingerprint, "tokens": corpus.tokens}
        facts = environment.describe(config.train.device)
        run.create(asdict(config), facts | {"data": tokens | {"folder": str(corpus.folder)}})
    if (count := config.train.global_batch // config.train.micro_batch) < world_size:
        run.warn(
            f"a step has {count} micro-batches, so {world_size - count} of {world_size} ranks "
            "add nothing; raise train.global_batch or lower train.micro_batch"
        )


def _changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    changed = (key for key in after if before.get(key) != after[key])
    return ", ".join(f"{key} was {before.get(key)} and is now {after[key]}" for key in changed)
