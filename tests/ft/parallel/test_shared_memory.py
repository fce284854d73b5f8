"""Shared memory between CPU ranks, and gloo in its place, as on GPUs and across machines."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import THREE, UNITS, assert_resumed_from_ram, field, inject, on_ranks
from test_gradients import train_awkward

from ft import harness
from ft.parallel import shared_memory
from ft.watchdog.hang_dump import HangDump

pytestmark = pytest.mark.job


@pytest.mark.parametrize(("ranks", "zero"), [(2, 3), (3, 2), (4, 3)])
def test_a_job_on_shared_memory_is_killed_and_ends_with_the_same_bits(run, reference, ranks, zero):
    settings = ["parallel.transport=auto", f"launch.nproc={ranks}", f"parallel.zero={zero}", UNITS]
    hurt = run(*settings, inject(("kill", 1, 5, "backward"))).run
    assert_resumed_from_ram(hurt, 5)
    assert harness.first_difference(reference, hurt.path) is None


def test_a_rank_that_hangs_is_named_while_the_others_wait_in_shared_memory(run, reference):
    hurt = run(
        "parallel.transport=auto", "watchdog.timeout=auto", THREE, inject(("hang", 2, 5))
    ).run
    assert field(hurt, "hang", "rank") == [2]
    dump = Path(hurt.events("hang")[0]["log"]).with_name("rank-0-flight-recorder.json")
    assert json.loads(dump.read_text())["window"]["waiting"]
    assert harness.first_difference(reference, hurt.path) is None


def swap_both_ways(group):
    agree = []
    for numel in 1, 1000, 2**20 + 3:  # the last takes several pieces
        parts = torch.randn(group.size, numel, generator=torch.manual_seed(group.rank))
        dist.all_to_all_single(expected := torch.empty_like(parts), parts)
        group.shared_memory.all_to_all(parts)
        agree.append(torch.equal(parts, expected))
        dist.all_gather(list(expected), parts[group.rank])
        group.shared_memory.all_gather(parts)
        agree.append(torch.equal(parts, expected))
    return agree


def test_shared_memory_delivers_what_gloo_would():
    assert on_ranks(3, swap_both_ways, transport="auto") == [[True] * 6] * 3


def shut_one_rank_out(group):
    with pytest.MonkeyPatch.context() as patch:
        if group.rank == 1:
            patch.setattr(os, "getpid", os.getppid)  # as from another container
        assert shared_memory.connect(group.rank, group.size, group.gather) is None


def train_over_gloo(group, folder):
    shut_one_rank_out(group)
    assert group.shared_memory is None
    return train_awkward(group, folder, [1, 2])


def test_if_one_rank_cannot_be_reached_all_use_gloo_and_get_the_same_bits(tmp_path):
    calm = on_ranks(3, train_awkward, tmp_path / "calm", [1, 2], transport="auto")
    assert on_ranks(3, train_over_gloo, tmp_path / "run") == calm


def wait_for_one_that_has_gone(group):
    transport = shared_memory.connect(group.rank, group.size, group.gather)
    message = None
    if group.rank == 0:
        with pytest.raises(dist.DistError) as error:
            transport.all_gather(torch.zeros(2))
        message = str(error.value)
    transport.close()  # a death closes the pipes too
    return message


def test_a_rank_that_has_gone_breaks_the_wait():
    assert on_ranks(2, wait_for_one_that_has_gone) == ["rank 1 has gone", None]


def differ(group):
    with pytest.raises(RuntimeError) as error:
        group.all_reduce(torch.zeros(1 + group.rank))
    return str(error.value)


def test_ranks_in_different_collectives_get_an_error_and_no_data():
    message, _ = on_ranks(2, differ, transport="auto")
    assert message.endswith("out of step: an all-gather of 8 bytes met an all-gather of 16 bytes")


def evidence_while_rank_1_lags(group):
    aside, one = dist.FileStore(os.environ["FTGPT_STORE_FILE"] + "-aside"), torch.ones(1)
    dist.barrier()
    work = dist.all_reduce(one, async_op=True) if group.rank == 0 else None
    evidence = HangDump.collect()
    aside.set(str(group.rank), "")
    aside.wait(["0", "1"])
    (work or dist.all_reduce(one, async_op=True)).wait()
    return evidence.entered, evidence.flight_recorder["gloo"]["entries"][-1], evidence.waiting_in


def test_the_flight_recorder_shows_who_waits_in_gloo():
    (ahead, entry, waiting_in), (behind, *_) = on_ranks(2, evidence_while_rank_1_lags)
    assert (ahead - behind, entry["profiling_name"]) == (1, "gloo:all_reduce")
    assert not entry["retired"]
    assert waiting_in
