"""Faults, ranks and compilation change no bit of a bf16 run on one GPU.

Without a GPU the same tests run on the CPU at a tiny size, so that they stay in working order.
They use no fixture of tests/conftest.py and no pytest plugin, which a GPU image may lack.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from gpu_runs import CHAOS_KINDS, FAULT_STEP, IS_FULL_SIZE, ON_GPU, Runs
from support import field

from ft.harness import first_difference

pytestmark = pytest.mark.job
autotuning = pytest.mark.skipif(not ON_GPU, reason="Inductor times only the kernels of a GPU")


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent  # which all the workers share
    scratch = base / "gpu"
    scratch.mkdir(exist_ok=True)
    # run_on_gpu.py sets these two variables.
    logs = Path(os.environ.get("GPU_TESTS_LOGS", scratch))
    deadline = float(os.environ.get("GPU_TESTS_DEADLINE", "inf"))

    runs = Runs(logs, scratch, deadline)
    if IS_FULL_SIZE:
        runs.start_side_by_side()
    yield runs
    runs.close()
    if logs != scratch:
        for checkpoints in list(logs.rglob("checkpoints")):  # gigabytes, and they are not logs
            shutil.rmtree(checkpoints)


def assert_same_bytes(reference, run):
    assert first_difference(reference.path, run.path) is None


def assert_ranks_shared_the_card(run, ranks):
    assert field(run, "start", "world_size") == [ranks]
    for rank in range(ranks):
        assert "NCCL_HOSTID=" in run.log_file(f"rank-{rank}").read_text()


def hangs(run):
    """Tests look for one hang among these, since a busy card may cause a false alarm as well."""
    return {(row["rank"], row["step"]): row for row in run.events("hang")}


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_killed_run_resumes_from_ram_with_the_same_bytes(runs, mode):
    killed = runs[f"{mode}_killed"]
    assert field(killed, "restore", "source") == ["memory"] * 2, killed.events("warning")
    assert_same_bytes(runs[mode], killed)


def test_a_standby_takes_over_with_the_same_bytes(runs):
    run = runs["standby"]
    (worker,) = run.events("start")[1]["workers"]
    assert [worker["pid"]] == run.events("standby")[0]["pids"]
    cold, warm = run.log_file("rank-0").read_text().split("rank 0 of 1")[1:]
    assert "TRACED GRAPH" in cold
    assert "TRACED GRAPH" not in warm
    assert_same_bytes(runs["compiled"], run)


def test_a_grouped_sum_on_two_nodes_gives_the_bytes_of_one_rank(runs):
    four = runs["grouped_on_two_nodes"]
    assert_ranks_shared_the_card(four, ranks=4)
    assert_same_bytes(runs["grouped"], four)


@autotuning
def test_a_cold_compile_cache_changes_no_bit(runs):
    assert_same_bytes(runs["compiled"], runs["cold_cache"])


@autotuning
def test_distorted_autotuning_timings_change_no_bit(runs):
    assert_same_bytes(runs["compiled"], runs["distorted_timings"])


def test_two_compiled_ranks_give_the_bytes_of_one(runs):
    two = runs["compiled_on_two_ranks"]
    assert_ranks_shared_the_card(two, ranks=2)
    assert_same_bytes(runs["compiled"], two)


def test_three_ranks_give_the_bytes_of_one(runs):
    three = runs["small_on_three_ranks"]
    assert_ranks_shared_the_card(three, ranks=3)
    assert_same_bytes(runs["small"], three)


def test_a_rank_that_hangs_on_the_host_is_named_and_restarted(runs):
    run = runs["host_hang"]
    assert (1, FAULT_STEP) in hangs(run)
    assert_same_bytes(runs["small"], run)

    dumps = Path(hangs(run)[1, FAULT_STEP]["log"]).parent
    waiting_rank = json.loads((dumps / "rank-0-flight-recorder.json").read_text())
    assert waiting_rank["nccl" if ON_GPU else "gloo"]["entries"]


def test_a_stall_on_the_gpu_is_noticed_and_restarted(runs):
    run = runs["gpu_stall"]
    assert (run.path / "stalled").exists()
    assert (0, FAULT_STEP) in hangs(run)
    assert_same_bytes(runs["small"], run)


def test_a_lost_node_is_restored_from_the_ram_of_its_peer(runs):
    run = runs["lost_node"]
    assert field(run, "start", "world_size") == [2, 2]
    assert field(run, "restore", "source") == ["peer"]
    assert field(run, "restore") == [FAULT_STEP - 2]
    assert_same_bytes(runs["small"], run)


def test_a_short_chaos_trial_passes(runs):
    assert f"PASSED: after {len(CHAOS_KINDS)} faults" in runs.output("chaos")
