"""Draws a trial's faults and their steps. The same seed and settings give the same schedule."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ft.base.errors import InputError
from ft.chaos.faults import AFTER_SDC, KINDS
from ft.chaos.settings import Need, TrialSettings
from ft.guard import detector

# Steps before the first fault. A node that starts late may need one of them to join, and the
# watchdog learns its timeouts from them.
WARM_UP_STEPS = 3
RECOVERY_STEPS = 2  # steps after each fault, which show that the job has recovered
# The spike detector notices bad data only after it has learned the usual loss.
_FIRST_STEP_FOR_BAD_DATA = detector.WARM_UP + 10
_SHARE_OF_MIXED_SDC = 0.75


class DoesNotFit(InputError):
    """The run is too short for the faults, or the chosen kinds cannot happen so many times."""


@dataclass(frozen=True)
class ScheduledFault:
    kind: str
    step: int  # the injection begins while the ranks wait before this step
    seed: int  # for the fault's own choices, such as its rank, its phase or the byte to damage
    meets_next: bool = False  # an `sdc` that is still at work when the next fault comes

    @property
    def needs_bad_data(self) -> bool:
        return Need.BAD_DATA in KINDS[self.kind].needs


@dataclass(frozen=True)
class Schedule:
    faults: list[ScheduledFault]
    steps: int  # the length of the run


def possible_kinds(settings: TrialSettings) -> list[str]:
    """Return the kinds of fault that can happen with these settings, in a long enough run."""
    return [name for name, kind in KINDS.items() if not settings.lacks(kind.needs)]


def steps_needed(kind: str, settings: TrialSettings) -> int:
    """Return how many steps the schedule reserves for one fault and the recovery from it."""
    interval = max(settings.memory_every, settings.disk_every)
    until_audit = settings.audit_every if Need.AUDITS in KINDS[kind].needs else 0
    return KINDS[kind].steps + KINDS[kind].saves * interval + until_audit + RECOVERY_STEPS


def draw(
    settings: TrialSettings,
    seed: int,
    count: int,
    steps: int | None = None,
    kinds: Sequence[str] = (),
) -> Schedule:
    """Draw a schedule of `count` faults.

    Args:
        settings: The job's settings, which decide what kinds of fault can happen.
        seed: The seed of all random choices.
        count: The number of faults.
        steps: The length of the run. If None, the run is as long as the faults need.
        kinds: The kinds to draw from. If empty, all kinds that can happen.
    """
    possible = possible_kinds(settings)
    for kind in kinds:
        if kind not in possible:
            raise InputError(f"{kind} cannot happen with these settings")

    rng = random.Random(seed)
    builder = _ScheduleBuilder(settings, rng, count, steps, kinds)
    while len(builder.faults) < count:
        builder.add_fault()
    if not steps:
        return Schedule(builder.faults, builder.next_free_step + RECOVERY_STEPS)

    # The faults are packed at the start of the run. Spread them over its whole length.
    spare_steps = steps - builder.next_free_step
    delays = sorted(rng.randint(0, spare_steps) for _ in builder.faults)
    faults = []
    for index, fault in enumerate(builder.faults):
        if fault.meets_next:
            delays[index] = delays[index + 1]
        faults.append(replace(fault, step=fault.step + delays[index]))
    return Schedule(faults, steps)


class _ScheduleBuilder:
    """Places faults one after another, and tracks how many nodes the job has after each.

    Kinds are taken from a shuffled queue, which is refilled only when no kind in it fits. So each
    kind comes about as often as any other.
    """

    def __init__(
        self,
        settings: TrialSettings,
        rng: random.Random,
        count: int,
        steps: int | None,
        kinds: Sequence[str],
    ) -> None:
        self.faults: list[ScheduledFault] = []
        self.next_free_step = settings.first_step + WARM_UP_STEPS + 1
        self._settings = settings
        self._rng = rng
        self._count = count
        self._steps = steps
        self._user_chose_kinds = bool(kinds)
        self._kinds = list(kinds) or possible_kinds(settings)
        self._queue: list[str] = []
        self._nodes = settings.first_nodes
        # The steps to keep free for each fault that is still to be placed. A plain kill always
        # can happen, so there must be room for one even if some kinds are shorter.
        shortest = min(steps_needed(kind, settings) for kind in self._kinds)
        self._reserve_per_fault = max(shortest, steps_needed("kill-forward", settings))

    def add_fault(self) -> None:
        kind = self._choose_kind()
        self._place(kind, self._start_step(kind))
        if kind == "sdc" and len(self.faults) < self._count:
            self._mix_with_next()

    def _place(self, kind: str, step: int) -> None:
        if kind in self._queue:
            self._queue.remove(kind)
        self.faults.append(ScheduledFault(kind, step, self._rng.getrandbits(32)))
        self.next_free_step = max(self.next_free_step, step + steps_needed(kind, self._settings))
        # The trial replaces a lost node if the job would have too few.
        self._nodes = max(self._nodes + KINDS[kind].node_change, self._settings.min_nodes)

    def _mix_with_next(self) -> None:
        """Mostly, let a kill or a stop follow an `sdc`, at any step up to the next audit."""
        kinds = [kind for kind in self._kinds if kind in AFTER_SDC and self._fits(kind)]
        # If the batch follows the ranks, a restart may change the steps, and none can be compared.
        if kinds and self._settings.fixed_batch and self._rng.random() < _SHARE_OF_MIXED_SDC:
            sdc = self.faults[-1] = replace(self.faults[-1], meets_next=True)
            before_audit = -sdc.step % self._settings.audit_every
            delay = self._rng.randint(1, max(before_audit, 1))
            self._place(self._rng.choice(kinds), sdc.step + delay)

    def _choose_kind(self) -> str:
        if not any(self._fits(kind) for kind in self._queue):
            shuffled = self._rng.sample(self._kinds, len(self._kinds))
            self._queue += [kind for kind in shuffled if kind not in self._queue]

        candidates = list(self._queue)
        # Most faults need two nodes, so a job of one node soon gets a second.
        if self._nodes == 1 and (self._user_chose_kinds or self._rng.random() < 0.5):
            candidates.insert(0, "join-node")
        # These fill in when no wanted kind fits. For example, `lose-node` makes room for a join.
        if self.faults:
            candidates += ["lose-node", "kill-forward"]

        for kind in candidates:
            if self._fits(kind):
                return kind
        limit = f"train.steps={self._steps}" if self._steps else "one trial with these settings"
        raise DoesNotFit(f"{self._count} such faults do not fit into {limit}")

    def _start_step(self, kind: str) -> int:
        if Need.BAD_DATA in KINDS[kind].needs:
            return max(self.next_free_step, _FIRST_STEP_FOR_BAD_DATA)
        return self.next_free_step

    def _fits(self, kind: str) -> bool:
        """Return whether this kind can come next, and leaves enough steps for the later faults."""
        needs = KINDS[kind].needs
        if needs not in self._settings.provides(self._nodes):
            return False
        later_faults = self._count - len(self.faults) - 1
        if Need.BAD_DATA in needs:
            # Bad data is placed in the data before the run starts. A rollback skips data, so a
            # second stretch of bad data would come before its scheduled step.
            if any(fault.needs_bad_data for fault in self.faults):
                return False
            # If the batch shrinks with the ranks, the bad data comes late, and could overlap
            # with a later fault.
            if later_faults and not self._settings.fixed_batch:
                return False
        if not self._steps:
            return True
        end_step = self._start_step(kind) + steps_needed(kind, self._settings)
        return end_step + later_faults * self._reserve_per_fault <= self._steps
