"""The most RAM that any rank has held by the end of each phase, its snapshots included."""

import sys
from collections.abc import Iterator, Sequence

import data
import ft
from bench import inside
from bench.figures import header, median, row
from bench.workspace import Workspace
from configs import Config
from ft.parallel import device
from ft.session.rank import Rank
from train import Trainer

SAVED_STEP = 5  # by its end, a rank has filled two slots and has written one to the disk
KILLED_STEP = 8  # by then, a snapshot in RAM is newer than the checkpoint on the disk
SETTINGS = ["checkpoint.memory_every=2", "checkpoint.every=4", f"train.steps={KILLED_STEP}"]
# A peak never falls, so each restore needs new processes. The ranks that follow the kill restore
# from RAM. They finish the run, which frees that RAM, so a second launch restores from the disk.
SETTINGS += [f"inject=[{{kind: kill, step: {KILLED_STEP}, phase: update}}]"]


def rows(workspace: Workspace, world_sizes: Sequence[int]) -> Iterator[str]:
    for ranks in world_sizes:
        peaks = workspace.measure("bench.memory", f"launch.nproc={ranks}", *SETTINGS)
        if ranks == world_sizes[0]:
            yield header("Ranks", *peaks)
        yield row(str(ranks), *(median(values, "MB") for values in peaks.values()))


def _measure(rank: Rank, session: ft.Session, cfg: Config, corpus: data.Corpus) -> ft.Exit:
    def report(phase: str) -> None:
        inside.report(session, phase, device.peak_memory_mb(session.group.device))

    is_new = session.step == 0
    if is_new:
        report("Without a model")
    trainer = Trainer(session, cfg, corpus)
    if is_new:
        report("Initialising")
    else:
        source = session.group.lead(lambda: session.run.events("restore")[-1]["source"])
        report(f"Restoring from {source}")

    for step in session.steps(cfg.train.steps):
        inside.train_step(trainer, step)
        if is_new and step.number == 1:
            report("A step")
        if is_new and step.number == SAVED_STEP:
            inside.wait_for_saves(rank)
            report("Saving")
    return session.finish()


if __name__ == "__main__":
    sys.exit(inside.main(_measure, launches=2))
