"""The benchmarks of traffic and of regrouping. Nothing here asserts a speed."""

import subprocess
import sys

import pytest
from support import private_namespace

from bench import traffic
from bench.workspace import environment_with

pytestmark = pytest.mark.job


def test_a_grouped_sum_sends_a_quarter_of_the_bytes_and_bf16_half(tmp_path, monkeypatch):
    private_namespace("--net", "ip link add one type veth peer name other")
    monkeypatch.chdir(tmp_path)
    flat, grouped, _, in_bf16, _ = traffic.measure().values()
    assert 0.24 < grouped / flat < 0.3
    assert 0.48 < in_bf16 / flat < 0.52


def test_launchers_regroup_when_one_is_lost_and_one_is_added():
    private_namespace("--net", "ip link set lo up")
    command = [sys.executable, "-m", "bench.regroup", "--rounds=1", "5"]
    result = subprocess.run(command, env=environment_with(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1].count(" s |") == 2
