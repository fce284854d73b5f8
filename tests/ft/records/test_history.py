"""The promise, on the history alone: without its faults, a run has the same steps.

A state machine trains a model of a run. Its "state" is the list of all that its steps have used.
Beside it stands what the user and the scheduler have chosen, with no fault in between.
"""

import copy
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ft.base.cursor import Cursor
from ft.records.history import INHERITED, History, Wish

FIRST = {"lr": 0, "batch": 1}
REWIND = 2
CHANGES = st.dictionaries(st.sampled_from(list(FIRST)), st.integers(1, 3), min_size=1)


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.history = History()
        self.generation = 1
        self.wish = Wish(FIRST, named=[], world_size=1, spike_rule={"skip_ahead": 0})
        self.state = []  # for each step: its settings, its number of ranks, and its position
        self.checkpoints = {}  # by step: the state, and the decisions
        self.audited = 0  # the last trusted step
        self.is_corrupt = False  # since then
        # What was chosen, each with its step. No fault may add to these lists, or move an entry.
        self.chosen = []
        self.sizes = []
        self.left_out = []  # the ranges that were skipped for good
        self.bad_data = []  # the skips after real spikes, which a sound run chooses again
        self.restart()

    def decide(self, **decision):
        self.history.decisions.append({"generation": self.generation, **decision})

    def restart(self):
        """Restore the newest valid checkpoint, and record what the launch asks for."""
        self.generation += 1
        valid = [
            state
            for step, (state, decisions) in self.checkpoints.items()
            if self.history.is_valid_checkpoint(step, decisions, "")
        ]
        self.state = list(max(valid, key=len, default=[]))
        self.audited = min(self.audited, len(self.state))
        while decision := self.history.next_decision(FIRST, self.wish, len(self.state)):
            self.decide(**decision)
            if decision["kind"] == "resize":
                self.sizes.append((decision["step"], decision["world_size"]))
            if decision["kind"] == "settle" and self.is_corrupt:
                self.left_out = self.history.ranges("skip")  # nothing shows yet that one is wrong

    def cursor(self):
        cursor = Cursor()
        cursor.leave_out(self.history.ranges("skip"))
        cursor.position = cursor.after(0, len(self.state))
        return cursor

    def spike(self):
        """A triage has found that the spike repeats, and skips the data."""
        step, end = len(self.state) + 1, self.cursor().position + 1
        back_to = max(step - 1 - REWIND, 0)
        start = self.cursor().after(0, back_to)
        skip = {"kind": "skip", "step": back_to + 1, "spike": step, "start": start, "end": end}
        if not self.is_corrupt:
            self.left_out.append((start, end))
            self.bad_data.append((skip, self.conditions_at(step)))
        self.decide(**skip, rule=self.wish.spike_rule)
        self.restart()

    def conditions_at(self, step):
        """All that decides whether the data up to `step` gives a spike, and what is skipped."""
        sizes = [size for size in self.sizes if size[0] <= step]
        return [self.settings_at(n) for n in range(1, step + 1)], sizes, self.wish.spike_rule

    # What the user and the scheduler do

    @rule(steps=st.integers(1, 4), saves=st.booleans())
    def train(self, steps, saves):
        for _ in range(steps):
            step = len(self.state) + 1
            size = self.history.resizes(step)[-1]["world_size"]
            self.state.append((self.history.settings(FIRST, step), size, self.cursor().position))
        if saves:
            self.checkpoints[step] = list(self.state), self.history.in_force(step)

    @rule(changes=CHANGES)
    def resume_with(self, changes):
        self.checkpoints[len(self.state)] = list(self.state), self.history.in_force(len(self.state))
        step = len(self.state) + 1
        if self.history.may_follow_parent():  # the branch leaves its parent here
            self.chosen = [choice for choice in self.chosen if choice[0] < step]
            self.sizes = [size for size in self.sizes if size[0] < step]
        step = max([step, *(earlier for earlier, _ in self.chosen + self.sizes)])
        if self.settings_at(step) | changes != self.settings_at(step):
            self.chosen.append((step, changes))
        self.wish = replace(self.wish, settings=FIRST | changes, named=list(changes))
        self.restart()

    @rule(size=st.integers(1, 3))
    def resize(self, size):
        self.wish = replace(self.wish, world_size=size)
        self.restart()

    @rule(skip_ahead=st.integers(0, 1))
    def resume_with_other_spike_settings(self, skip_ahead):
        self.wish = replace(self.wish, spike_rule={"skip_ahead": skip_ahead})
        self.restart()

    @precondition(lambda self: not self.is_corrupt and self.is_past_the_skips())
    @rule()
    def bad_data_gives_a_spike(self):
        self.spike()

    def is_past_the_skips(self):
        back_to = self.cursor().after(0, max(len(self.state) - REWIND, 0))
        return all(end <= back_to for _, end in self.history.ranges("skip"))

    @precondition(lambda self: not self.is_corrupt)
    @rule(data=st.data())
    def branch(self, data):
        """Go on with a branch of this run, from one of its valid checkpoints."""
        valid = {
            step: state
            for step, (state, decisions) in self.checkpoints.items()
            if self.history.is_valid_checkpoint(step, decisions, "")
        } | {0: []}
        step = data.draw(st.sampled_from(sorted(valid)))
        inherited = [
            row | {"generation": INHERITED} for row in copy.deepcopy(self.history.decisions)
        ]
        self.history = History(inherited, parent_reached=len(self.state))
        self.checkpoints = {step: (valid[step], self.history.in_force(step))}
        self.wish = replace(self.wish, settings=FIRST, named=[])
        self.restart()

    # Faults

    @rule(data=st.data())
    def kill_and_lose_checkpoints(self, data):
        last_kept = data.draw(st.integers(0, len(self.state)))
        self.checkpoints = {n: saved for n, saved in self.checkpoints.items() if n <= last_kept}
        self.restart()

    @precondition(
        lambda self: len(self.state) - REWIND >= self.audited and self.is_past_the_skips()
    )
    @rule()
    def a_stuck_bit_gives_a_spike_that_repeats(self):
        self.is_corrupt = True
        self.spike()

    @rule()
    def audit(self):
        if self.is_corrupt:
            self.is_corrupt = False
            step = self.audited + 1
            self.decide(kind="audit", step=step, failed=len(self.state) + 1, corrupt=True)
            for skip, conditions in self.bad_data:
                has_fallen = (skip["start"], skip["end"]) not in self.history.ranges("skip")
                if has_fallen and conditions == self.conditions_at(skip["spike"]):
                    self.decide(**skip, rule=self.wish.spike_rule)  # the same spike comes again
            self.restart()
        else:
            self.audited = len(self.state)

    # The promise

    def settings_at(self, step):
        found = dict(FIRST)
        for first_step, changes in self.chosen:
            if first_step <= step:
                found |= changes
        return found

    @invariant()
    def each_step_has_what_was_chosen_for_it(self):
        cursor = Cursor()
        cursor.leave_out(self.left_out)
        for step, (used, size, position) in enumerate(self.state, start=1):
            assert used == self.settings_at(step)
            assert size == [size for first_step, size in self.sizes if first_step <= step][-1]
            assert self.is_corrupt or position == cursor.after(0, step - 1)

    @invariant()
    def no_resize_comes_before_an_earlier_one(self):
        assert self.sizes == sorted(self.sizes, key=lambda size: size[0])


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=400, stateful_step_count=25)


def test_a_skip_that_a_passed_audit_has_followed_stays():
    skip = {"kind": "skip", "step": 5, "spike": 7, "start": 4, "end": 9, "rule": {}}
    listed = {"kind": "skip", "step": 12, "start": 20, "end": 30}
    history = History([skip, listed, {"kind": "audit", "step": 10, "corrupt": True}])
    assert history.ranges("skip") == [(4, 9), (20, 30)]


def test_a_failed_audit_of_an_earlier_release_keeps_its_skips():
    skip = {"kind": "skip", "step": 5, "spike": 7, "start": 4, "end": 9, "rule": {}}
    assert History([skip, {"kind": "audit", "step": 1}]).ranges("skip") == [(4, 9)]


def test_a_skip_of_an_earlier_release_stays():
    skip = {"kind": "skip", "step": 5, "spike": 7, "start": 4, "end": 9}
    assert History([skip, {"kind": "audit", "step": 1, "corrupt": True}]).ranges("skip") == [(4, 9)]
