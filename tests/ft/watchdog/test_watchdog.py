"""The timeouts and the heartbeat monitor, on a fake clock."""

import faulthandler
import queue

import pytest

from ft import RunDir, WatchdogConfig
from ft.guard.straggler import slow_ranks
from ft.watchdog import heartbeat
from ft.watchdog.monitor import HeartbeatMonitor
from ft.watchdog.timeouts import Timeouts
from ft.watchdog.torchrun import watching_myself


class WatchedRank:
    """One rank's heartbeat and its monitor. Time passes only in `wait`."""

    def __init__(self, run, config, workload):
        self.now = 0.0
        self.frozen = []
        heartbeat.current = heartbeat.Heartbeat()
        self.timeouts = Timeouts(config, run, workload)
        self.timeouts.read_events()
        self.monitor = HeartbeatMonitor(
            {0: heartbeat.current}, self.timeouts, lambda: self.frozen, lambda: self.now
        )

    def wait(self, seconds):
        """Let time pass. Return the first phase that stalls and after how long, or None."""
        began = self.now
        while not (stalls := self.monitor.stalls()) and self.now < began + seconds:
            self.now += 0.25
        self.timeouts.log_if_changed()
        return (stalls[0].phase, self.now - began) if stalls else None

    def steps(self, *durations, first="compile"):
        """Take steps of these lengths, none of which may stall, and begin another."""
        for number, seconds in enumerate(durations):
            heartbeat.enter("step" if number else first)
            assert self.wait(seconds) is None
        heartbeat.enter("step")


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "current", heartbeat.Heartbeat())
    run = RunDir(tmp_path)
    return lambda workload="", **config: WatchedRank(run, WatchdogConfig(**config), workload)


@pytest.mark.parametrize(("step_s", "timeout_s"), [(0, 5), (0.5, 5), (8, 40)])
def test_the_timeout_is_five_times_the_longest_with_a_floor(watch, step_s, timeout_s):
    watched = watch()
    watched.steps(200, step_s, step_s / 2)
    assert watched.wait(1000) == ("step", pytest.approx(timeout_s, abs=0.5))


def test_a_phase_that_has_never_completed_gets_the_first_timeout(watch):
    watched = watch(first_timeout=100)
    watched.steps(0, 0)
    with heartbeat.during("evaluation"):
        assert watched.wait(90) is None
    with heartbeat.during("data"):
        assert watched.wait(1000) == ("data", 100.25)


def test_the_second_step_has_the_timeout_of_the_first(watch):
    watched = watch()
    watched.steps(4)
    assert watched.wait(1000) == ("step", pytest.approx(20, abs=0.5))


def test_one_slow_step_is_forgotten(watch):
    watched = watch()
    watched.steps(0, 0, 4)
    watched.wait(0)
    assert watched.timeouts.of("step") > 19
    watched.steps(*[0] * 1000, first="step")
    assert watched.timeouts.of("step") == 5


def test_a_save_is_watched_while_training_goes_on(watch):
    watched = watch()
    watched.steps(0, 0)

    def train_beside_a_save(steps):
        with heartbeat.background("save"):
            for _ in range(steps):
                heartbeat.tick()
                if stall := watched.wait(1):
                    return stall
        return None

    assert train_beside_a_save(30) is None
    assert train_beside_a_save(140) is None
    assert train_beside_a_save(1000)[0] == "save"


def test_a_step_may_wait_for_its_first_snapshot(watch):
    watched = watch()
    watched.steps(0, 0)
    heartbeat.current.copying = True
    assert watched.wait(100) is None


def test_a_step_that_compiles_gets_the_first_timeout(watch):
    watched = watch(first_timeout=100)
    watched.steps(0, 0)
    heartbeat.current.compiling = True
    assert watched.wait(1000) == ("step", 100.25)


def test_the_time_spent_compiling_is_not_held_against_the_step_afterwards(watch):
    watched = watch()
    watched.steps(0, 0)
    heartbeat.current.compiling = True
    assert watched.wait(90) is None
    heartbeat.current.compiling = False
    assert watched.wait(1) is None


def test_compiling_changes_neither_a_fixed_timeout_nor_that_of_a_frozen_process(watch):
    watched = watch(timeout=7)
    heartbeat.current.compiling = True
    assert watched.wait(1000) == ("start", 7.25)
    watched = watch()
    heartbeat.current.compiling = True
    watched.frozen = [0]
    assert watched.wait(1000) == ("start", 5.25)


def test_under_torchrun_the_backup_timer_allows_for_compiling(watch, tmp_path, monkeypatch):
    watched = watch()
    watched.steps(0, 0)
    watched.wait(0)
    heartbeat.current.compiling = True
    timers = queue.Queue()
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda s, exit: timers.put(s))
    with watching_myself(WatchdogConfig(), RunDir(tmp_path), 0, ""):
        assert timers.get(timeout=30) > 600


def test_the_profiler_always_gets_the_first_timeout(watch):
    watched = watch(first_timeout=100)
    watched.steps(0, 0)
    with heartbeat.during("profile"):
        assert watched.wait(1) is None
    with heartbeat.during("profile"):
        assert watched.wait(1000) == ("profile", 100.25)
    assert watch(first_timeout=200).timeouts.of("profile") == 200


def test_a_frozen_process_gets_the_shortest_timeout_in_any_phase(watch):
    watched = watch()
    watched.frozen = [0]
    assert watched.wait(1000) == ("start", 5.25)


def test_a_pause_of_the_machine_is_no_hang_and_teaches_nothing(watch):
    watched = watch()
    watched.steps(0, 0)
    assert watched.wait(0) is None
    watched.now += 3600
    assert watched.wait(0) is None
    heartbeat.enter("step")
    assert watched.wait(1000) == ("step", 5.25)


def test_timeouts_outlast_a_launch_but_not_a_change_of_settings(watch):
    watched = watch()
    watched.steps(20, 3)
    watched.wait(0)
    assert watch().timeouts.of("compile") == pytest.approx(100, abs=1)
    assert watch().timeouts.of("step") == pytest.approx(15, abs=1)
    assert watch("another model").timeouts.of("step") == 600
    assert watch(timeout=7).timeouts.of("step") == 7


@pytest.mark.parametrize(
    ("phase", "steps", "asked", "timeouts"),
    [
        ("step", [7, 9, 9, 9], "step", [5, 5, 10, 20]),
        ("data", [9, 9, 9], "step", [5, 10, 20]),  # where the other ranks wait
        ("save", [7, 8, 9, 10, 11, 12], "save", [60, 120, 240, 480, 600, 600]),
        ("evaluation", [9, 9, 9], "evaluation", [600, 600, 600]),
    ],
)
def test_a_timeout_doubles_when_one_place_hangs_again(
    watch, tmp_path, phase, steps, asked, timeouts
):
    watched = watch()
    watched.steps(0, 0)
    with heartbeat.background("save"), heartbeat.during("data"):
        pass
    watched.wait(0)
    for step, timeout in zip(steps, timeouts, strict=True):
        RunDir(tmp_path).log_event("hang", phase=phase, step=step)
        watched.timeouts.read_events()
        assert watched.timeouts.of(asked) == timeout
    assert watch("another model").timeouts.of(asked) == 600


@pytest.mark.parametrize(
    ("seconds", "slow"),
    [
        ([1, 2], {1: 2}),
        ([1, 1.4], {}),
        ([0.001, 0.01], {}),
        ([0.2, 1, 1, 1], {}),
        ([4, 1, 1, 2, 1], {0: 4, 3: 2}),
    ],
)
def test_who_is_slow(seconds, slow):
    assert slow_ranks(seconds, 1.5) == slow


def test_timeouts_from_another_number_of_ranks_are_scaled_until_this_one_has_its_own(tmp_path):
    run = RunDir(tmp_path)
    timeouts = Timeouts(WatchdogConfig(first_timeout=100), run, "w")

    def step_timeout(world_size):
        timeouts.read_events(world_size)
        return timeouts.of("step")

    run.log_event("limits", workload="w", world_size=8, seconds={"step": 10.0})
    run.log_event("limits", workload="w", world_size="damaged", seconds={"step": 7.0})
    assert [step_timeout(size) for size in (8, 2, 16, 512, 8)] == [10, 40, 20, 100, 10]
    run.log_event("start", world_size=2, generation=2)
    run.log_event("limits", workload="w", world_size=2, seconds={"step": 15.0})
    assert [step_timeout(size) for size in (8, 2, 1)] == [10, 15, 30]

    assert step_timeout(32) == 40
    timeouts.log_if_changed()
    assert run.events("limits")[-1]["world_size"] == 2  # a guess is not logged
    timeouts.took("step", 3.0)
    timeouts.completed("step", 1)
    timeouts.log_if_changed()
    assert run.events("limits")[-1]["seconds"] == {"step": 15.0}
