"""`Session`: what a training loop calls. The calls within a step are in `ft/session/step.py`.

    session.shard(model, blocks, init=fill)
    session.restore({"model": model, "optim": optimizer})
    for step in session.steps(1000):
        for _ in step.micro_batches(5):
            step.backward(loss)
        step.synchronize()
        if step.is_spike:
            return session.roll_back()
        optimizer.step()
        step.log()
        session.checkpoint()
        if step.stop_requested:
            return session.save_and_stop()
    return session.finish()

Every rank makes these calls, in this order. Behind them are the heartbeat for the watchdog, the
votes by which the ranks act together, the run's events, and the points where tests inject faults.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ft.base import credentials
from ft.base.call_order import Call, CallOrder
from ft.base.cursor import Cursor
from ft.base.errors import Exit, InputError
from ft.checkpoint.checkpointer import Checkpointer
from ft.checkpoint.parts import Parts, parts_of
from ft.checkpoint.restore import Checkpoint
from ft.checkpoint.staging import NotFiniteError
from ft.guard import not_finite
from ft.guard.audit import Audit, AuditFailed
from ft.guard.guard import Guard
from ft.guard.straggler import Stragglers
from ft.launcher.local.worker import torchrun_rank
from ft.optim.stock import StockOptimizers
from ft.parallel import compile_cache, device, model_checks, sharding
from ft.parallel.gradients import Gradients
from ft.parallel.results import ResultExchange
from ft.parallel.rng import seed_all
from ft.records.claims import Progress
from ft.session.metrics import StepMetrics
from ft.session.profiler import StepProfiler
from ft.session.rank import Rank
from ft.session.step import Step, StepParts, Votes
from ft.watchdog import heartbeat

_STEPS_TO_SETTLE = 2  # the second step is the first whose passes run beside the optimizer's state


class Session:
    """One call of the training function on one rank: from a restore to a rollback, stop or finish.

    `ft.run` makes it.

    Attributes:
        group: The ranks. It has `rank`, `size` and `device`.
        run: The run's folder.
        step: The last completed step. At first it is the step that will be restored, or 0.
        settings: The settings in force for the coming steps. They can be older than this launch's,
            because steps that are repeated must use the settings that they had the first time.
        decision_log: The run's recorded decisions.
    """

    # Set by `shard`:
    _model: nn.Module
    _parameters: list[nn.Parameter]
    _gradients: Gradients
    _stragglers: Stragglers
    # Set by `restore`:
    _stream: Cursor
    _optimizers: StockOptimizers
    _guard: Guard
    _audit: Audit
    _checkpointer: Checkpointer
    # Set by `steps`:
    _metrics: StepMetrics

    def __init__(self, rank: Rank, found: Checkpoint, is_stopping: bool) -> None:
        self.group = rank.group
        self.run = rank.run
        self.step = found.step
        self.decision_log = rank.generation.history
        self.settings = self.decision_log.settings(rank.first_settings, found.step + 1)
        for name, value in rank.spec.settings.items():  # the records lack a URL's credentials
            if credentials.hide(value) == credentials.hide(self.settings[name]):
                self.settings[name] = value

        self._rank = rank
        self._spec = rank.spec
        self._faults = rank.faults
        self._found = found
        self._votes = Votes(stop=is_stopping)
        self._order = CallOrder()
        self._cleanup = contextlib.ExitStack()
        self._profiler = StepProfiler(rank.spec.profile, rank.group, rank.run)
        self._last_step: int | None = None
        self._evaluations = ResultExchange(
            rank.group, "batch", "session.evaluate() needs results of one shape"
        )
        self._outcome: Exit | None = None
        self._parallel = dataclasses.replace(rank.spec.parallel, **self._settings_of("parallel."))

    @classmethod
    def open(cls, rank: Rank, found: Checkpoint) -> "Session":
        """Record what this launch changes, and return a session that goes on from `found`."""
        return cls(rank, found, is_stopping=rank.resume_from(found))

    def call(self, train: Callable[["Session"], object]) -> Exit:
        """Run the training function, and return how it ended the session. `ft.run` calls this."""
        torch.set_num_threads(self.settings["train.threads"])
        seed_all(self._spec.seed, "build")  # for a model that draws its own initial weights
        try:
            with self._cleanup:
                self._call_and_record_failure(train)
        except AuditFailed:
            self._profiler.stop()
            self._checkpointer.abandon()
            # Only our own launcher can start new processes, and replace a node.
            return Exit.REGROUP if torchrun_rank() is None else Exit.CALL_AGAIN
        self._order.check(Call.RETURN)
        assert self._outcome is not None
        return self._outcome

    def _call_and_record_failure(self, train: Callable[["Session"], object]) -> None:
        try:
            train(self)
        except NotFiniteError as error:
            not_finite.leave_marker(self.run, error.step)
            raise

    # Before the loop

    def shard(
        self,
        model: nn.Module,
        blocks: Iterable[nn.Module] = (),
        init: sharding.Initialiser | None = None,
        activations: int = 0,
    ) -> None:
        """Shard the model over the ranks, in place. Make the optimizer after this.

        Args:
            model: A model with fp32 weights. Build it on the meta device and give `init`, so that
                no rank ever holds all of it. A model that already has weights keeps them.
            blocks: The modules to gather, compile and recompute one at a time, such as the layers.
            init: `init(name, tensor)` fills one whole tensor of the meta device, in place. On a
                resume it is not called for the weights, which have no values until `restore`.
            activations: About how many values a micro-batch keeps for its backward pass. It only
                guides `activation_checkpointing="auto"`.
        """
        self._order.advance(Call.SHARD, then=Call.RESTORE)
        model_checks.check_before_sharding(model, has_init=init is not None, group=self.group)
        unfilled = {name for name, tensor in sharding.named_tensors(model) if tensor.is_meta}
        if self.step > 0:  # the checkpoint will fill the parameters, but it may lack some buffers
            unfilled -= {name for name, _ in model.named_parameters()}

        sharding.shard(model, blocks, self._parallel, self.group, activations)
        if init:
            tensors = [(name, t) for name, t in sharding.named_tensors(model) if name in unfilled]
            sharding.initialise(tensors, init, self._spec.seed)
        # `init` has run only at step 0. From here on, a resumed run must draw the same numbers.
        seed_all(self._spec.seed, "sharded")
        self._model = model
        self._parameters = list(model.parameters())
        self._gradients = Gradients(model, self._parallel, self.group, self._warn)
        self._stragglers = Stragglers(self._spec.watchdog, model, self.group, self.run)

    def restore(
        self,
        state: Mapping[str, Any],
        stream: Cursor | None = None,
        optional: Collection[str] = (),
    ) -> None:
        """Load the newest checkpoint into `state`, and save `state` from now on.

        At step 0 there is nothing to load, and `state` keeps its values.

        Args:
            state: Everything that changes as the run trains, by name. Each part is the model, an
                optimizer, a dict, or any object with `state_dict` and `load_state_dict`.
            stream: A `data.Stream`, whose position the session then advances and saves. Without
                one, use `step.position` to choose the data.
            optional: The names of parts that an older checkpoint may lack. They hold no tensors.
        """
        self._order.advance(Call.RESTORE, then=Call.STEPS)
        spec, generation = self._spec, self._rank.generation
        self._stream = stream or Cursor()
        self._stream.leave_out(self.decision_log.ranges("skip"))
        self._optimizers = StockOptimizers(state, self._model, self._warn)
        bits_depend_on_size = self._parallel.reduce == "native" or self._optimizers.depend_on_size
        self._guard = Guard(
            spec.spike,
            self._stream,
            generation,
            self.group,
            self._faults,
            self.step,
            bits_depend_on_size,
            spec.checkpoint,
            lambda: self._audit.trusted_step,
        )

        own_parts: Parts = {"stream": self._stream, "detector": self._guard.detector}
        parts = parts_of({**state, **self._optimizers.parts}, own_parts, self._model)
        self._load(parts, optional)
        audit = self._audit = Audit(
            spec.audit,
            spec.checkpoint,
            spec.launch.max_node_failures,
            spec.launch.timeout,
            lambda step: self._checkpointer.discard_after(step),
            parts,
            self._gradients,
            generation,
            self.group,
            self._rank.stacks,
            self._faults,
            self.step,
        )
        self._checkpointer = Checkpointer(
            self._guard.saving(spec.checkpoint),
            parts,
            self._found,
            generation,
            self.group,
            self._faults,
            lambda: audit.trusted_step,
        )
        self._cleanup.enter_context(self._optimizers.watching(self._order))

    def _load(self, parts: Parts, optional: Collection[str]) -> None:
        if self.step > 0:
            self._found.load(parts, self.group, optional=["detector", *optional])
            self._log_event("restore", step=self.step, source=self._found.source)
        elif self.group.rank == 0:
            parameters = sum(parameter.numel() for parameter in self._parameters)
            init_from = self.run.environment().get("init_from")
            self._log_event("initialise", step=0, parameters=parameters, init_from=init_from)

    # In the loop

    def steps(self, last: int, flops_per_token: int | None = None) -> Iterator["Step"]:
        """Yield the steps that remain, up to number `last`. Follow the loop with `finish`.

        The loop ends early where a recorded change of settings takes effect, and at once if the
        job is stopping. `finish` then does what is needed.

        Args:
            last: The run's last step. Steps are counted from 1.
            flops_per_token: The cost of a token of the `stream`, for the metric `mfu`.
        """
        self._order.advance(Call.STEPS, then=Call.NEXT_STEP)
        # A recorded change of settings shows that the run got that far, even if we restored less.
        reached = self.decision_log.unchanged_until(self.step + 1) or self.step
        if last < reached:
            raise InputError(
                f"the loop ends at step {last}, but {self.run.path} is at step {reached}. "
                "Raise the number in session.steps"
            )
        self._last_step = last
        self._metrics = StepMetrics(self.group, self._stream, last, flops_per_token)

        compile_cache.check_settings()
        self._audit.begin(self.step, last)
        parts = self._step_parts()
        numbers = self._step_numbers(last)
        for number in numbers:
            self._order.advance(Call.NEXT_STEP, then=Call.MICRO_BATCHES)
            if number == numbers.start + _STEPS_TO_SETTLE:
                heartbeat.current.leaves_room = device.has_room_for_standby(self.group.device)
                heartbeat.current.is_settled = True
            self._begin_step(number, is_first=number == numbers.start)
            yield Step(parts, number)
        self._order.advance(Call.NEXT_STEP, then=Call.FINISH)
        self._audit.check_end(self.step)
        self._profiler.stop()

    def _step_parts(self) -> StepParts:
        advice = (
            "Give step.backward() the same metrics for every micro-batch of a step, and `tokens` "
            "for all of them or for none"
        )
        return StepParts(
            seed=self._spec.seed,
            group=self.group,
            order=self._order,
            stream=self._stream,
            parameters=self._parameters,
            optimizers=self._optimizers,
            exchange=ResultExchange(self.group, "micro-batch", advice),
            audit=self._audit,
            guard=self._guard,
            stragglers=self._stragglers,
            checkpointer=self._checkpointer,
            stop_request=self._rank.stop_request,
            votes=self._votes,
            must_stop=lambda: self._must_stop,
            metrics=self._metrics,
            profiler=self._profiler,
            warn=self._warn,
            complete=self._complete_step,
            faults=self._faults,
        )

    def _step_numbers(self, last: int) -> range:
        if self._votes.stop:
            return range(0)
        until = self.decision_log.unchanged_until(self.step + 1) or last
        return range(self.step + 1, until + 1)

    def _begin_step(self, number: int, is_first: bool) -> None:
        heartbeat.enter("compile" if is_first else "step", number)
        heartbeat.current.compiling = is_first and self._parallel.compiles(self.group.device)
        self._profiler.begin_step(number)
        self._metrics.begin_step()
        self._stragglers.begin_step()
        self._faults.reach("forward", number, self._model)
        seed_all(self._spec.seed, "step", number)

    def _complete_step(self, row: dict[str, Any]) -> None:
        if not self._rank.has_begun and self.group.rank == 0:
            self._rank.generation.note(Progress.note_step)
        self._rank.has_begun = True
        self.step = row["step"]
        self._log_metrics(row)

    def checkpoint(self) -> None:
        """Start the saves that are due, without waiting for them. Call it after every step."""
        next_call = Call.SAVE_AND_STOP if self._must_stop else Call.NEXT_STEP
        self._order.advance(Call.CHECKPOINT, then=next_call)
        self._profiler.enter("checkpoint")
        self._audit.watch_state(self.step)
        self._checkpointer.save(self.step, self._votes.saves)

    def evaluate(self, batches: int, loss_of: Callable[[int], Tensor]) -> list[Any]:
        """Compute `loss_of(number)` for each of `batches` batches, shared among the ranks.

        Every rank gets all the losses, in order. The model is in evaluation mode meanwhile, and
        training is not affected. Call it after the update, or after the loop.

        A scalar comes back as a float, and a vector as a list. With masked targets, let `loss_of`
        return the sum of the losses and the count of tokens, as a vector of two.
        """
        self._order.check_between_steps("session.evaluate()")
        if batches < 1:
            raise InputError(f"session.evaluate() needs at least one batch, not {batches}")
        self._profiler.enter("evaluation")
        computed = {}
        with heartbeat.during("evaluation"), self._metrics.evaluating():
            with self._audit.watching_state(), sharding.inference(self._model):
                for number in self.group.share(batches):
                    heartbeat.tick()
                    seed_all(self._spec.seed, "eval", number)
                    computed[number] = {"a result": loss_of(number)}
            results, _ = self._evaluations.exchange(computed, batches)
        seed_all(self._spec.seed, "evaluated", self.step)  # each rank has used other seeds
        return results["a result"].tolist()

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy a CPU tensor to this rank's device, without making the GPU wait for the host."""
        return device.to_device(tensor, self.group.device)

    # Ending the session. The training function must return what these return.

    def roll_back(self) -> Exit:
        """After a spike, give up the present state. The next call restores an earlier one."""
        self._order.advance(Call.ROLL_BACK, then=Call.RETURN)
        self._profiler.stop()
        self._checkpointer.abandon()
        return self._end(Exit.CALL_AGAIN)

    def save_and_stop(self) -> Exit:
        """Save this step where the next launch or the next group of ranks will find it."""
        self._order.advance(Call.SAVE_AND_STOP, then=Call.RETURN)
        self._profiler.stop()
        return self._halt()

    def finish(self) -> Exit:
        """Save the last step to storage, and log its digest. Call it when the loop has ended."""
        self._order.advance(Call.FINISH, then=Call.RETURN)
        if self._must_stop:
            return self._halt()
        self._checkpointer.finish(self.step)
        if not self.is_complete:  # other settings hold from the next step on
            return self._end(Exit.CALL_AGAIN)
        heartbeat.enter("finish")
        digest = self._checkpointer.digest_together(self.step)
        self.group.lead(lambda: self._log_finish(digest))
        return self._end(Exit.FINISHED)

    @property
    def is_complete(self) -> bool:
        """Whether the run has made its very last step, so that `finish` will end it."""
        if self.step != self._last_step:
            return False
        return credentials.hide(self.settings) == credentials.hide(self._rank.wanted_settings)

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """A context for work between the loop and `finish`, such as sampling from the model.

        It first saves the last step to storage, so a failure in that work cannot lose any training.
        """
        self._order.check(Call.FINISH)
        self._checkpointer.store(self.step)
        heartbeat.enter("finish")
        with sharding.inference(self._model):
            yield

    @property
    def _must_stop(self) -> bool:
        """A request to stop that comes at the last step is ignored, as finishing saves it too."""
        return self._votes.stop and not self.is_complete

    def _halt(self) -> Exit:
        return self._end(self._checkpointer.halt(self.step, self._rank.stop_request.leaving))

    def _end(self, outcome: Exit) -> Exit:
        self._outcome = outcome
        return outcome

    def _log_finish(self, digest: str) -> None:
        self._rank.generation.note(lambda progress: progress.note_finish(self.step, digest))
        self._log_event("finish", step=self.step, digest=digest)

    def _log_metrics(self, row: dict[str, Any]) -> None:
        if self.group.rank == 0:
            # A rank that was frozen, and has been replaced, ends here. If it is replaced just after
            # this check, readers drop its row, which has an old generation.
            self._rank.generation.check()
            self.run.log_metrics(**row)

    def _log_event(self, event: str, **fields: Any) -> None:
        if self.group.rank == 0:
            self.run.log_event(event, **fields)

    def _warn(self, message: str) -> None:
        self._log_event("warning", message=message)

    def _settings_of(self, prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in self.settings.items() if k.startswith(prefix)}
