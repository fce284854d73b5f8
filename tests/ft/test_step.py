"""`step.backward` with a count of tokens, and with further metrics."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from own_loop import fill
from support import field, on_ranks
from torch import nn

import ft
from ft import harness
from ft.parallel import sharding
from ft.parallel.gradients import Gradients
from ft.parallel.group import Group
from ft.parallel.results import ResultExchange
from ft.parallel.sum_plan import SumPlan
from ft.session.step_means import StepMeans, results_of, token_count

SAMPLES = 10  # in a step
WHOLLY_MASKED_STEP = 3


class Routed(nn.Module):
    """With a buffer that follows a metric, as a router's bias follows its load."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 7), nn.Linear(7, 5)])
        self.register_buffer("bias", torch.zeros(5))

    def forward(self, x):
        return self.layers[1](self.layers[0](x).tanh()) + self.bias


def samples_at(position, size):
    """Inputs, and a mask. Each step's first two samples are wholly masked, and so is one step."""
    inputs, masks = [], []
    for number in range(position, position + size):
        generator = torch.Generator().manual_seed(number)
        inputs.append(torch.randn(6, 3, generator=generator))
        step, index = divmod(number, SAMPLES)
        is_masked = index < 2 or step + 1 == WHOLLY_MASKED_STEP
        masks.append(torch.arange(6) < (0 if is_masked else 1 + number % 6))
    return torch.cat(inputs), torch.cat(masks)


def loss_and_metrics(model, x, mask):
    """All are `sum / count`, so with a count of 0 they are NaN, and so is the gradient."""
    y = model(x)
    loss = ((y - x[:, :1]).square().mean(1) * mask).sum() / mask.sum()
    load = (y.softmax(1) * mask[:, None]).sum(0) / mask.sum()
    return loss, {"load": load, "z": load.max(), "wide": load.repeat(13)}


def sum_and_count(model, number):
    x, mask = samples_at(2 * number, 2)
    return torch.stack([(model(x).square().mean(1) * mask).sum(), mask.sum()])


def update_bias(model, load):
    model.bias += 0.1 * (load.mean() - load)


def masked_loop(session, size=2, bad=()):
    with torch.device("meta"):
        model = Routed()
    session.shard(model, model.layers, init=fill)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    session.restore({"model": model, "optim": optimizer})
    for step in session.steps(6):
        for _ in step.micro_batches(SAMPLES // size, size):
            x, mask = samples_at(step.position, size)
            loss, metrics = loss_and_metrics(model, x, mask)
            if step.position in bad:
                loss = loss * math.nan
            step.backward(loss, tokens=mask.sum(), metrics=metrics)
        step.synchronize()
        if step.is_spike:
            return session.roll_back()
        optimizer.step()
        update_bias(model, step.metrics["load"])
        sums, counts = zip(*session.evaluate(4, partial(sum_and_count, model)), strict=True)
        step.log(val_loss=sum(sums) / sum(counts), seen=step.tokens)
        session.checkpoint()
    return session.finish()


def rows_of_a_plain_loop():
    """What `masked_loop` should log: each step is one batch, with no ranks and no `ft`."""
    model = Routed()
    sharding.initialise([*model.named_parameters(), *model.named_buffers()], fill, seed=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rows = {}
    for step in range(1, 7):
        if step == WHOLLY_MASKED_STEP:
            rows[step] = {"loss": 0, "grad_norm": 0, "counted_tokens": 0, "z": 0, "load/4": 0}
            continue
        x, mask = samples_at((step - 1) * SAMPLES, SAMPLES)
        loss, metrics = loss_and_metrics(model, x, mask)
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        optimizer.step()
        load = metrics["load"].detach()
        update_bias(model, load)
        total, count = sum(sum_and_count(model, number) for number in range(4)).tolist()
        rows[step] = {
            "loss": loss.item(),
            "grad_norm": norm.item(),
            "counted_tokens": mask.sum().item(),
            "seen": mask.sum().item(),
            "load/4": load[4].item(),
            "wide/max": load.max().item(),
            "val_loss": total / count,
        }
    return rows


def assert_is_the_plain_loop(run):
    logged = run.steps()
    for step, expected in rows_of_a_plain_loop().items():
        assert {name: logged[step][name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert not run.events("spike", "corruption")


@pytest.mark.job
def test_masked_steps_are_means_over_the_counted_tokens_with_the_same_bits_on_any_ranks(run_loop):
    calm = run_loop(masked_loop, ranks=1, name="calm", audit=ft.AuditConfig(every=0)).run
    assert_is_the_plain_loop(calm)
    assert field(calm, "warning", "message") == [
        "step 3 counts no token, so its loss and its gradient are 0"
    ]
    # In the second round one rank is idle, and computes the wholly masked micro-batch 0.
    kill = [ft.Fault("kill", 5, rank=2)]
    hurt = run_loop(masked_loop, ranks=3, audit=ft.AuditConfig(every=1), inject=kill).run
    assert hurt.events("restore")
    assert set(field(hurt, "audit")) == set(range(1, 7))
    assert harness.first_difference(calm.path, hurt.path) is None


@pytest.mark.job
@pytest.mark.parametrize(("replicas", "size"), [(1, 2), (2, 1)])
def test_native_and_hsdp_give_those_means_too_at_any_micro_batch_size(run_loop, replicas, size):
    parallel = ft.ParallelConfig(reduce="native", replicas=replicas, min_unit_mb=0)
    outcome = run_loop(partial(masked_loop, size=size), ranks=2 * replicas, parallel=parallel)
    assert_is_the_plain_loop(outcome.run)


@pytest.mark.job
def test_a_real_nan_is_still_a_spike_and_its_report_blames_no_masked_micro_batch(run_loop):
    spike = ft.SpikeConfig(rewind=1, skip_ahead=0)
    run = run_loop(partial(masked_loop, bad=[44]), ranks=1, spike=spike).run
    assert field(run, "spike") == [5]
    report = (run.path / "spikes/0001.txt").read_text()
    assert "position 44, with loss nan" in report
    assert report.count("nan") == 1


def careless_loop(session, arguments, logged=()):
    model = nn.Linear(2, 2)
    session.shard(model)
    session.restore({"model": model})
    for step in session.steps(1):
        for number in step.micro_batches(len(arguments)):
            step.backward(model(torch.ones(2)).sum(), **arguments[number])
        step.synchronize()
        step.log(**dict(logged))


@pytest.mark.job
def test_a_count_for_only_some_micro_batches_and_a_name_that_is_logged_twice_are_refused(run_loop):
    output = run_loop(partial(careless_loop, arguments=[{"tokens": 2}, {}]), status=2).output
    assert "micro-batch 0 gives (loss, tokens), but micro-batch 1 gives (loss)" in output
    twice = partial(careless_loop, arguments=[{"metrics": {"z": 1}}], logged={"z": 2})
    assert "step.log() writes z itself" in run_loop(twice, ranks=1, name="twice", status=2).output


def exchange_on_a_rank(group):
    """Returns the errors, and the number of collectives in each sound exchange."""
    exchange = ResultExchange(group, "batch", "Agree")
    collectives, errors = [], []
    all_reduce = Group.all_reduce

    def counted(*args, **options):
        collectives[-1] += 1
        all_reduce(*args, **options)

    Group.all_reduce = counted
    for length in 1, 9, 9, 3:
        collectives.append(0)
        computed = {}
        plan = SumPlan(group.nodes, 2, 1)
        for number in plan.share(group.rank):  # of the three ranks, one has nothing to send
            items = [("a", torch.tensor(2**40 + 1)), ("b", torch.full((length,), number + 0.5))]
            computed[number] = dict(reversed(items) if number else items)
        results, votes = exchange.exchange(computed, plan, group.rank == 2, False)
        assert results["a"].tolist() == [2**40 + 1] * 2
        assert results["b"].tolist() == [[0.5] * length, [1.5] * length]
        assert votes == [True, False]
    Group.all_reduce = all_reduce

    for odd in {"b": torch.ones(2)}, {"a": torch.ones(500)}, {"a": torch.ones(2, 1)}:
        plan = SumPlan(group.nodes, 5, 1)
        computed = {n: odd if n == 4 else {"a": torch.ones(2)} for n in plan.share(group.rank)}
        with pytest.raises(ft.InputError) as error:
            exchange.exchange(computed, plan)
        errors.append(str(error.value))

    # On a GPU a count stays a tensor. This takes that path on the CPU.
    gradients_by_count = []
    model = Routed()
    sharding.shard(model, model.layers, ft.ParallelConfig(min_unit_mb=0), group)
    sharding.initialise(model.named_parameters(), fill, seed=0)
    gradients = Gradients(model, ft.ParallelConfig(), group, warn=print)
    for as_count in float, torch.clone:
        for number in gradients.micro_batches(5):
            x, mask = samples_at(2 * number, 2)
            gradients.add(loss_and_metrics(model, x, mask)[0], as_count(mask.sum()))
        gradients_by_count.append([p.grad.full_tensor() for p in model.parameters()])
    assert all(map(torch.equal, *gradients_by_count))  # a NaN would equal nothing
    return collectives, errors


@pytest.mark.job
def test_results_take_one_collective_and_every_rank_learns_of_a_disagreement():
    errors = [
        f"batch 0 gives (a of shape [2]), but batch 4 gives ({odd}). Agree"
        for odd in ("b of shape [2]", "a of shape [500]", "a of shape [2, 1]")
    ]
    assert on_ranks(3, exchange_on_a_rank) == [[[1, 2, 1, 1], errors]] * 3


@pytest.mark.parametrize("tokens", [3, 3.0, np.int64(3), torch.tensor(3), torch.tensor(3.0)])
def test_a_count_may_be_any_kind_of_number(tokens):
    assert token_count(tokens) == 3


@pytest.mark.parametrize(
    "tokens", [True, "3", [3], torch.tensor([3]), torch.tensor(True), torch.tensor(3).bfloat16()]
)
def test_a_count_of_another_type_is_refused(tokens):
    with pytest.raises(ft.InputError, match="tokens must be one whole number"):
        token_count(tokens)


@pytest.mark.parametrize("count", [-1.0, 2.5, math.nan, math.inf])
def test_a_count_with_an_impossible_value_is_refused(count):
    with pytest.raises(ft.InputError, match="micro-batch 1 gives"):
        StepMeans.of({"loss": torch.ones(2), "tokens": torch.tensor([3, count])})


@pytest.mark.parametrize(
    "metrics",
    [[1], {1: 1}, {"": 1}, *({"z": z} for z in ("1", None, np.array("1"), torch.ones(0), 1j))],
)
def test_a_metric_that_is_no_named_number_is_refused(metrics):
    with pytest.raises(ft.InputError, match="metric"):
        results_of(torch.ones(()), None, metrics)


def test_without_counts_metrics_are_plain_means_of_the_values_as_they_were_given():
    reused = torch.zeros(2, dtype=torch.float64)
    given = []
    for loss in 1.0, 2.0:
        reused += 1
        given.append(results_of(torch.tensor(loss), None, {"load": reused, "loss": 4 * loss}))
    means = StepMeans.of({name: torch.stack([each[name] for each in given]) for name in given[0]})
    assert (means.loss, means.tokens) == (1.5, None)
    assert {k: v.tolist() for k, v in means.metrics.items()} == {"load": [1.5, 1.5], "loss": 6}
