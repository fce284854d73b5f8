"""The benchmarks of traffic, of scale and of regrouping. Nothing here asserts a speed."""

import subprocess
import sys

import pytest
import torch
from support import on_ranks, private_namespace

from bench import scale, traffic
from bench.workspace import environment_with

pytestmark = pytest.mark.job


def test_the_ordered_sum_sends_what_its_plan_says_and_hsdp_no_more_than_torchs(
    tmp_path, monkeypatch
):
    private_namespace("--net", "ip link add one type veth peer name other")
    monkeypatch.chdir(tmp_path)
    _, flat, in_bf16, grouped, _, native_hsdp, hsdp, _ = traffic.measure().values()
    assert 0.24 < grouped / flat < 0.3
    assert 0.48 < in_bf16 / flat < 0.52
    assert hsdp < 1.1 * native_hsdp


def too_costly(_group):
    torch.distributed.destroy_process_group()  # the simulation makes its own
    by_layout = [{n: scale.measure(n, each) for n in (128, 1024)} for each in (1, "per_node")]
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    names = ["collectives", "tensors", "bookkeeping"]
    assert (
        by_layout[0][1024]["restart"]["bookkeeping"] > by_layout[0][128]["restart"]["bookkeeping"]
    )
    return [problem for by_size in by_layout for problem in scale.problems(by_size, names)]


def test_in_the_simulation_no_count_grows_faster_than_the_ranks():
    assert on_ranks(1, too_costly) == [[]]


def test_launchers_regroup_when_one_is_lost_and_one_is_added():
    private_namespace("--net", "ip link set lo up")
    command = [sys.executable, "-m", "bench.regroup", "--rounds=1", "5"]
    result = subprocess.run(command, env=environment_with(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1].count(" s |") == 2
