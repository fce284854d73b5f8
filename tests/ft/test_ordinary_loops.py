"""What an ordinary PyTorch loop does is exact, or is refused by name."""

import copy
import threading
from functools import partial

import pytest
import torch
from support import field
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import ft
from ft import harness

pytestmark = pytest.mark.job
CHECKED = ft.AuditConfig(every=5)


class Net(nn.Module):
    def __init__(self, count=2):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def loss_of(model):
    x = torch.randn(8, 7)
    return (model(x).float() - x.sin()).square().mean()


class Habit:
    """Something that a loop does. The same hooks run in a session, and in plain PyTorch."""

    def build(self):
        return Net()

    def optimizer(self, model):
        return optim.AdamW(model.parameters(), lr=0.02)

    def state(self, model, optimizer):
        return {}

    def before_update(self, number, model, optimizer):
        pass

    def after_update(self, number, model, optimizer):
        pass


def train(session, habit, steps=10):
    model = habit.build()
    session.shard(model, model.layers)
    optimizer = habit.optimizer(model)
    session.restore({"model": model, "optim": optimizer, **habit.state(model, optimizer)})
    for step in session.steps(steps):
        for _ in step.micro_batches(3):
            step.backward(loss_of(model))
        if step.synchronize().is_spike:
            return session.roll_back()
        habit.before_update(step.number, model, optimizer)
        optimizer.step()
        habit.after_update(step.number, model, optimizer)
        step.log()
        session.checkpoint()
    return session.finish()


def plain_weights(habit, steps=10):
    ft.seed_all(0, "build")
    model = habit.build()
    optimizer = habit.optimizer(model)
    habit.state(model, optimizer)
    for number in range(1, steps + 1):
        model.zero_grad()
        for position in range(3 * number - 3, 3 * number):
            ft.seed_all(0, "train", position)
            (loss_of(model) / 3).backward()
        habit.before_update(number, model, optimizer)
        optimizer.step()
        habit.after_update(number, model, optimizer)
    return model.state_dict()


class AddedGroup(Habit):
    def optimizer(self, model):
        return optim.AdamW(model.layers[1].named_parameters(), lr=0.02)

    def after_update(self, number, model, optimizer):
        if number == 4:
            added = {"lr": 0.005, "amsgrad": True, "betas": (0.8, 0.9)}
            parameters = list(model.layers[0].named_parameters("first"))
            optimizer.add_param_group({"params": parameters, **added})


class FreezeAndThaw(Habit):
    def build(self):
        model = Net(3)
        model.layers[0].requires_grad_(False)
        return model

    def optimizer(self, model):
        model.layers[2].bias.requires_grad_(False)
        return super().optimizer(model)

    def after_update(self, number, model, optimizer):
        if number == 2:
            model.layers[0].requires_grad_(True)
        if number in (5, 8):
            model.layers[1].requires_grad_(number == 8)


class PassBeforeUpdate(Habit):
    def before_update(self, number, model, optimizer):
        with torch.no_grad():
            model(torch.ones(1, 7))

    after_update = before_update


class SharedWeights(Habit):
    def build(self):
        model = Net(4)
        model.layers[1].weight = model.layers[0].weight
        model.layers.append(model.layers[2])
        return model


@pytest.mark.parametrize("habit", [AddedGroup, FreezeAndThaw, PassBeforeUpdate, SharedWeights])
def test_it_means_what_it_does_in_plain_pytorch_on_any_ranks_and_through_kills(run_loop, habit):
    loop = partial(train, habit=habit())
    calm = run_loop(loop, ranks=1, name="calm", audit=ft.AuditConfig(0), inject=None).run
    kills = [ft.Fault("kill", 7), ft.Fault("kill", 9, rank=1)]
    hurt = run_loop(loop, audit=CHECKED, inject=kills).run
    assert len(hurt.events("restore")) == 2
    assert not hurt.events("mismatch", "corruption", "warning")
    assert harness.first_difference(calm.path, hurt.path) is None
    saved = harness.final_state(calm.path)
    for name, weight in plain_weights(habit()).items():
        torch.testing.assert_close(saved[f"model.{name}"], weight, rtol=1e-4, atol=1e-5)


def test_a_block_that_began_frozen_gets_fp32_gradients_from_bf16_passes(run_loop):
    loop = partial(train, habit=FreezeAndThaw())
    bf16 = ft.ParallelConfig(min_unit_mb=0, precision="bf16", transport="gloo")
    calm = run_loop(loop, ranks=1, name="calm", parallel=bf16).run
    hurt = run_loop(loop, parallel=bf16, inject=[ft.Fault("kill", 7)]).run
    assert harness.first_difference(calm.path, hurt.path) is None


def in_sequence(optimizer):
    first = lr_scheduler.LinearLR(optimizer, total_iters=3)
    return lr_scheduler.SequentialLR(optimizer, [first, SCHEDULERS["MultiStepLR"](optimizer)], [3])


def chained(optimizer):
    both = [SCHEDULERS[name](optimizer) for name in ("MultiStepLR", "ExponentialLR")]
    return lr_scheduler.ChainedScheduler(both)


ARGUMENTS = {
    "ConstantLR": {"total_iters": 7},
    "CosineAnnealingLR": {"T_max": 7},
    "CosineAnnealingWarmRestarts": {"T_0": 3, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.001, "max_lr": 0.05, "step_size_up": 3},
    "ExponentialLR": {"gamma": 0.9},
    "LambdaLR": {"lr_lambda": lambda n: 1 / (n + 1)},
    "LinearLR": {"total_iters": 8},
    "MultiStepLR": {"milestones": [2, 6, 8]},
    "MultiplicativeLR": {"lr_lambda": lambda n: 1 - 0.01 * n},
    "OneCycleLR": {"max_lr": 0.05, "total_steps": 11},
    "PolynomialLR": {"total_iters": 12},
    "ReduceLROnPlateau": {"patience": 2},
    "StepLR": {"step_size": 4},
}
SCHEDULERS = {
    **{name: partial(getattr(lr_scheduler, name), **given) for name, given in ARGUMENTS.items()},
    "SequentialLR": in_sequence,
    "ChainedScheduler": chained,
    "SWALR": partial(swa_utils.SWALR, swa_lr=0.001, anneal_epochs=8),
}


def with_every_scheduler(session):
    model = Net(len(SCHEDULERS))
    session.shard(model)
    optimizers = [optim.Adam(layer.parameters(), lr=0.02) for layer in model.layers]
    made = zip(SCHEDULERS.items(), optimizers, strict=True)
    schedulers = {name: make(optimizer) for (name, make), optimizer in made}
    named = {f"optim{number}": optimizer for number, optimizer in enumerate(optimizers)}
    session.restore({"model": model, **named, **schedulers})
    for step in session.steps(10):
        for _ in step.micro_batches(1):
            step.backward(loss_of(model))
        step.synchronize()
        for name, scheduler in schedulers.items():
            scheduler.optimizer.step()
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        step.log(
            **{name: each.optimizer.param_groups[0]["lr"] for name, each in schedulers.items()}
        )
        session.checkpoint()
    return session.finish()


def test_every_scheduler_of_torch_resumes_exactly(run_loop):
    assert set(lr_scheduler.__all__) - {"LRScheduler"} <= SCHEDULERS.keys()
    calm = run_loop(with_every_scheduler, ranks=1, name="calm", audit=ft.AuditConfig(0)).run
    hurt = run_loop(with_every_scheduler, ranks=1, audit=CHECKED, inject=[ft.Fault("kill", 8)])
    assert hurt.run.events("restore")
    assert not hurt.run.events("mismatch", "corruption", "warning")
    assert harness.first_difference(calm.path, hurt.run.path) is None


class UnsavedScheduler(Habit):
    """Its first change of the rate is far beyond any repeated step."""

    def state(self, model, optimizer):
        self.scheduler = lr_scheduler.StepLR(optimizer, 1000)
        return {}


class SchedulerInAnObject(UnsavedScheduler):
    def state(self, model, optimizer):
        return super().state(model, optimizer) | {"habit": self}

    def state_dict(self):
        return {"scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        self.scheduler.load_state_dict(state["scheduler"])


class Scaler(Habit):
    def state(self, model, optimizer):
        self.scaler = torch.amp.GradScaler("cpu")
        return {}


class AssignedData(Habit):
    def after_update(self, number, model, optimizer):
        model.layers[1].weight.data = model.layers[1].weight.data.clamp(-0.1, 0.1)


class Adafactor(Habit):
    def optimizer(self, model):
        return optim.Adafactor(model.parameters())


class AverageOfTheShardedModel(Habit):
    def state(self, model, optimizer):
        return {"average": swa_utils.AveragedModel(model)}


class AverageFromBeforeTheSharding(Habit):
    def build(self):
        model = Net()
        self.average = swa_utils.AveragedModel(copy.deepcopy(model))
        return model


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (UnsavedScheduler, "the scheduler StepLR is not saved"),
        (Scaler, "a GradScaler would make step.loss and step.grad_norm wrong"),
        (AssignedData, "replaced layers.1.weight by assigning to its .data"),
        (Adafactor, "Adafactor cannot update shards"),
        (AverageOfTheShardedModel, "as copy.deepcopy and AveragedModel do"),
        (AverageFromBeforeTheSharding, "an AveragedModel cannot follow a sharded model"),
    ],
)
def test_what_cannot_work_is_refused_by_name_with_no_restart(run_loop, habit, message):
    outcome = run_loop(partial(train, habit=habit()), ranks=1, status=2)
    assert message in outcome.output
    assert len(outcome.run.events("start")) == 1


def test_a_scheduler_inside_a_saved_object_is_saved(run_loop):
    run = run_loop(partial(train, habit=SchedulerInAnObject(), steps=1), ranks=1).run
    assert field(run, "finish") == [1]


def clips_too_late(session):
    model = Net()
    session.shard(model)
    session.restore({"model": model, "optim": optim.SGD(model.parameters())})
    for step in session.steps(1):
        for _ in step.micro_batches(1):
            step.backward(loss_of(model))
        step.synchronize()
        for parameter in model.parameters():
            parameter.grad /= 1024
        step.clip(1.0)


def thaws_under_ft_optimizer(session):
    model = FreezeAndThaw().build()
    session.shard(model)
    optimizer = ft.Optimizer(model, ft.OptimConfig())
    model.requires_grad_(True)
    optimizer.step(0.1, grad_norm=1.0)


def misses_a_buffer(session, dtype):
    with torch.device("meta"):
        model = Net()
        model.register_buffer("zeros", torch.zeros(3, dtype=dtype))
        model.register_buffer("mask", torch.ones(3, dtype=dtype))
    session.shard(model, init=lambda name, tensor: name == "mask" or tensor.zero_())


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (clips_too_late, "Call step.clip() before any such change"),
        (thaws_under_ft_optimizer, "ft.Optimizer cannot follow layers.0.weight"),
        (partial(misses_a_buffer, dtype=torch.int64), "values of mask were not filled in"),
        (partial(misses_a_buffer, dtype=torch.bool), "values of mask were not filled in"),
    ],
)
def test_so_is_what_would_give_a_wrong_result_silently(run_loop, loop, message):
    assert message in run_loop(loop, ranks=1, status=2).output


def saves_on_rank_0(session):
    model = Net()
    session.shard(model)
    session.restore({"model": model})
    for step in session.steps(3):
        for _ in step.micro_batches(2):
            step.backward(loss_of(model))
        step.synchronize()
        step.log()
        session.checkpoint()
    if session.group.rank == 0:
        model.layers[0].weight.full_tensor()
    threading.Event().wait()


def test_a_hang_after_the_loop_is_reported_at_its_step_and_phase(run_loop):
    options = {
        "watchdog": ft.WatchdogConfig(timeout=3.0),
        "launch": ft.LaunchConfig(2, max_restarts=0),
    }
    (hang,) = run_loop(saves_on_rank_0, status=1, **options).run.events("hang")
    assert (hang["step"], hang["phase"]) == (3, "finish")
