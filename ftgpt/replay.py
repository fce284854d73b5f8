"""Making a run's steps again, and comparing them with what the run logged.

The replay calls train.py's own loop, in a scratch folder that has a copy of the run's decisions.
"""

import dataclasses
import itertools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ft
import train
from configs import Config
from ft import harness
from ft.checkpoint.restore import Checkpoint, find_checkpoint
from ft.checkpoint.tiers.storage import Storage
from ft.entry import console, entry
from ft.launcher import agent
from ft.launcher.local import fork_server
from ft.parallel import device
from ft.records import jsonl, run_lock
from ft.records.decisions import read_history
from ft.session import provenance
from ft.session.rank import Rank
from ftgpt import corpora
from ftgpt.resolve import Request
from ftgpt.startup import GptRunSpec
from ftgpt.stored_run import StoredRun


def check(
    run: ft.RunDir,
    first: int = 1,
    last: int | None = None,
    nproc: int = 1,
    overrides: Sequence[str] = (),
) -> int:
    """Replay the steps from `first` to `last`. Raises Fatal at the first one that differs.

    The overrides say where the run's data is now, if it has moved.
    """
    stored = StoredRun.read(run)
    with tempfile.TemporaryDirectory(prefix="ftgpt-replay-") as folder:
        scratch = ft.RunDir(folder)
        original = Original.copy_to(scratch, run)
        reached = original.last_step()
        last = reached if last is None else last
        if not 1 <= first <= last <= reached:
            raise ft.InputError(f"{run.path} has steps 1 to {reached}, so not {first} to {last}")

        spec = ReplaySpec(_for_replay(stored.first, scratch), original, range(first, last + 1))
        try:
            spec.device_type = device.resolve(provenance.device_type(run))
        except device.NoGpuError as error:
            raise ft.InputError(f"only a GPU can repeat the bits of {run.path}: {error}") from error
        nproc = device.ranks(spec.device_type, nproc)
        _, spec.corpus = corpora.open_for_reading(stored, overrides)
        for caveat in _caveats(stored, original, nproc):
            print(f"warning: {caveat}, so the bits may differ")
        fork_server.preload(["train"])
        with run_lock.hold(scratch), console.show(scratch):
            status = agent.launch(
                spec.launch, nproc, scratch, entry.work, spec, math.inf, watchdog=spec.watchdog
            )
    if status == ft.Exit.FINISHED:
        also = ", and so did the final state" if original.digest(last) else ""
        print(f"every step from {first} to {last} matched{also}")
    return status


@dataclasses.dataclass
class Original:
    """What the run says that it computed."""

    steps: dict[int, jsonl.Row]
    finish: jsonl.Row | None
    storage: str

    @classmethod
    def copy_to(cls, scratch: ft.RunDir, run: ft.RunDir) -> "Original":
        """Read the run's logs, and copy its config and decisions into `scratch`."""
        # The logs come first. If the run is live, the decisions then cover every step in them.
        steps = run.steps()
        finishes = run.events("finish")
        try:
            shutil.copytree(run.path / "generations", scratch.path / "generations")
            for file in run.config_file, run.environment_file, run.decisions_file:
                shutil.copy(file, scratch.path)
        except OSError as error:
            raise ft.InputError(f"{run.path} is not whole: {error}") from error
        decisions = read_history(scratch).decisions

        def is_valid(row: jsonl.Row) -> bool:
            """False for a step that a later decision has undone, and that is not yet redone."""
            logged = row.get("generation", math.inf), row["time"]
            later = [d for d in decisions if (d["generation"], d["time"]) > logged]
            return all(decision["step"] > row["step"] for decision in later)

        valid_steps = {row["step"]: row for row in itertools.takewhile(is_valid, steps.values())}
        finish = finishes[-1] if finishes and is_valid(finishes[-1]) else None
        return cls(valid_steps, finish, Storage.last_used_by(run).root)

    def last_step(self) -> int:
        return max([0, *self.steps, self.finish["step"] if self.finish else 0])

    def digest(self, step: int) -> str | None:
        return self.finish["digest"] if self.finish and self.finish["step"] == step else None


class ReplaySpec(GptRunSpec):
    """Starts from the original run's checkpoint, and follows its decisions without adding any."""

    def __init__(self, cfg: Config, original: Original, compared: range) -> None:
        super().__init__(Request(cfg, named=set()), train.train)
        self.original = original
        self.compared = compared
        self._has_started = False

    def open_session(self, rank: Rank) -> ft.Session:
        if self._has_started:  # the settings have changed, so go on from the replay's own save
            return ReplaySession(rank, rank.find_checkpoint(), self)
        self._has_started = True
        generation = rank.generation
        if triage := generation.history.open_triage():  # only the run itself can finish that
            after = self.compared.stop
            generation.decide(rank.group, kind="discard", step=after, spike=triage["spike"])
        found = Checkpoint()
        if self.compared.start > 1:
            theirs = dataclasses.replace(self.checkpoint, dir=self.original.storage)
            found = find_checkpoint(theirs, generation, rank.group, self.compared.start - 1)
        return ReplaySession(rank, found, self)


class ReplaySession(ft.Session):
    """Ends at the last step to be compared, and compares each row of metrics as it is logged."""

    def __init__(self, rank: Rank, found: Checkpoint, spec: ReplaySpec) -> None:
        super().__init__(rank, found, is_stopping=False)
        self._original = spec.original
        self._compared = spec.compared

    def call(self, train: Callable[[ft.Session], object]) -> ft.Exit:
        try:
            return super().call(train)
        except FloatingPointError as error:
            raise ft.Fatal(f"step {self.step + 1} differs: {error}") from error

    @property
    def is_complete(self) -> bool:
        return self.step == self._compared[-1]

    def _step_numbers(self, last: int) -> range:
        numbers = super()._step_numbers(last)
        if not numbers:
            raise ft.Fatal(f"step {numbers.start} differs: by its settings the run ends before it")
        return range(numbers.start, min(numbers.stop, self._compared.stop))

    def _log_metrics(self, row: dict[str, Any]) -> None:
        super()._log_metrics(row)
        if self.step in self._compared:
            self.group.lead(lambda: self._compare(row))

    def _compare(self, row: jsonl.Row) -> None:
        expected = self._original.steps.get(self.step)
        if not expected:
            raise ft.Fatal(f"step {self.step} is missing from metrics.jsonl")
        if name := harness.differing_metric(expected, jsonl.as_stored(row)):
            was = expected.get(name)
            raise ft.Fatal(f"step {self.step} differs: {name} is {row.get(name)}, and was {was}")

    def _log_finish(self, digest: str) -> None:
        was = self._original.digest(self.step)
        if was and digest != was:
            raise ft.Fatal(
                f"step {self.step} differs: its state has digest {digest}, and had {was}"
            )

    def _halt(self) -> ft.Exit:
        return self._end(ft.Exit.STOPPED)  # the scratch folder is deleted, so save nothing


def _caveats(stored: StoredRun, original: Original, nproc: int) -> Iterator[str]:
    """Yield each reason why this replay may differ from a run that was sound."""
    run = stored.folder
    libraries = stored.first.model.libraries
    stack_now = provenance.describe(provenance.device_type(run), libraries)["stack"]
    if any(row["stack"] != stack_now for row in (run.environment(), *run.events("stack_changed"))):
        yield "the run had other software or another processor"
    if train.CODE.changes(run) or run.events("code_changed"):
        yield "the run had other code"
    other_sizes = {row["world_size"] for row in original.steps.values()} - {nproc}
    if other_sizes and stored.has_had_native_sum():
        yield f"the run had parallel.reduce=native on {max(other_sizes)} ranks (see --nproc)"


def _for_replay(cfg: Config, scratch: ft.RunDir) -> Config:
    """Turn off all that cannot change the bits, or that changes them only through a decision."""
    return dataclasses.replace(
        cfg,
        run=dataclasses.replace(cfg.run, dir=str(scratch.path)),
        train=dataclasses.replace(cfg.train, profile=None),
        eval=dataclasses.replace(cfg.eval, every=0, sample_tokens=0),
        parallel=dataclasses.replace(cfg.parallel, replicas=1),
        launch=ft.LaunchConfig(max_restarts=0),
        watchdog=ft.WatchdogConfig(timeout=cfg.watchdog.first_timeout),
        checkpoint=ft.CheckpointConfig(every=0, memory_every=0, start_over=True),
        spike=ft.SpikeConfig(enabled=False),
        audit=ft.AuditConfig(every=0),
        inject=[],
    )
