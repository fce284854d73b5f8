"""The planner's formula and its simulation, against each other and against known results."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ft.checkpoint.interval import young
from ft.planner import goodput
from ft.planner.scenario import Hardware, Scenario, Tier

RATE = st.floats(2e10, 1e12)  # bytes a second


def blocking(cost_s, mtbf_s, restart_s=0):
    """Return a scenario that has only blocking saves to storage, and its tiers."""
    disk = Tier("disk", stall_s=cost_s, lag_s=0, restore_s=0)
    scenario = Scenario(mtbf_s, restart_s, node_loss=1, job_loss=1, tiers={"disk": disk})
    return scenario, scenario.strategies()["blocking"]


@pytest.mark.parametrize("cost_s", [2, 30, 100])
@pytest.mark.parametrize("seed", range(3))
def test_the_simulated_best_interval_is_youngs_where_saves_are_cheap(cost_s, seed):
    scenario, tiers = blocking(cost_s, 10800)
    scan = goodput.scan(scenario, tiers, goodput.draw_failures(10800, 5000, seed))
    [best] = max(scan, key=scan.get)
    assert best == pytest.approx(young(cost_s, 10800), rel=0.1)


def test_the_formula_is_dalys_for_one_blocking_tier():
    cost = 300
    mtbf = 10800
    restart = 600
    work = 2500
    wall = mtbf * math.exp(restart / mtbf) * math.expm1((work + cost) / mtbf)
    assert goodput.by_formula(*blocking(cost, mtbf, restart), [work]) == pytest.approx(work / wall)


def test_a_simulation_worked_out_by_hand():
    tiers = [Tier("memory", 0, 0, 1, share=0.5), Tier("disk", 0, 20, 5, share=0.5)]
    scenario = Scenario(100, 10, 0.5, 0, {})
    failures = [
        # RAM has 110 s of training. The save at 100 s has not reached storage yet.
        goodput.Failure(gap_s=115, severity=0.2),
        # After 11 s of restart, training reaches 235 s. RAM is lost, and storage has 200 s.
        goodput.Failure(gap_s=136, severity=0.7),
        # This one comes during the restart, so the run stays at 200 s.
        goodput.Failure(gap_s=12, severity=0.2),
    ]
    assert goodput.by_simulation(scenario, tiers, [10, 100], failures) == 200 / 263


@settings(max_examples=20)
@given(
    hardware=st.builds(Hardware, st.integers(64, 10**5), st.floats(1e9, 4e11), RATE, RATE, RATE),
    mtbf_s=st.floats(3600, 1e6),
    restart_s=st.floats(0, 600),
    node_loss=st.floats(0.1, 1),
)
def test_formula_and_simulation_agree(hardware, mtbf_s, restart_s, node_loss):
    scenario = Scenario(mtbf_s, restart_s, node_loss, node_loss / 3, hardware.tiers())
    failures = goodput.draw_failures(mtbf_s, 3000, seed=0)
    for tiers in scenario.strategies().values():
        intervals = goodput.best_intervals(scenario, tiers)
        simulated = goodput.by_simulation(scenario, tiers, intervals, failures)
        assert goodput.by_formula(scenario, tiers, intervals) == pytest.approx(simulated, abs=0.02)


def test_nearer_tiers_raise_goodput_where_storage_is_slow():
    hardware = Hardware(16384, 405e9, host=1e10, network=5e9, storage=2e10)
    scenario = Scenario(10800, 600, 0.7, 0.05, hardware.tiers())
    found = {
        name: goodput.by_formula(scenario, tiers, goodput.best_intervals(scenario, tiers))
        for name, tiers in scenario.strategies().items()
    }
    assert sorted(found, key=found.get) == ["blocking", "async", "memory", "peer"]


def test_the_preset_gives_a_table_and_a_plot(ftgpt, tmp_path):
    output = ftgpt("plan", "--plot", tmp_path / "plan.png")
    assert "16,384 GPUs, 405B parameters" in output
    assert "A failure every 3.1 h" in output
    assert "modelled, not measured" in output
    rows = [line.split() for line in output.splitlines() if line.endswith("%") and line[0] != " "]
    assert [row[0] for row in rows] == ["blocking", "async", "memory", "peer"]
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("arguments", ["--gpus 0", "--mtbf 3y", "--params nan", "--node-loss 2"])
def test_a_bad_number_is_refused_by_name(ftgpt, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        ftgpt("plan", *arguments.split())
    assert f"argument {arguments.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--gpus 64", "=1 14.00 GB 0.35 s parallel.sum_group=8 3.50 GB 0.09 s"),
        ("--gpus 64", "native 3.94 GB 0.10 s Choose parallel.sum_group=8."),
        ("--gpus 64 --node-gpus 2", "Choose parallel.sum_group=1."),  # two in bf16, or one in fp32
        ("--gpus 4", "On one node"),
    ],
)
def test_it_says_which_sum_to_choose(ftgpt, tmp_path, arguments, expected):
    output = ftgpt("plan", "--params", "1B", *arguments.split(), "--plot", tmp_path / "plan.svg")
    assert expected in " ".join(output.split())
