"""A run's history: which settings, batch and data hold at each step. Nothing here touches a file.

The training state after a step depends on three things: the config, the data, and the run's
*decisions*. A decision is a deliberate change to the run, such as a new learning rate on resume,
or a range of data that is skipped after a loss spike. It names the step from which it holds. When
steps are made again after a failure, they follow the same decisions.

Each checkpoint lists the decisions that were in force at its step, and can be restored only while
the history gives the same list. So a new decision for step 100 invalidates every checkpoint from
step 100 on, in every tier, and nothing needs to be deleted. That is how a rollback works.

Three rules keep a fault from changing the result:

- What a user chose, or a resize, stays at its step. A later one never takes effect before it.
- A skip that a triage chose falls with the steps that it was chosen on, if those prove corrupt.
  If its spike was real, the run then chooses it again. So it is *settled*, and stays for good,
  before any change after which the run might not: other `spike.*` keys, or other steps up to it.
- A branch follows its parent's decisions until it *leaves* them, once, at a recorded step.
"""

import itertools
import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ft.base.errors import InputError

Settings = dict[str, Any]  # from a dotted key, such as "optim.lr", to its value
Decision = dict[str, Any]  # its `kind`, its `step`, and the fields of that kind

INHERITED = 1  # in a branch, this generation stands for all that the parent did

FIELDS_BY_KIND: dict[str, dict[str, type]] = {
    # The user resumed the run with other settings.
    "settings": {"settings": dict},
    # Under elastic.batch=per_rank, the batch now follows another number of ranks.
    "resize": {"world_size": int, "base": int},
    # A branch drops the settings and resizes that its parent had from this step on.
    "leave": {},
    # The loss spiked. The steps before the spike are run again, to find the cause.
    "triage": {"spike": int, "number": int},
    # A triage has ended, and no data is skipped. Usually it found a hardware error.
    "discard": {"spike": int},
    # The audit of step `failed` found other bits, so the steps from `step` on are made again.
    "audit": {"failed": int, "culprit": object, "gave_up": bool},
    # After a restore of step `restored`, step `failed` gave other bits than the first time. The
    # steps from `step` on are made again, with a rehearsal. If both times were of one launch and
    # one number of ranks, that `launch` is named, and the first time holds up to `sound_until`.
    "mismatch": {"failed": int, "restored": int, "launch": object, "sound_until": int},
    # The state was not finite after step `failed`, so the steps from `step` on are made again.
    "not_finite": {"failed": int},
    # The stream positions from `start` up to, but not including, `end` are left out. If a triage
    # chose that, the row also has the step of the `spike`, and the `rule` that was used.
    "skip": {"start": int, "end": int},
    # The skips so far stay for good.
    "settle": {},
    # These stream positions give noise in place of data: the injected fault `bad_batch`.
    "noise": {"start": int, "end": int},
}
_CHANGES = ("settings", "resize")


@dataclass(frozen=True)
class Wish:
    """What a launch asks of the run.

    Args:
        settings: Its value of each setting that changes the bits.
        named: If given, only these settings are asked for, and the others stay as they are.
        world_size: Its number of ranks, if the batch is to follow that.
        base: The number of ranks that the configured batch is for, if the user has said so.
        spike_rule: Its settings by which a triage chooses a skip.
    """

    settings: Settings
    named: Collection[str] | None = None
    world_size: int | None = None
    base: int | None = None
    spike_rule: Settings | None = None


@dataclass
class History:
    """A run's decisions, and the questions that training, restoring and exporting ask of them.

    Args:
        decisions: The decisions that were made, in their order.
        ignored: The rows of the log that never counted. A rank wrote them after it had been
            replaced, or they belong to a first launch that made no step.
        parent_reached: For a branch, the last step that its parent had made.
    """

    decisions: list[Decision] = field(default_factory=list)
    ignored: list[Decision] = field(default_factory=list)
    parent_reached: int | None = None

    # What holds at a step

    def in_force(self, step: float = math.inf) -> list[Decision]:
        """Return the decisions that apply to the steps up to and including `step`."""
        current: list[Decision] = []
        for new in self.decisions:
            may_fall = _unsettled_skips(current) if new.get("corrupt") else []
            current = [old for old in current if not _cancels(new, old, may_fall)]
            current.append(new)
        return [row for row in current if row["step"] <= step]

    def settings(
        self, first: Settings, step: float = math.inf, planned: Sequence[Decision] = ()
    ) -> Settings:
        """Return the settings for `step`: those of the `first` launch, with the changes since.

        With the `planned` changes of `stages.py`, these are the settings that the step is made
        with. Without them, they are those that a launch asks for.
        """
        settings = dict(first)
        for row in sorted([*planned, *self.in_force()], key=lambda row: row["step"]):
            if row["kind"] == "settings" and row["step"] <= step:
                settings.update(row["settings"])
        return settings

    def resizes(self, step: float = math.inf) -> list[Decision]:
        """Return the `resize` decisions that are in force at `step`, oldest first."""
        return [row for row in self.in_force(step) if row["kind"] == "resize"]

    def ranges(self, kind: str) -> list[tuple[int, int]]:
        """Return the stream positions, as (start, end), of every `skip` or every `noise` decision.

        This takes no step, because a range applies whenever the stream reaches it.
        """
        return [(row["start"], row["end"]) for row in self.in_force() if row["kind"] == kind]

    def unchanged_until(self, step: int) -> int | None:
        """Return the last step with the settings and batch of `step`, or None if they stay."""
        return min((row["step"] - 1 for row in self._changes() if row["step"] > step), default=None)

    def is_valid_checkpoint(self, step: int, decisions: list[Decision], where: object) -> bool:
        """Return whether a checkpoint of `step`, which was made under `decisions`, may be restored.

        If the log has never held one of those decisions, it has lost rows. That is an InputError,
        whose message names the checkpoint by `where`.
        """
        known = self.decisions + self.ignored
        if any(row not in known for row in decisions):
            raise InputError(
                f"{where} depends on a decision that decisions.jsonl lacks. Put it back: "
                + " ".join(map(json.dumps, decisions))
            )
        return decisions == self.in_force(step)

    def open_triage(self) -> Decision | None:
        """Return the `triage` decision that has no outcome yet, if there is one.

        Nothing else is decided during a triage, so an open one is always the last row.
        """
        if self.decisions and self.decisions[-1]["kind"] == "triage":
            return self.decisions[-1]
        return None

    def of_kind(self, kind: str) -> list[Decision]:
        """Return all decisions of one kind, in force or not, oldest first."""
        return [row for row in self.decisions if row["kind"] == kind]

    def breaks(self) -> list[tuple[int, Decision]]:
        """Return each decision after which steps may rightly give other bits, with the first such.

        It either changes those steps, or says that they were not to be trusted.
        """
        return [
            (row.get("sound_until", row["step"] - 1) + 1, row)
            for row in self.in_force()
            if row["kind"] not in ("triage", "discard", "settle") or row.get("corrupt")
        ]

    # What a launch changes

    def may_follow_parent(self) -> bool:
        """Return whether this is a branch that has no settings and no batch of its own yet."""
        own = [row for row in self.decisions if row["generation"] != INHERITED]
        has_left = any(row["kind"] in ("leave", *_CHANGES) for row in own)
        return self.parent_reached is not None and not has_left

    def first_open_step(self, restored: int) -> int:
        """Return the step from which a launch's changes hold, if it has restored that step."""
        made = [] if self.may_follow_parent() else self._changes()
        return max([restored + 1, *(row["step"] for row in made)])

    def next_decision(self, first: Settings, wish: Wish, restored: int) -> Decision | None:
        """Return the next decision that a launch needs, or None once the history has its wish.

        Args:
            first: The settings of the run's first launch.
            wish: What the launch asks for.
            restored: The step that it has restored.
        """
        change = self._next_change(first, wish, restored)
        for skip in _unsettled_skips(self.in_force()):
            is_parents = self.parent_reached is not None and skip["generation"] == INHERITED
            has_other_steps = change and change["step"] <= skip["spike"]
            if is_parents or has_other_steps or skip["rule"] != wish.spike_rule:
                return {"kind": "settle", "step": restored + 1}
        return change

    def _next_change(self, first: Settings, wish: Wish, restored: int) -> Decision | None:
        step = self.first_open_step(restored)
        latest = self.settings(first)
        wanted = self.wanted(first, wish)
        if self.may_follow_parent():
            if wish.named or wanted != latest:
                return {"kind": "leave", "step": step}
            if restored < (self.parent_reached or 0) or self.unchanged_until(step - 1) is not None:
                return None  # it repeats its parent's steps, with their batch, on any ranks

        if wanted != latest:
            # This replaces any settings that were decided for the same step, so it covers them too.
            before = self.settings(first, step - 1)
            changed = {
                key: value
                for key, value in wanted.items()
                if value != before.get(key) or value != latest.get(key)
            }
            return {"kind": "settings", "step": step, "settings": changed}
        resize = (self.resizes() or [{}])[-1]
        if wish.world_size and wish.world_size != resize.get("world_size"):
            base = wish.base or resize.get("base", wish.world_size)
            return {"kind": "resize", "step": step, "world_size": wish.world_size, "base": base}
        return None

    def wanted(self, first: Settings, wish: Wish) -> Settings:
        """Return the settings with which a launch is to end the run."""
        named = wish.settings if wish.named is None else wish.named
        return self.settings(first) | {key: wish.settings[key] for key in named}

    def _changes(self) -> list[Decision]:
        return [row for row in self.in_force() if row["kind"] in _CHANGES]


def _unsettled_skips(in_force: list[Decision]) -> list[Decision]:
    """Return the skips that may still fall. Those of earlier releases have no rule, and stay."""
    newest_first = itertools.takewhile(lambda row: row["kind"] != "settle", reversed(in_force))
    return [row for row in newest_first if "rule" in row]


def _cancels(new: Decision, old: Decision, may_fall: list[Decision]) -> bool:
    """Return whether `new` takes `old` out of force. None reaches back before its own step."""
    if old["step"] < new["step"]:
        return False
    if old["kind"] in _CHANGES:
        return new["kind"] in (old["kind"], "leave")
    return old in may_fall


def flatten(config: dict[str, Any]) -> Settings:
    """Turn nested dicts into one dict with dotted keys."""
    flat: Settings = {}
    for name, value in config.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": leaf for key, leaf in flatten(value).items()}
        else:
            flat[name] = value
    return flat
