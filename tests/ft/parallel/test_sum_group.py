"""The two-level sum: its plan, its fold, and its bits on real ranks laid out in every way."""

import dataclasses
import functools
import math
import random
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.overrides import TorchFunctionMode

import ft
from ft.parallel import fold, sharding
from ft.parallel.gradients import Gradients
from ft.parallel.sum_plan import ReplicaRound, SumPlan
from ft.records.settings import SettingsHistory

# The plan


def add(left, right):
    """An addition that keeps its brackets."""
    return right if left is None else (left, right)


def total(values):
    return functools.reduce(add, values, None)


def sum_by_plan(plan):
    size = len(plan.nodes) // plan.replicas
    finished = None
    open_group = None
    in_replicas = [None] * plan.replicas
    by_round = zip(*map(plan.numbers, range(len(plan.nodes))), strict=True)
    for round_, numbers in zip(plan.rounds, by_round, strict=True):
        if isinstance(round_, ReplicaRound):
            for replica, busy in enumerate(round_.busy_ranks):
                own = numbers[replica * size :][:busy]
                in_replicas[replica] = functools.reduce(add, own, in_replicas[replica])
            for replica in range(round_.finished_groups):
                finished = add(finished, in_replicas[replica])
                in_replicas[replica] = None
            continue
        assert all(len({plan.nodes[rank] for rank in term}) == 1 for term in round_.terms)
        terms = iter(total(numbers[rank] for rank in term) for term in round_.terms)
        for index, length in enumerate(round_.terms_per_group, start=1):
            for _ in range(length):
                open_group = add(open_group, next(terms))
            if index < len(round_.terms_per_group) or not round_.ends_inside_a_group:
                finished = add(finished, open_group)
                open_group = None
    assert [open_group, *in_replicas] == [None] * (plan.replicas + 1)
    return finished


def test_every_layout_has_the_same_brackets_and_the_fewest_rounds():
    rng = random.Random(0)
    for _ in range(4000):
        nodes = tuple(n for n in range(rng.randint(1, 4)) for _ in range(rng.randint(1, 8)))
        replicas = rng.choice([n for n in range(1, len(nodes) + 1) if len(nodes) % n == 0])
        count = rng.randint(1, 60)
        sum_group = rng.randint(1, 12)
        numbers = range(count)
        expected = total(total(numbers[n : n + sum_group]) for n in numbers[::sum_group])
        plan = SumPlan(nodes, count, sum_group, replicas)
        assert sum_by_plan(plan) == expected
        assert len(plan.rounds) == math.ceil(count / len(nodes))


def test_a_node_adds_the_start_of_a_group_that_a_resize_has_cut():
    first = SumPlan((0, 0, 0, 1, 1, 1), count=12, sum_group=4).rounds[0]
    assert first.terms == (range(3), range(3, 4), range(4, 6))
    assert first.terms_per_group == (2, 1)
    assert first.ends_inside_a_group


def test_a_replica_keeps_its_group_for_several_rounds():
    plan = SumPlan((0, 0, 1, 1), count=10, sum_group=4, replicas=2)
    assert [plan.numbers(rank) for rank in range(4)] == [
        [0, 2, 8],
        [1, 3, 9],
        [4, 6, 10],
        [5, 7, 11],
    ]


def test_the_bytes_between_two_nodes_of_four():
    nodes = (0, 0, 0, 0, 1, 1, 1, 1)
    assert SumPlan(nodes, 8, sum_group=1).bytes_between_nodes() == 16
    assert SumPlan(nodes, 8, sum_group=4).bytes_between_nodes() == 4
    assert SumPlan(nodes, 8, sum_group=1).bytes_between_nodes(itemsize=2) == 8
    assert SumPlan(nodes, 8, sum_group=4).bytes_between_nodes(itemsize=2) == 4
    assert SumPlan((0, 0), 8, sum_group=1).bytes_between_nodes() == 0
    assert SumPlan(nodes, 16, sum_group=8, replicas=2).bytes_between_nodes() == 8
    assert SumPlan(nodes, 64, sum_group=8, replicas=2).bytes_between_nodes() == 20


# The fold


def test_the_kernel_for_a_gpu_gives_the_loops_bytes():
    generator = torch.Generator().manual_seed(0)
    for lengths in (1,), (2,), (1, 3, 1), (8, 8, 5), (512,):
        rows = torch.randn(sum(lengths), 33, generator=generator).mul(4).exp()
        rows[:, 0] = -0.0
        rows[:, 1] = 1e-45
        in_a_loop = fold.add_in_a_loop(rows, lengths).view(torch.int32)
        assert torch.equal(fold.add_in_one_kernel(rows, lengths).view(torch.int32), in_a_loop)


class CountingCalls(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        return function(*args, **(kwargs or {}))


def test_on_a_gpu_the_calls_of_a_fold_do_not_grow_with_the_ranks(monkeypatch):
    as_on_a_gpu = SimpleNamespace(is_gpu=lambda _: True, to_device=lambda tensor, _: tensor)
    monkeypatch.setattr(fold, "device", as_on_a_gpu)

    def calls(ranks):
        rows = torch.ones(ranks, 3)
        fold.add_rows(rows, (ranks,))  # the first call also makes the offsets
        with CountingCalls() as counter:
            fold.add_rows(rows, (ranks,))
        return counter.calls

    assert calls(2) == calls(512)


def test_a_kernel_that_adds_in_another_order_is_refused(monkeypatch):
    check = fold.check_order.__wrapped__
    check(torch.device("cpu"))
    add_in_order = fold.add_in_a_loop

    def backwards(rows, lengths):
        return add_in_order(rows.flip(0), lengths[::-1]).flip(0)

    monkeypatch.setattr(fold, "add_in_one_kernel", backwards)
    with pytest.raises(ft.Fatal, match="does not add rows in their order"):
        check(torch.device("cpu"))


# On real ranks

COUNT = 11
SETTINGS = [(g, precision) for g in (1, 2, 3, 4, 8, 20) for precision in ("fp32", "bf16")]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(7, 13), nn.Linear(13, 2)])

    def forward(self, x):
        return self.layers[1](self.layers[0](x).tanh()).float().square().mean()


def batch(number):
    return torch.randn(3, 7, generator=torch.Generator().manual_seed(number)) * 2.0**number


def in_bytes(gradients):
    return [gradient.numpy().tobytes().hex() for gradient in gradients]


def by_definition(sum_group, precision):
    """The sum in plain PyTorch."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = Model().to(dtype)
    losses = [model(batch(number).to(dtype)) * (1 / COUNT) for number in range(COUNT)]
    each = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    sums = []
    for gradients in zip(*each, strict=True):
        runs = [gradients[n : n + sum_group] for n in range(0, COUNT, sum_group)]
        of_runs = [functools.reduce(torch.add, [g.float() for g in run]) for run in runs]
        sums.append(functools.reduce(torch.add, of_runs))
    return in_bytes(sums)


def summed(group, sum_group, precision, prepare=lambda model: None):
    torch.manual_seed(0)
    model = Model()
    prepare(model)
    config = ft.ParallelConfig(min_unit_mb=0, sum_group=sum_group, precision=precision)
    sharding.shard(model, model.layers[:1], config, group)
    gradients = Gradients(model, config, group, warn=print)
    for _ in range(2):  # nothing of the first step may stay behind
        for number in gradients.micro_batches(COUNT):
            model.zero_grad()
            gradients.add(model(batch(number)))
    return in_bytes(parameter.grad.full_tensor() for parameter in model.parameters())


def sums_in_layouts(group, layouts):
    groups = [dataclasses.replace(group, nodes=nodes, replicas=count) for nodes, count in layouts]
    return [[summed(laid_out, *setting) for setting in SETTINGS] for laid_out in groups]


@pytest.mark.job
@pytest.mark.parametrize(
    ("layouts", "transport"),
    [
        ([((0,), 1)], "gloo"),
        ([((0, 0, 0), 1), ((0, 0, 0), 3)], "auto"),
        ([((0, 0, 1, 1), 1), ((0, 0, 0, 0), 1), ((0, 0, 1, 1), 2), ((0, 0, 0, 1), 2)], "gloo"),
        ([((0, 0, 0, 1, 1), 1), ((0, 1, 1, 1, 1), 1)], "gloo"),
        ([((0, 0, 1, 1, 2, 2), 3)], "gloo"),
    ],
)
def test_every_layout_gives_the_bytes_of_the_definition(layouts, transport):
    expected = [by_definition(*setting) for setting in SETTINGS]
    assert len({tuple(sums) for sums in expected[::2]}) > 3  # the order shows in the bits
    found = on_ranks(len(layouts[0][0]), sums_in_layouts, layouts, transport=transport)[0]
    assert found == [expected] * len(layouts)


def bytes_to_other_nodes(group, sum_group, precision):
    sent = 0
    all_to_all = dist.all_to_all_single

    def counting(received, rows, rows_from, rows_to, _among):
        nonlocal sent
        for rank, count in enumerate(rows_to):
            if group.nodes[rank] != group.nodes[group.rank]:
                sent += count * rows.size(1) * rows.itemsize
        all_to_all(received, rows, rows_from, rows_to)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", counting)
        summed(group, sum_group, precision)
    return sent


def traffic(group):
    group = dataclasses.replace(group, nodes=(0, 0, 1, 1))
    return [bytes_to_other_nodes(group, *setting) for setting in SETTINGS]


@pytest.mark.job
def test_the_ranks_send_what_the_plan_counts():
    padded_parameters = 16 * 7 + 16 + 4 * 13 + 4
    sent = [sum(of_ranks) for of_ranks in zip(*on_ranks(4, traffic), strict=True)]
    expected = [
        SumPlan((0, 0, 1, 1), COUNT, sum_group).bytes_between_nodes(2 if precision == "bf16" else 4)
        for sum_group, precision in SETTINGS
    ]
    assert sent == [2 * padded_parameters * each for each in expected]
    assert sent[1] == sent[0] / 2  # in bf16


@pytest.mark.job
def test_a_change_of_the_sum_group_is_a_decision(run):
    def train(name, ranks):
        settings = f"launch.nproc={ranks}", "optim.min_lr_ratio=1"
        run(*settings, "train.steps=5", name=name)
        return run(*settings, "parallel.sum_group=2", name=name).run

    one, three = train("one", 1), train("three", 3)
    assert three.events("decision")[-1]["settings"]["parallel.sum_group"] == 2
    assert ft.harness.first_difference(one.path, three.path) is None


def with_a_layer_in_fp32(group):
    def keep_in_fp32(model):
        policy = MixedPrecisionPolicy(param_dtype=torch.float32)
        fully_shard(model.layers[1], mesh=group.replica_mesh, mp_policy=policy)

    return summed(group, 1, "bf16", keep_in_fp32)


@pytest.mark.job
def test_a_gradient_that_is_born_in_fp32_is_not_rounded_on_its_way():
    assert on_ranks(2, with_a_layer_in_fp32)[0] == on_ranks(1, with_a_layer_in_fp32)[0]


def eleven_micro_batches(session):
    model = Model()
    session.shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    session.restore({"model": model, "optim": optimizer})
    for step in session.steps(session.settings["steps"]):
        for number in step.micro_batches(COUNT):
            step.backward(model(batch(number)))
        step.synchronize()
        optimizer.step()
        step.log()
        session.checkpoint()
    return session.finish()


@pytest.mark.job
def test_a_new_run_has_groups_of_eight_and_a_run_under_way_keeps_its_own(run, run_loop):
    def sum_groups(folder):
        history = SettingsHistory.read(folder)
        return [history.value("parallel.sum_group", step) for step in (1, 3)]

    def loop(name, steps, **parallel):
        options = {"settings": {"steps": steps}, "parallel": ft.ParallelConfig(**parallel)}
        return run_loop(eleven_micro_batches, 1, name, **options).run

    assert sum_groups(loop("new", 3)) == [8, 8]
    loop("old", 2, sum_group=1)
    assert sum_groups(loop("old", 3)) == [1, 1]
    assert sum_groups(run("launch.nproc=1", "train.steps=2", name="new-gpt").run) == [8, 8]
    run("launch.nproc=1", "train.steps=2", "parallel.sum_group=1")
    assert sum_groups(run("launch.nproc=1", "train.steps=3").run) == [1, 1]
