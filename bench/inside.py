"""Runs a measurement inside the ranks, on train.py's own `Trainer`.

A module that is built on this one takes train.py's overrides. `Workspace.measure` runs it, and
returns the values that it reported.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import data
import ft
import train
from bench.workspace import interruptible
from configs import Config
from ft.entry import entry
from ft.launcher.cluster.election import elect_first_node
from ft.launcher.local import fork_server
from ft.session.rank import Rank
from ftgpt import command_line, startup

# Like a training function, but it also gets the rank that the session belongs to.
Measure = Callable[[Rank, ft.Session, Config, data.Corpus], ft.Exit]

IN_RANKS = "--in-ranks"


def main(measure: Measure, launches: int = 1) -> int:
    """Launch the run that the command line describes, with `measure` in place of train.py's loop.

    Each launch has new ranks, and resumes from the launch before.
    """

    def launch_all(request: command_line.Request) -> int:
        for _ in range(launches):
            if status := entry.start(_MeasuredRun(request, measure)):
                return status
        return ft.Exit.FINISHED

    fork_server.fork_now()
    return command_line.run(launch_all)


def main_of_both(benchmark: Callable[[], int], measure: Measure) -> int:
    """Run `benchmark`, which starts its own module again with `IN_RANKS` to run `measure`."""
    if IN_RANKS not in sys.argv:
        return interruptible(benchmark)
    sys.argv.remove(IN_RANKS)
    return main(measure)


@contextlib.contextmanager
def joined(config: ft.LaunchConfig, folder: str | Path) -> Iterator[ft.RunDir]:
    """Be one of the launchers in `folder`, for a measurement of the launchers alone."""
    run = ft.RunDir(folder)
    with contextlib.ExitStack() as stack:
        with elect_first_node(config, run, {}, stack):
            pass
        yield run


def train_step(trainer: train.Trainer, step: ft.Step) -> None:
    """One turn of train.py's loop, for a run that does not evaluate, roll back or stop early."""
    size = trainer.cfg.train.micro_batch
    for _ in step.micro_batches(trainer.cfg.train.global_batch // size, size):
        step.backward(trainer.loss(trainer.stream.batch(step.position, size)))
    step.synchronize()
    trainer.optimizer.step(trainer.learning_rate(step.number), step.grad_norm)
    step.log()
    trainer.session.checkpoint()


def wait_for_saves(rank: Rank) -> None:
    """Wait until no rank is saving in the background. Every rank must call this."""
    while rank.faults.is_saving():
        time.sleep(1e-3)
    rank.group.gather(None)  # a barrier, since a save is complete only when every shard is


def report(session: ft.Session, what: str, value: float) -> None:
    """Log the largest of the ranks' values. Every rank must call this."""
    largest = max(session.group.gather(value))
    if session.group.rank == 0:
        session.run.log_event("measured", what=what, value=largest)


class _MeasuredRun(startup.GptRunSpec):
    _rank: Rank  # set by `open_session`

    def __init__(self, request: command_line.Request, measure: Measure) -> None:
        super().__init__(request, train.train)
        self._measure = measure

    def is_finished(self, run: ft.RunDir) -> bool:
        return False  # so that a restore of the last step can be measured

    def open_session(self, rank: Rank) -> ft.Session:
        self._rank = rank
        return super().open_session(rank)

    def call_train(self, session: ft.Session) -> None:
        assert isinstance(self.corpus, data.Corpus), "the benchmarks take a single corpus"
        self._measure(self._rank, session, self.cfg, self.corpus)
