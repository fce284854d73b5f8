"""What a launch may ask of a run that has begun. Nothing here reads the run's folder."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from configs import keys
from configs.keys import Kind
from configs.schema import Config
from ft import InputError
from ft.base.cursor import Cursor
from ft.checkpoint.format.manifest import Manifest, SnapshotManifest
from ft.records.history import History, Settings
from ft.records.stages import planned_changes
from ftgpt import stages
from ftgpt.composing import as_override
from ftgpt.stored_run import StoredRun


def check(config: Config, run: StoredRun) -> None:
    """Refuse a change that the run cannot follow."""
    check_fixed_keys(config, run)
    _check_new_weights(config, run)


def check_fixed_keys(config: Config, run: StoredRun) -> None:
    _check_same_kind_of_data(config, run)
    # A source may be new, so `corpora.check` compares the sources' keys.
    fixed = keys.values(config, Kind.FIXED)
    now = {key: value for key, value in fixed.items() if not keys.source_of(key)}
    before = keys.values(run.first, Kind.FIXED)
    for key in before.keys() ^ now.keys():  # only the keys under model.config can come and go
        if key.startswith("model.config."):
            before.setdefault(key, "not set")
            now.setdefault(key, "not set")
    if changes := keys.changes(before, now):
        raise InputError(f"{run.path} cannot resume: {changes}. Put that back, or set run.dir")


def _check_same_kind_of_data(config: Config, run: StoredRun) -> None:
    began_as_mixture = run.first.data.source == "mix"
    if began_as_mixture and config.data.source != "mix":
        raise InputError(
            f"{run.path} trains on a mixture, and this command lacks data=mix. "
            f"`ftgpt resume {run.path}` goes on with the run's own settings"
        )
    if not began_as_mixture and config.data.source == "mix":
        raise InputError(
            f"{run.path} began on a single corpus, so it cannot go on with data=mix. To train its "
            f"weights on a mixture, set another run.dir, and add run.init_from={run.path}"
        )


def _check_new_weights(config: Config, run: StoredRun) -> None:
    """Refuse a new weight that would have no effect, because a begun phase overrules it."""
    old_weights = keys.weights_in(run.decided())
    for phase in config.data.phases:
        for name in phase.weights:
            has_changed = name in old_weights and config.data.mix[name].weight != old_weights[name]
            if has_changed and phase.step <= run.saved_step:
                raise InputError(
                    f"a new data.mix.{name}.weight would have no effect, because the phase of step "
                    f"{phase.step} sets that weight. Repeat data.phases, with one more phase"
                )


def warnings(config: Config, run: StoredRun) -> Iterator[str]:
    """Yield a warning if a new `data.phases` changes the phases that have begun."""
    next_step = run.saved_step + 1
    asked = [asdict(phase) for phase in config.data.phases]
    begun = [phase for phase in asked if phase["step"] < next_step]
    before = run.decided(next_step)["data.phases"]
    had_begun = [phase for phase in before if phase["step"] < next_step]
    if asked != run.decided()["data.phases"] and begun != had_begun:
        weights = config.data.weights_at(next_step)
        yield (
            f"the new data.phases replaces the whole list, and differs in the phases before step "
            f"{next_step}. So from that step on the weights are {as_override(weights)}. To add a "
            f"phase, repeat the earlier ones: {as_override(had_begun)}"
        )


def has_no_step_left(config: Config, run: StoredRun) -> bool:
    """Whether the run has finished, and is not extended. If so, new settings are refused."""
    step = run.progress.finished_step
    if step is None:
        return False
    first = keys.values(run.first, Kind.DECISION)
    done = run.history.settings(first, step, planned_changes(run.history, first))["train.steps"]
    check_length(config, run.path, first, run.history, step, done)
    return _steps_asked(config, first, run.history, step) <= done


def _steps_asked(config: Config, first: Settings, history: History, step: int) -> int:
    """Return the launch's `train.steps`, or the value that a stage has given it since."""
    if not planned_changes(history, first):
        return config.train.steps
    next_step = history.first_open_step(step)
    return stages.settings_from(next_step, config, first, history)["train.steps"]


def steps_done(config: Config, history: History, saved: Manifest | SnapshotManifest) -> int:
    """Return how many of `train.steps` a checkpoint has done.

    Under `elastic.batch=per_rank` that is not its step: `train.steps` counts full batches.
    """
    if config.elastic.batch != "per_rank":
        return saved.step
    cursor = Cursor()
    cursor.leave_out(history.ranges("skip"))
    cursor.position = saved.values["stream.position"]
    return cursor.taken // config.train.global_batch


def check_length(
    config: Config, path: Path, first: Settings, history: History, step: int, done: int
) -> None:
    """Refuse a `train.steps` below `done`, and new settings that no step is left to use.

    Args:
        config: What the launch asks for.
        path: The run's folder, for the message.
        first: The settings of the run's first launch.
        history: The run's decisions.
        step: The step that the run is at.
        done: How many of `train.steps` that is.
    """
    reached = done
    if config.elastic.batch == "fixed":  # a later change shows that the run has been there
        reached = max(done, history.first_open_step(step) - 1)
    steps = _steps_asked(config, first, history, step)
    if steps < reached:
        raise InputError(f"train.steps={steps}, but {path} is at step {reached}. Raise train.steps")
    if steps > done:
        return
    in_force = history.settings(first, step) | {"train.steps": config.train.steps}
    if changes := keys.changes(in_force, keys.values(config, Kind.DECISION)):
        raise InputError(
            f"{path} has made all its {done} steps, so this cannot take effect: "
            f"{changes}. Raise train.steps, or set run.dir"
        )
