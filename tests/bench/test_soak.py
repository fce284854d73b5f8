"""The soak's tally. The trials are stand-ins with real schedules; test_chaos.py runs real ones."""

from types import SimpleNamespace

import pytest

from bench import soak
from ft import Exit, InputError
from ft.chaos import schedule
from ft.chaos.outcome import Outcome
from ft.chaos.settings import TrialSettings

SETTINGS = TrialSettings(1, 3, 1, 1, 4, keep=3, spike_guard=True, audit_every=10)


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """Has the `seeds` that were run. `endings` says how a seed's next trial ends, if not well."""
    trials = SimpleNamespace(seeds=[], endings={})

    def plan(overrides, seed, count, kinds=()):
        def run():
            trials.seeds.append(seed)
            ending = trials.endings.pop(seed, Exit.FINISHED)
            if ending is KeyboardInterrupt:
                raise KeyboardInterrupt
            return ending

        faults = schedule.draw(SETTINGS, seed, count, kinds=kinds).faults
        outcomes = [Outcome(fault.kind, "", fault.step, 1.0, 2.0, None, 0, []) for fault in faults]
        folder = tmp_path / f"trial-{len(trials.seeds)}"
        folder.mkdir()
        fields = {"settings": SETTINGS, "repeat_command": f"chaos --seed={seed}"}
        return SimpleNamespace(run=run, outcomes=outcomes, folder=folder, **fields)

    monkeypatch.setattr(soak.chaos_plan, "plan", plan)
    return trials


def test_an_interrupted_soak_goes_on_and_counts_no_trial_twice(trials, tmp_path, capsys):
    tally = tmp_path / "tally.jsonl"
    trials.endings[3] = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        soak.soak([], tally, 1, 100, 0)
    with tally.open("a") as file:
        file.write('{"format": 1, "overr')  # a kill in the middle of a row
    assert soak.soak([], tally, 1, 100, 0, minutes=0) == Exit.STOPPED
    assert "48 faults over 2 seeds" in capsys.readouterr().out
    assert soak.soak([], tally, 1, 100, 0) == Exit.FINISHED
    assert "120 faults over 5 seeds" in capsys.readouterr().out
    assert trials.seeds == [1, 2, 3, 3, 4, 5]

    assert soak.soak([], tally, 1, 100, 5) == Exit.FINISHED
    fired = [outcome.kind for outcome in soak.Tally(tally, []).outcomes()]
    assert min(fired.count(kind) for kind in soak.KINDS) >= 5
    with pytest.raises(InputError, match="name another --tally"):
        soak.soak(["model=mini"], tally, 1, 100, 0)


def test_a_failure_is_not_forgotten_when_its_seed_passes_later(trials, tmp_path, capsys):
    trials.endings[2] = Exit.GAVE_UP
    for _ in range(2):
        assert soak.soak([], tmp_path / "tally.jsonl", 1, 48, 0) == Exit.GAVE_UP
    assert trials.seeds == [1, 2, 2]
    assert "This trial has failed: chaos --seed=2" in capsys.readouterr().out
