"""`Step`: what a training loop calls within one step. `session.py` shows the whole loop."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor

from ft.base.call_order import Call, CallOrder
from ft.base.cursor import Cursor
from ft.base.errors import InputError
from ft.checkpoint.checkpointer import Checkpointer
from ft.guard.audit import Audit
from ft.guard.guard import Guard
from ft.guard.repeats import Repeats
from ft.guard.straggler import Stragglers
from ft.launcher.stop import StopRequest
from ft.optim.stock import StockOptimizers
from ft.parallel import device, foreach, sharding
from ft.parallel.grad_norm import Squares, clip_, gradients_of
from ft.parallel.group import Group
from ft.parallel.results import ResultExchange, Results
from ft.parallel.rng import seed_all
from ft.parallel.sum_plan import SumPlan
from ft.records import jsonl
from ft.records.fingerprints import fingerprint
from ft.session.batches import MicroBatch
from ft.session.injector import Injector
from ft.session.metrics import StepMetrics
from ft.session.profiler import StepProfiler
from ft.session.sharded_model import ShardedModel
from ft.session.step_means import StepMeans, results_of, token_count
from ft.watchdog import heartbeat

# A stop waits for an audited step only if so many steps fit into `launch.grace`. That step and the
# one under way then take under a quarter of it, and leave the rest for the save.
_STEPS_IN_GRACE = 16


@dataclass
class Votes:
    """What the ranks agreed on in the last `step.synchronize()`. The session acts on it."""

    stop: bool
    depends_on_size: bool  # some step since the restore may give other bits on other ranks
    wants_stop: bool = False  # `stop` may follow a step later, after an audit
    saves: list[bool] = field(default_factory=list)


@dataclass(frozen=True)
class StepParts:
    """All that a step works with. A session makes this once, for all of its steps."""

    seed: int
    group: Group
    order: CallOrder
    stream: Cursor
    model: ShardedModel
    optimizers: StockOptimizers
    exchange: ResultExchange
    # These look for faults:
    audit: Audit
    repeats: Repeats
    guard: Guard
    stragglers: Stragglers
    # These save and stop:
    checkpointer: Checkpointer
    stop_request: StopRequest
    grace_s: float
    votes: Votes
    must_stop: Callable[[], bool]
    # These keep records:
    metrics: StepMetrics
    profiler: StepProfiler
    warn: Callable[[str], None]
    complete: Callable[[jsonl.Row], None]  # takes the row of a step that has made its update
    # For tests:
    faults: Injector


class _Outcome(NamedTuple):
    means: StepMeans
    grad_norm: float
    is_spike: bool


class Step:
    """One training step on one rank. `Session.steps` makes it.

    Attributes:
        number: The step's number, counted from 1.
        position: The data position of the current micro-batch's first sample. Positions count up
            through the whole run, and jump over the data that a rollback skips.
    """

    def __init__(self, parts: StepParts, number: int) -> None:
        self.number = number
        self.position = parts.stream.position
        self._parts = parts
        self._order = parts.order
        self._count = 0  # of micro-batches
        self._size = 0  # of each
        self._micro_batch: int | None = None  # the number of the current one
        self._began = time.monotonic()
        self._computed: dict[int, Results] = {}  # by the micro-batch's number
        self._outcome: _Outcome | None = None

    def reset_spike_detector(self) -> None:
        """Say that the loss may rightly rise from this step on, as when the data changes.

        The detector then learns the usual loss again. Call it before `micro_batches`.
        """
        self._order.check(Call.MICRO_BATCHES, made="step.reset_spike_detector()")
        self._parts.guard.detector.forget_usual_levels()

    def micro_batches(self, count: int, size: int = 1) -> Iterator[int]:
        """Yield the numbers of this rank's micro-batches. Call `backward` once for each.

        Before each one, `position` is set, and the random generators are seeded from it. So data
        and dropout that are drawn in the loop's body do not depend on the rank that draws them.

        An audited step also yields other ranks' numbers, so the body must have no side effects.

        Args:
            count: The micro-batches of the whole step, on all ranks together.
            size: The samples in each, which is how far apart their positions are.
        """
        parts, stream = self._parts, self._parts.stream
        self._order.advance(Call.MICRO_BATCHES, then=Call.NEXT_MICRO_BATCH)
        if count < 1 or size < 1:
            raise InputError(f"a step cannot have {count} micro-batches of {size} samples")
        self._count = count
        self._size = size
        numbers = parts.audit.micro_batches(self.number, count)
        with parts.model.gathered_weights.kept():
            for number in numbers:
                self._order.advance(Call.NEXT_MICRO_BATCH, then=Call.BACKWARD)
                parts.profiler.enter("forward")
                self.position = stream.after(stream.position, number * size)
                seed_all(parts.seed, "train", self.position)
                self._micro_batch = number
                yield number
        self._micro_batch = None
        self._order.advance(Call.NEXT_MICRO_BATCH, then=Call.SYNCHRONIZE)

    def current_micro_batch(self) -> MicroBatch | None:
        """Describe the micro-batch that the loop's body is computing, for `session.batches`."""
        if self._micro_batch is None:
            return None
        stream, share = self._parts.stream, self._plan().share(self._parts.group.rank)
        numbers = (ahead * self._count + n for ahead in itertools.count() for n in share)
        current = self._micro_batch
        later = (stream.after(stream.position, n * self._size) for n in numbers if n > current)
        return MicroBatch(self.position, self._size, stream.position, later)

    @contextlib.contextmanager
    def reading_data(self) -> Iterator[None]:
        """An optional context for reading a micro-batch, which gets its own watchdog timeout."""
        self._parts.profiler.enter("data")
        with heartbeat.during("data"):
            yield
        self._parts.profiler.enter("forward")

    def backward(
        self,
        loss: Tensor,
        tokens: int | Tensor | None = None,
        metrics: Mapping[str, Tensor | float] | None = None,
    ) -> None:
        """Add the gradient of one micro-batch.

        Args:
            loss: The micro-batch's mean loss, not divided by anything.
            tokens: How many targets that is the mean of, if some are masked. The step's loss,
                gradient and metrics are then means over all its counted tokens. With a count of
                0 the micro-batch adds nothing, even if its values are NaN.
            metrics: Further numbers or tensors of this micro-batch, by name. They are averaged as
                the loss is, into `step.metrics`, and `log` writes them.
        """
        parts = self._parts
        self._order.advance(Call.BACKWARD, then=Call.NEXT_MICRO_BATCH)
        parts.profiler.enter("backward")
        count = None if tokens is None else token_count(tokens)
        results = results_of(loss, count, {} if metrics is None else metrics)
        assert self._micro_batch is not None
        self._computed[self._micro_batch] = results
        # The backward pass waits for other ranks, so its time does not show a straggler.
        with parts.stragglers.paused(), parts.faults.in_backward(self.number, loss):
            parts.audit.backward(loss, count)
        heartbeat.tick()
        parts.faults.reach("backward", self.number)

    def synchronize(self) -> Self:
        """Agree with the other ranks on the loss and the gradient norm, and on what to do next.

        Change no weight before this call, as the last step's snapshot may still be reading them.
        It returns this step.
        """
        parts, stream = self._parts, self._parts.stream
        self._order.check(Call.SYNCHRONIZE)
        parts.profiler.enter("synchronize")
        parts.stragglers.pause()

        parts.audit.check_step(self.number)
        save_votes = parts.checkpointer.fence(self.number)  # waits for that snapshot's copy
        squares = Squares.of_gradients(gradients_of(parts.model.parameters), parts.group)
        times = parts.stragglers.end_step()
        # Clocks and signals differ between ranks, and a rank that stopped or saved by itself would
        # hang the others. So each only votes, and all act on the outcome.
        ours = bool(parts.stop_request), self._is_short_of_time(), parts.optimizers.depend_on_size
        results, votes = parts.exchange.exchange(
            self._computed, self._plan(), *ours, *save_votes, counts=[squares.sums, times]
        )
        wants_stop, is_short_of_time, depends_on_size, *parts.votes.saves = votes
        parts.votes.wants_stop = wants_stop
        parts.votes.stop = wants_stop and (
            is_short_of_time or not parts.audit.delays_stop(self.number)
        )
        parts.votes.depends_on_size |= depends_on_size
        parts.stragglers.compare(self.number, times)
        norm = squares.norm()

        means = StepMeans.of(results)
        if means.tokens:
            # So far the gradient is a sum over the tokens, as no rank knew how many there are.
            foreach.multiply_(self._gradient_shards(), 1 / means.tokens)
            norm /= means.tokens
        elif means.tokens == 0:
            parts.warn(f"step {self.number} counts no token, so its loss and its gradient are 0")

        # These checks come before the update, so that a NaN never reaches a checkpoint.
        found = fingerprint(means.loss, norm)
        parts.repeats.compare(self.number, found, parts.votes.depends_on_size)
        is_spike = parts.guard.rejects(self.number, means.losses, means.loss, norm, self._size)
        self._outcome = _Outcome(means, norm, is_spike)
        self._order.advance(Call.SYNCHRONIZE, then=Call.ROLL_BACK if is_spike else Call.LOG)
        if not is_spike:
            parts.repeats.accept(self.number, found, wants_stop)
            stream.position = stream.after(stream.position, self._count * self._size)
            seed_all(parts.seed, "update", self.number)
            parts.optimizers.note_gradients()
            parts.profiler.enter("update")
        return self

    def _is_short_of_time(self) -> bool:
        """Whether this rank's node is leaving, and cannot wait for one more step."""
        seconds = time.monotonic() - self._began
        return self._parts.stop_request.leaving and _STEPS_IN_GRACE * seconds > self._parts.grace_s

    @property
    def loss(self) -> float:
        """The mean of all the micro-batches' losses, weighted by their `tokens` if given."""
        return self._synchronized("step.loss").means.loss

    @property
    def tokens(self) -> int | None:
        """The sum of all the micro-batches' `tokens`, or None if `backward` was given none."""
        return self._synchronized("step.tokens").means.tokens

    @property
    def metrics(self) -> dict[str, Tensor]:
        """The mean of each metric that `backward` was given, in fp32 on this rank's device."""
        means = self._synchronized("step.metrics").means.metrics
        on = self._parts.group.device
        return {name: device.to_device(mean.float(), on) for name, mean in means.items()}

    @property
    def grad_norm(self) -> float:
        """The norm of the whole gradient, before clipping."""
        return self._synchronized("step.grad_norm").grad_norm

    @property
    def is_spike(self) -> bool:
        """Whether to leave out the update, and return `session.roll_back()`."""
        return self._synchronized("step.is_spike").is_spike

    @property
    def stop_requested(self) -> bool:
        """Whether to return `session.save_and_stop()`, after `session.checkpoint()`."""
        self._synchronized("step.stop_requested")
        return self._parts.must_stop()

    def clip(self, max_norm: float) -> None:
        """Scale the gradients down to a norm of `max_norm`, the same on any number of ranks."""
        self._order.check(Call.LOG, made="step.clip()")
        if not max_norm > 0:
            raise InputError(f"step.clip() needs a norm above 0, not {max_norm}")
        if self._parts.optimizers.gradients_have_changed():
            raise InputError(
                "step.clip() uses step.grad_norm, but the loop has changed the gradients since "
                "that was measured, as a GradScaler does. Call step.clip() before any such change"
            )
        clip_(self._gradient_shards(), self.grad_norm, max_norm)
        self._parts.optimizers.note_gradients()

    def log(self, **metrics: Any) -> None:
        """Log the standard metrics, `step.metrics`, and rank 0's `metrics`, after the update."""
        parts = self._parts
        self._order.advance(Call.LOG, then=Call.CHECKPOINT)
        parts.profiler.enter("log")
        parts.optimizers.check_state_exists()
        parts.faults.reach("update", self.number)
        row = parts.metrics.row(
            step=self.number,
            means=self._synchronized("step.log()").means,
            grad_norm=self.grad_norm,
            samples=self._count * self._size,
            stall_s=parts.checkpointer.stalled(),
            own=metrics,
        )
        parts.complete(row)

    def _plan(self) -> SumPlan:
        return self._parts.model.gradients.plan(self._count)

    def _gradient_shards(self) -> list[Tensor]:
        return [sharding.local_rows(g) for g in gradients_of(self._parts.model.parameters)]

    def _synchronized(self, name: str) -> _Outcome:
        if self._outcome is None:
            raise InputError(f"{name} is not known yet: {Call.SYNCHRONIZE} must come first")
        return self._outcome
