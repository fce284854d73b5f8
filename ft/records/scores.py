"""`scores/`: the results of benchmarks on a run's checkpoints. No bit of the run depends on them.

Each result is a file of its own, so evaluations can run side by side, and beside the training.
"""

import contextlib
from dataclasses import asdict, dataclass

from ft.base import checksums
from ft.base.errors import InputError
from ft.records.decisions import read_history
from ft.records.history import Decision, History
from ft.records.run_dir import RunDir


@dataclass
class Score:
    """One task's result.

    Args:
        steps: The checkpoint's step, or the steps whose weights were averaged, in rising order.
        task: Its name, with any options that make it another measurement.
        metrics: Its numbers, by name.
        decisions: Those that the last of the steps was made under.
    """

    steps: list[int]
    task: str
    metrics: dict[str, float]
    decisions: list[Decision]

    @property
    def weights(self) -> str:
        return describe_steps(self.steps)

    @property
    def numbers(self) -> str:
        return ", ".join(f"{name} {value:.4f}" for name, value in self.metrics.items())

    def __str__(self) -> str:
        return f"{self.weights}: {self.task}: {self.numbers}"

    def write(self, run: RunDir) -> None:
        """Keep this result, in place of any for the same task and steps."""
        run.scores_folder.mkdir(exist_ok=True)
        name = f"step-{self.steps[-1]:08d}-{checksums.checksum([self.steps, self.task])[:16]}.json"
        checksums.write(run.scores_folder / name, asdict(self))


def describe_steps(steps: list[int]) -> str:
    """Such as `step 50`, or `the mean of steps 30,40,50`."""
    listed = ",".join(map(str, steps))
    return f"the mean of steps {listed}" if len(steps) > 1 else f"step {listed}"


def read(run: RunDir) -> list[Score]:
    """Return the results by step, except those that are damaged, or of steps that were undone."""
    scores = []
    for file in run.scores_folder.glob("step-*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            scores.append(Score(**checksums.read(file)))
    try:
        history = read_history(run) if scores else History()
    except InputError:  # the decisions are damaged, which the readers of the settings report
        return []
    valid = [score for score in scores if score.decisions == history.in_force(score.steps[-1])]
    return sorted(valid, key=lambda score: (score.steps[-1], score.steps, score.task))
