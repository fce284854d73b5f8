"""What a change in the number of ranks means for the batch and the learning rate.

Under `elastic.batch=fixed` it means nothing. Under `per_rank`, each new number of ranks is recorded
as a `resize` decision, and a step's batch follows from the decisions alone. So even such a run can
be repeated exactly, on any number of ranks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ft.records import jsonl
from ft.records.run_dir import RunDir

_EXPONENTS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}


@dataclass
class ElasticConfig:
    """How the batch and the learning rate follow the number of ranks.

    Args:
        batch: `fixed`, or `per_rank` for a batch that grows and shrinks with the number of ranks.
        ranks: The number of ranks that the configured batch and learning rate are meant for. By
            default it is that of the run's first group.
        lr_scaling: How the learning rate follows the batch: `sqrt`, `linear` or `none`.
        ramp_steps: The steps over which the rate rises after the batch has grown. It falls at once.
    """

    batch: str = "fixed"
    ranks: int | None = None
    lr_scaling: str = "sqrt"
    ramp_steps: int = 20


def log_if_resized(run: RunDir, world_size: int, step: int) -> None:
    """Log a `resize` event if the last group had another number of ranks."""
    earlier = run.key_events("resize") or run.key_events("start")[:1]
    before = earlier[-1]["world_size"] if earlier else world_size
    if before != world_size:
        run.log_event("resize", step=step, world_size=world_size, before=before)


@dataclass
class BatchSchedule:
    """Each step's batch and learning-rate factor, for as long as the same decisions are in force.

    In the methods, `done` is the number of sequences that have been trained on.
    """

    config: ElasticConfig
    resizes: Sequence[jsonl.Row]  # the decisions in force; there are none under `fixed`
    steps: int
    global_batch: int
    micro_batch: int

    def micro_batches(self, done: int) -> int:
        """The number of micro-batches in the next step. The last step takes only what is left."""
        if not self.resizes:
            return self.global_batch // self.micro_batch
        return min(self._micro_batches_after(self.resizes[-1]), self._micro_batches_left(done))

    def last_step(self, step: int, done: int) -> int:
        """The step at which the run will end, seen from after `step`."""
        if not self.resizes:
            return self.steps
        left = max(self._micro_batches_left(done), 0)
        return step + math.ceil(left / self._micro_batches_after(self.resizes[-1]))

    def progress(self, step: int, done: int) -> float:
        """The place in the learning-rate schedule, which counts steps of `global_batch`."""
        return min(done / self.global_batch, self.steps) if self.resizes else step

    def taken_before(self, later_step: int, step: int, done: int) -> int:
        """The sequences trained on when `later_step` of the schedule begins, seen from `step`."""
        if self.resizes:
            return (later_step - 1) * self.global_batch
        return done + (later_step - 1 - step) * self.global_batch

    def lr_factor(self, step: int) -> float:
        """What the learning rate of `step` is multiplied by, to follow the batch.

        A larger batch can take a larger rate, but AdamW's moments still come from the smaller one.
        So the factor rises gradually, starting from where the resize before had brought it.
        """
        factor = 1.0
        last_steps = [resize["step"] - 1 for resize in self.resizes[1:]] + [step]
        for resize, last_step in zip(self.resizes, last_steps, strict=False):
            growth = self._micro_batches_after(resize) * self.micro_batch / self.global_batch
            target = growth ** _EXPONENTS[self.config.lr_scaling]
            steps_made = last_step - resize["step"] + 1
            if target > factor and resize["step"] > 1 and steps_made < self.config.ramp_steps:
                factor += (target - factor) * steps_made / self.config.ramp_steps
            else:
                factor = target
        return factor

    def _micro_batches_after(self, resize: jsonl.Row) -> int:
        exact = self.global_batch // self.micro_batch * resize["world_size"] / resize["base"]
        return max(math.floor(exact + 0.5), 1)

    def _micro_batches_left(self, done: int) -> int:
        return math.ceil((self.steps * self.global_batch - done) / self.micro_batch)
