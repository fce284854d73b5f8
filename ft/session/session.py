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
from torch.utils.data import DataLoader

from ft.base.call_order import Call, CallOrder
from ft.base.cursor import Cursor
from ft.base.errors import Exit, InputError
from ft.checkpoint.checkpointer import Checkpointer
from ft.checkpoint.format.values import decode
from ft.checkpoint.parts import Parts, parts_of
from ft.checkpoint.restore import Checkpoint
from ft.checkpoint.staging import NotFiniteError
from ft.guard import not_finite
from ft.guard.audit import Audit, AuditFailed
from ft.guard.first_times import layout_of
from ft.guard.guard import Guard
from ft.guard.repeats import FIRST_REHEARSAL, CallAgain, Repeats
from ft.guard.straggler import Stragglers
from ft.guard.unsaved import UnsavedCopies
from ft.launcher.local.worker import torchrun_rank
from ft.optim import changes, companions
from ft.optim.stock import StockOptimizers
from ft.parallel import compile_cache, device, model_checks, sharding
from ft.parallel.results import ResultExchange
from ft.parallel.rng import seed_all
from ft.parallel.sum_plan import SumPlan
from ft.records.claims import Progress
from ft.session.batches import Batches, MicroBatch
from ft.session.metrics import StepMetrics
from ft.session.profiler import StepProfiler
from ft.session.rank import Rank
from ft.session.sharded_model import Export, ShardedModel
from ft.session.step import Step, StepParts, Votes
from ft.session.stretch import Stretch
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
        changed_settings: The keys that had other values in the step before.
        decision_log: The run's recorded decisions.
    """

    # Set by `shard`:
    _model: ShardedModel
    _stragglers: Stragglers
    # Set by `restore`:
    _state: Mapping[str, Any]
    _parts: Parts  # the loop's state, and ours
    _stream: Cursor
    _optimizers: StockOptimizers
    _guard: Guard
    _audit: Audit
    _repeats: Repeats
    _checkpointer: Checkpointer
    # Set by `steps`:
    _metrics: StepMetrics

    def __init__(self, rank: Rank, found: Checkpoint, is_stopping: bool) -> None:
        self.run = rank.run
        self.step = found.step
        self.decision_log = rank.generation.history
        self._stretch = Stretch(rank, found.step)
        self.settings = self._stretch.settings
        self.changed_settings = self._stretch.changed

        self._rank = rank
        self._spec = rank.spec
        self._faults = rank.faults
        self._found = found
        self._rehearsal = rank.rehearsal
        rank.rehearsal = None
        self._order = CallOrder()
        self._cleanup = contextlib.ExitStack()
        self._profiler = StepProfiler(rank.spec.profile, rank.group, rank.run)
        self._last_step: int | None = None
        self._current_step: Step | None = None
        self._batches: dict[DataLoader[Any], Batches] = {}
        self._evaluations = ResultExchange(
            rank.group, "batch", "session.evaluate() needs results of one shape"
        )
        self._outcome: Exit | None = None
        self._parallel = dataclasses.replace(rank.spec.parallel, **self._settings_of("parallel."))
        if self._parallel.reduce == "ordered":  # the replicas are then no decision
            self._parallel.replicas = rank.spec.parallel.replicas
        self.group = rank.group_for(self._parallel)
        self._votes = Votes(stop=is_stopping, depends_on_size=self._parallel.reduce == "native")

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
        except CallAgain as request:
            self._abandon()
            self._rank.rehearsal = request.rehearsal
            return Exit.CALL_AGAIN
        except AuditFailed:
            self._abandon()
            self._rank.is_restarting = True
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
        except Exception as error:
            if self._current_step:
                self._audit.explain(error)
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
        self._model = ShardedModel(model, self._parallel, self.group, self._warn)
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
        self._state = state
        saved_changes = decode(self._found.value(changes.VALUE, {}))
        parameter_changes = changes.ParameterChanges(self._model.module, saved_changes)
        self._optimizers = StockOptimizers(
            state, self._model.module, saved_changes.get("optimizers", {}), self.group, self._warn
        )
        parameter_changes.optimizers = self._optimizers.parts
        self._guard = Guard(
            spec.spike,
            self._stream,
            generation,
            self.group,
            self._faults,
            self.step,
            self._describe_setup,
            spec.checkpoint,
            lambda: self._audit.trusted_step,
        )

        own_parts: Parts = {"stream": self._stream, "detector": self._guard.detector}
        parts = parts_of({**state, **self._optimizers.parts}, own_parts, self._model.module)
        parts = self._parts = {**parts, changes.PART: parameter_changes}
        self._load(parts, ["detector", changes.PART, *optional])
        audit = self._audit = Audit(
            spec.audit,
            spec.checkpoint,
            spec.launch.max_node_failures,
            spec.launch.timeout,
            lambda step: self._checkpointer.discard_after(step),
            parts,
            self._model.gradients,
            generation,
            self.group,
            self._rank.stacks,
            self._faults,
            self.step,
        )
        self._repeats = Repeats(
            audit, self._rank.setup, generation, self.group, self._found, self._rehearsal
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
            self._found.load(parts, self.group, optional)
            if not self._rehearsal:
                self._log_event("restore", step=self.step, source=self._found.source)
        elif self.group.rank == 0:
            parameters = sum(parameter.numel() for parameter in self._model.parameters)
            init_from = self.run.environment().get("init_from")
            self._log_event("initialise", step=0, parameters=parameters, init_from=init_from)

    def _describe_setup(self) -> str:
        layout = layout_of(self.group) if self._votes.depends_on_size else "any layout"
        return f"{self._rank.setup.digest} on {layout}"

    def batches(self, loader: DataLoader[Any]) -> Batches:
        """Return a map-style `DataLoader`'s batches, to be read by `at(step.position)`.

        They keep the loader's data set, batch size, sampler, `collate_fn` and workers. The order
        and any random transforms follow from the run's seed. One loader always gives one result.
        """
        if loader not in self._batches:
            batches = Batches(loader, self._spec.seed, self.group, self._current_micro_batch)
            self._batches[loader] = self._cleanup.enter_context(contextlib.closing(batches))
        return self._batches[loader]

    def _current_micro_batch(self) -> MicroBatch | None:
        return self._current_step.current_micro_batch() if self._current_step else None

    # In the loop

    def steps(self, last: int, flops_per_token: int | None = None) -> Iterator["Step"]:
        """Yield the steps that remain, up to number `last`. Follow the loop with `finish`.

        The loop ends early where a change of settings takes effect, and at once if the
        job is stopping. `finish` then does what is needed.

        Args:
            last: The run's last step. Steps are counted from 1.
            flops_per_token: The cost of a token of the `stream`, for the metric `mfu`.
        """
        self._order.advance(Call.STEPS, then=Call.NEXT_STEP)
        self._stretch.begin(last, reached=self._found.passed_over or self.step)
        self._last_step = last
        self._metrics = StepMetrics(self.group, self._stream, last, flops_per_token)

        compile_cache.check_settings()
        self._check_companions()
        numbers = self._step_numbers(last)
        self._repeats.begin(
            numbers,
            not_before=self._profiler.end_if_begun_by(FIRST_REHEARSAL),
            find_copies=lambda: UnsavedCopies(self._parts, self._model.parameters),
        )
        self._audit.begin(self.step, min(last, self._spec.stop_at or last))
        parts = self._step_parts()
        for number in numbers:
            self._order.advance(Call.NEXT_STEP, then=Call.MICRO_BATCHES)
            if number == numbers.start + _STEPS_TO_SETTLE:
                heartbeat.current.leaves_room = device.has_room_for_standby(self.group.device)
                heartbeat.current.is_settled = True
            self._begin_step(number, is_first=number == numbers.start)
            self._current_step = Step(parts, number)
            yield self._current_step
        self._order.advance(Call.NEXT_STEP, then=Call.FINISH)
        self._model.check_not_replaced()
        self._audit.check_end(self.step)
        self._profiler.stop()
        if self.is_complete:
            heartbeat.enter("finish", self.step)

    def _check_companions(self) -> None:
        found = companions.Companions()
        found.refuse_unusable()
        for batches in self._batches.values():
            batches.check_not_in(self._state)
        if self._audit.is_on and (problem := found.unsaved_scheduler(self._state)):
            if self.step > 0:
                problem += ". This run's checkpoints lack it: with `optional`, it begins anew here"
            if self._spec.audit.strict:
                raise InputError(problem)
            self._warn(problem)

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
            model=self._model,
            optimizers=self._optimizers,
            exchange=ResultExchange(self.group, "micro-batch", advice),
            audit=self._audit,
            repeats=self._repeats,
            guard=self._guard,
            stragglers=self._stragglers,
            checkpointer=self._checkpointer,
            stop_request=self._rank.stop_request,
            grace_s=self._spec.launch.grace,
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
        return self._stretch.steps(last)

    def _begin_step(self, number: int, is_first: bool) -> None:
        heartbeat.enter("compile" if is_first else "step", number)
        heartbeat.current.compiling = is_first and self._parallel.compiles(self.group.device)
        self._model.gradients.follow_freezing()
        if not self._repeats.is_dry_run:
            self._profiler.begin_step(number)
        self._metrics.begin_step()
        self._stragglers.begin_step()
        self._faults.is_gated = not self._repeats.is_dry_run
        self._faults.reach("forward", number, self._model.module)
        seed_all(self._spec.seed, "step", number)

    def _complete_step(self, row: dict[str, Any]) -> None:
        if not self._rank.has_begun and self.group.rank == 0:
            self._rank.generation.note(Progress.note_step)
        self._rank.has_begun = True
        self.step = row["step"]
        if not self._repeats.is_dry_run:
            self._log_metrics(row)

    def checkpoint(self) -> None:
        """Start the saves that are due, without waiting for them. Call it after every step."""
        next_call = Call.SAVE_AND_STOP if self._must_stop else Call.NEXT_STEP
        self._order.advance(Call.CHECKPOINT, then=next_call)
        self._profiler.enter("checkpoint")
        self._audit.watch_state(self.step)
        if self._repeats.is_dry_run:
            return
        if any(self._votes.saves) or self._must_stop:  # a restart would hide a replaced weight
            self._model.check_not_replaced()
        if self._optimizers.have_new_layout():
            self._checkpointer.lay_out_again()
        self._checkpointer.save(self.step, self._votes.saves)
        if not self._votes.wants_stop:
            self._repeats.after_update(self.step, self._checkpointer.hold)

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
        plan = SumPlan(self.group.nodes, batches, sum_group=1)  # the ranks take turns
        with heartbeat.during("evaluation"), self._metrics.evaluating():
            with self._audit.watching_state(), self._model.inference():
                for number in plan.share(self.group.rank):
                    heartbeat.tick()
                    seed_all(self._spec.seed, "eval", number)
                    computed[number] = {"a result": loss_of(number)}
            results, _ = self._evaluations.exchange(computed, plan)
        seed_all(self._spec.seed, "evaluated", self.step)  # each rank has used other seeds
        return results["a result"].tolist()

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy a CPU tensor to this rank's device, without making the GPU wait for the host."""
        return device.to_device(tensor, self.group.device)

    # Ending the session. The training function must return what these return.

    def roll_back(self) -> Exit:
        """After a spike, give up the present state. The next call restores an earlier one."""
        self._order.advance(Call.ROLL_BACK, then=Call.RETURN)
        self._abandon()
        return self._end(Exit.CALL_AGAIN)

    def save_and_stop(self) -> Exit:
        """Save this step where the next launch or the next group of ranks will find it."""
        self._order.advance(Call.SAVE_AND_STOP, then=Call.RETURN)
        self._profiler.stop()
        return self._halt()

    def finish(self, export: Export | None = None) -> Exit:
        """Save the last step to storage, and log its digest. Call it when the loop has ended.

        Args:
            export: Rank 0 calls this once the run is complete, with the whole model's `state_dict`
                on the CPU. For example, it may pass that to `save_pretrained`.
        """
        if export and self.is_complete:
            with self.finishing():
                self._model.export(export)
        self._order.advance(Call.FINISH, then=Call.RETURN)
        if self._must_stop:
            return self._halt()
        self._checkpointer.finish(self.step)
        if self.step == self._spec.stop_at and not self.is_complete:
            self.group.lead(self._log_planned_stop)
            return self._end(Exit.FINISHED)
        if not self.is_complete:  # other settings hold from the next step on
            return self._end(Exit.CALL_AGAIN)
        heartbeat.enter("finish")
        digest = self._checkpointer.digest_together(self.step)
        self.group.lead(lambda: self._log_finish(digest))
        return self._end(Exit.FINISHED)

    @property
    def has_last_settings(self) -> bool:
        """Whether no stage and no recorded change is still to come."""
        return self._stretch.last is None

    @property
    def is_complete(self) -> bool:
        """Whether the run has made its very last step, so that `finish` will end it."""
        return self.step == self._last_step and self._stretch.has_last_decision

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """A context for work between the loop and `finish`, such as sampling from the model.

        It first saves the last step to storage, so a failure in that work cannot lose any training.
        """
        self._order.check(Call.FINISH)
        self._checkpointer.store(self.step)
        with self._model.inference():
            yield

    @property
    def _must_stop(self) -> bool:
        """A request to stop that comes at the last step is ignored, as finishing saves it too."""
        return self._votes.stop and not self.is_complete and self.step != self._spec.stop_at

    def _abandon(self) -> None:
        self._profiler.stop()
        self._checkpointer.abandon()

    def _halt(self) -> Exit:
        # The next workers then know that no failure came first, and go on from this very step.
        if self.step > self._found.step and self.group.rank == 0:
            with contextlib.suppress(OSError):
                self._rank.generation.note(lambda progress: progress.note_halt(self.step))
        request = self._rank.stop_request
        return self._end(self._checkpointer.halt(self.step, request.leaving, request.reason))

    def _end(self, outcome: Exit) -> Exit:
        self._outcome = outcome
        return outcome

    def _log_finish(self, digest: str) -> None:
        self._rank.generation.note(lambda progress: progress.note_finish(self.step, digest))
        self._log_event("finish", step=self.step, digest=digest)

    def _log_planned_stop(self) -> None:
        self._rank.generation.note(lambda progress: progress.note_halt(self.step))
        self._log_event("stop", step=self.step, planned=True, reason="train.stop_at")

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
        if self.group.rank == 0:
            self.run.warn(message)

    def _settings_of(self, prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in self.settings.items() if k.startswith(prefix)}
