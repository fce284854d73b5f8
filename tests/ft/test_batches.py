"""`session.batches`: a DataLoader as a function of the position."""

import os
import random
import signal
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from support import field
from torch.utils import data
from torch.utils.data import DataLoader

import ft
from ft import harness
from ft.session.batches import Batches, MicroBatch

ALONE = SimpleNamespace(size=1, gather=lambda value: [value])


class Noisy(data.Dataset):
    """Each sample is its index, and a number from each global generator."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()]).float()


def batches_of(loader, seed=0, current=lambda: None):
    return Batches(loader, seed, ALONE, current)


def epoch(batches, number):
    places = range(number * len(batches), (number + 1) * len(batches))
    return [batches.at(place * batches.size) for place in places]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 5, "collate_fn": sum},
        {"batch_sampler": [[3, 1], [2], [0, 5, 4]]},
    ],
    ids=lambda options: ",".join(options),
)
def test_each_epoch_has_the_loaders_own_batches(options):
    loader = DataLoader(torch.arange(23), **options)
    for number in 0, 3:
        found = epoch(batches_of(loader), number)
        assert [batch.tolist() for batch in found] == [batch.tolist() for batch in loader]


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "generator": torch.Generator()},
        {"sampler": data.SubsetRandomSampler(range(23))},
    ],
    ids=lambda options: ",".join(options),
)
def test_order_and_transforms_follow_from_the_seed_and_the_epoch(options):
    loader = DataLoader(Noisy(), 4, **options)
    first, second = (torch.cat(epoch(batches_of(loader), number)) for number in (0, 1))
    assert sorted(first[:, 0].tolist()) == sorted(second[:, 0].tolist()) == list(range(23))
    assert not torch.equal(first[:, 0], second[:, 0])
    assert len(set(torch.cat([first, second])[:, 1:].flatten().tolist())) == 2 * 23 * 3
    assert torch.equal(first, torch.cat(epoch(batches_of(loader), 0)))
    assert not torch.equal(first, torch.cat(epoch(batches_of(loader, seed=1), 0)))


def test_reading_leaves_the_loops_own_random_numbers_alone():
    ft.seed_all(0, "train")
    expected = Noisy()[0]
    ft.seed_all(0, "train")
    batches_of(DataLoader(Noisy(), 4, shuffle=True)).at(40)
    assert torch.equal(Noisy()[0], expected)


class Traced(Noisy):
    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, index):
        with (self.folder / f"{self.worker}").open("a") as file:  # only a worker has that
            print(index, file=file)
        return super().__getitem__(index)


def name_the_worker(number):
    data.get_worker_info().dataset.worker = number


def test_workers_give_the_same_batches_in_any_order(tmp_path):
    plain = batches_of(DataLoader(Noisy(), 2))
    loader = DataLoader(Traced(tmp_path), 2, num_workers=2, worker_init_fn=name_the_worker)
    before = set(psutil.Process().children())
    batches = batches_of(loader)
    for position in [*range(0, 20, 2), 4, 4, *random.Random(0).choices(range(0, 99, 2), k=30)]:
        assert torch.equal(batches.at(position), plain.at(position))
        assert len(batches._prefetcher._ready) <= 8
    batches.close()
    assert set(psutil.Process().children()) <= before


def test_the_batches_that_a_rank_has_announced_are_read_ahead_and_only_once(tmp_path):
    loader = DataLoader(Traced(tmp_path), num_workers=1, worker_init_fn=name_the_worker)
    ours = [1, 4, 6, 9, 11, 14, 16, 19, 21, 22]
    current = None
    batches = batches_of(loader, current=lambda: current)
    for index, position in enumerate(ours[:6]):
        current = MicroBatch(position, 1, position - position % 5, iter(ours[index + 1 :]))
        assert batches.at(position)[0, 0] == position
        assert list(batches._prefetcher._asked) == ours[index + 1 : index + 3]
    batches.close()
    assert list(map(int, (tmp_path / "0").read_text().split()))[:6] == ours[:6]


class Endless(data.IterableDataset):
    def __iter__(self):
        return iter(int, 1)


class OwnOrder(data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(23).tolist())


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (Noisy(), "needs a DataLoader, not a Noisy"),
        (DataLoader(Endless()), "an IterableDataset cannot be read by position"),
        (DataLoader(Noisy(), sampler=data.DistributedSampler(Noisy(), 2, 0)), "shuffle=True"),
        (DataLoader(Noisy(), sampler=OwnOrder()), "another order on each rank or at each call"),
        (DataLoader(Noisy(), 24, drop_last=True), "the loader has no batch"),
    ],
)
def test_a_loader_that_is_no_function_of_the_position_is_refused(loader, message):
    with pytest.raises(ft.InputError, match=message):
        batches_of(loader)


def loop(session, workers, size=4, stop_at=None):
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Dropout(0.2))
    session.shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(Noisy(), 4, True, num_workers=workers, collate_fn=lambda s: torch.stack(s))
    batches = session.batches(loader)
    session.restore({"model": model, "optim": optimizer})
    for step in session.steps(9):
        for _ in step.micro_batches(3, size):
            step.backward(model(batches.at(step.position)).square().mean())
        step.synchronize()
        optimizer.step()
        losses = session.evaluate(3, lambda n: model(batches.at(n * 4)).mean())
        step.log(val_loss=sum(losses))
        session.checkpoint()
        for child in psutil.Process().children():
            session.run.log_event("loader_worker", pid=child.pid)
        if step.number == stop_at:  # as a scheduler does
            for process in *psutil.Process().children(), psutil.Process(os.getpid()):
                process.send_signal(signal.SIGTERM)
        if step.stop_requested:
            return session.save_and_stop()
    return session.finish()


@pytest.mark.job
def test_the_same_bytes_with_any_ranks_and_workers_through_a_kill_and_a_stop(run_loop):
    calm = run_loop(partial(loop, workers=0), ranks=1, name="calm").run
    options = {"audit": ft.AuditConfig(every=2), "inject": [ft.Fault("kill", 5, rank=1)]}
    run_loop(partial(loop, workers=2, stop_at=6), status=75, **options)
    hurt = run_loop(partial(loop, workers=1), **options).run
    assert field(hurt, "failure", "rank") == [1]
    assert harness.first_difference(calm.path, hurt.path) is None
    for pid in filter(psutil.pid_exists, set(field(hurt, "loader_worker", "pid"))):
        assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_data_set_in_the_state_is_refused_if_workers_have_copies_of_it():
    dataset = Noisy()
    batches_of(DataLoader(dataset)).check_not_in({"data": dataset})
    with pytest.raises(ft.InputError, match="num_workers=0"):
        batches_of(DataLoader(dataset, num_workers=1)).check_not_in({"data": dataset})


@pytest.mark.job
def test_a_step_whose_positions_would_overlap_is_refused(run_loop):
    outcome = run_loop(partial(loop, workers=0, size=1), ranks=1, status=2)
    assert "Call step.micro_batches(count, size=4)" in outcome.output
