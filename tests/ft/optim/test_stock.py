"""Optimizers from `torch.optim`, in a session."""

import gc
from functools import partial

import pytest
import torch
from support import field
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import ft
from ft import harness
from ft.optim.stock import SAME_ON_ANY_RANKS

pytestmark = pytest.mark.job

# Options that take each optimizer through more of its code.
VARIANTS = {
    optim.SGD: [{"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}],
    optim.Adam: [{"amsgrad": True}],
    optim.RMSprop: [{"momentum": 0.9, "centered": True}],
}
LISTED = [
    partial(kind, lr=0.01, weight_decay=0.1, foreach=foreach, **options)
    for kind in SAME_ON_ANY_RANKS
    for options in [{}, *VARIANTS.get(kind, [])]
    for foreach in (False, True)
]


class Layers(nn.Sequential):
    """A layer for each optimizer. On each number of ranks, a shard ends at another SIMD lane."""

    def __init__(self, count):
        super().__init__(*(nn.Linear(13, 29, bias=False) for _ in range(count)))

    def forward(self, x):
        return sum((layer(x) - 1).square().mean() for layer in self)


def train(session, makers, steps=8, clip_with_torch=False):
    model = Layers(len(makers))
    session.shard(model)
    optimizers = [make(layer.parameters()) for make, layer in zip(makers, model, strict=True)]
    schedule = optim.lr_scheduler.ExponentialLR(optimizers[0], gamma=0.9)
    named = {f"optim{number}": optimizer for number, optimizer in enumerate(optimizers)}
    session.restore({"model": model, "schedule": schedule, **named})
    for step in session.steps(steps):
        for _ in step.micro_batches(3):
            step.backward(model(torch.randn(4, 13)))
        step.synchronize()
        if clip_with_torch:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        else:
            step.clip(0.5)
        for optimizer in optimizers:
            optimizer.step()
        schedule.step()
        step.log()
        session.checkpoint()
    return session.finish()


def test_the_listed_optimizers_keep_the_bits_through_3_2_and_1_ranks(run_loop):
    calm = run_loop(partial(train, makers=LISTED), ranks=1, name="calm").run
    for ranks, steps in (3, 1), (2, 6), (1, 8):
        moved = run_loop(partial(train, makers=LISTED, steps=steps), ranks=ranks).run
    assert field(moved, "restore") == [1, 6]
    assert harness.first_difference(calm.path, moved.path) is None
    assert not moved.events("warning")

    # The same steps with no session: making the state in advance must not have changed them.
    ft.seed_all(0, "build")
    model = Layers(len(LISTED))
    optimizers = [make(layer.parameters()) for make, layer in zip(LISTED, model, strict=True)]
    schedule = optim.lr_scheduler.ExponentialLR(optimizers[0], gamma=0.9)
    for step in range(8):
        model.zero_grad()
        for position in range(3 * step, 3 * step + 3):
            ft.seed_all(0, "train", position)
            (model(torch.randn(4, 13)) / 3).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
        schedule.step()
    saved = harness.final_state(calm.path)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(saved[f"model.{name}"], weight, rtol=1e-4, atol=1e-5)


def test_other_optimizers_resume_exactly_on_the_same_ranks_and_get_a_warning(run_loop):
    makers = [partial(optim.SGD, lr=0.01, momentum=0.9, fused=True), optim.Muon]
    makers.append(partial(optim.AdamW, fused=True))
    loop = partial(train, makers=makers, clip_with_torch=True)
    calm = run_loop(loop, name="calm")
    hurt = run_loop(loop, inject=[ft.Fault("kill", 6, rank=1)]).run
    assert hurt.events("restore")
    assert harness.first_difference(calm.run.path, hurt.path) is None
    for kind in "fused AdamW", "Muon":
        assert f"the bits of {kind} may depend on the number of ranks" in calm.output
    assert "fused SGD" in calm.output
    assert calm.output.count("If it uses clip_grad_norm_") == 1


def with_settings(session, steps):
    model = Layers(2)
    session.shard(model)
    plain, scheduled = (optim.AdamW(layer.parameters(), session.settings["lr"]) for layer in model)
    schedule = optim.lr_scheduler.ExponentialLR(scheduled, gamma=0.5)
    session.restore({"model": model, "plain": plain, "scheduled": scheduled, "schedule": schedule})
    for step in session.steps(steps):
        for _ in step.micro_batches(1):
            step.backward(model(torch.randn(4, 13)))
        step.synchronize()
        plain.step()
        scheduled.step()
        step.log(plain=plain.param_groups[0]["lr"], scheduled=scheduled.param_groups[0]["lr"])
        schedule.step()
        session.checkpoint()
    return session.finish()


def test_a_new_value_for_the_constructor_takes_effect_or_gets_a_warning(run_loop):
    run_loop(partial(with_settings, steps=1), ranks=1, settings={"lr": 0.5})
    outcome = run_loop(partial(with_settings, steps=2), ranks=1, settings={"lr": 0.01})
    rows = outcome.run.steps().values()
    assert [(row["plain"], row["scheduled"]) for row in rows] == [(0.5, 0.5), (0.01, 0.25)]
    (warning,) = field(outcome.run, "warning", "message")
    assert "scheduled was built with a new lr, but keeps the checkpoint's 0.25" in warning


def measure_the_first_update(session):
    """Log the bytes of all tensors for each parameter, after the trial step and the first one."""

    def log_bytes(*_):
        tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
        storages = [tensor.untyped_storage() for tensor in tensors]
        # Those that cannot be resized lie in the buffer for snapshots.
        sizes = {own.data_ptr(): own.nbytes() for own in storages if own.resizable()}
        session.run.log_event("held", per_parameter=round(sum(sizes.values()) / 512**2))

    model = nn.Linear(512, 512, bias=False)
    session.shard(model)
    optimizer = optim.AdamW(model.parameters())
    register_optimizer_step_post_hook(log_bytes)
    session.restore({"model": model, "optim": optimizer})
    for step in session.steps(1):
        for _ in step.micro_batches(1):
            step.backward(model(torch.ones(512)).sum())
        step.synchronize()
        optimizer.step()
        step.log()
        session.checkpoint()
    return session.finish()


def test_adamw_never_holds_more_than_16_bytes_a_parameter(run_loop):
    unsaved = ft.CheckpointConfig(every=0, memory_every=0)
    run = run_loop(measure_the_first_update, ranks=1, checkpoint=unsaved).run
    assert field(run, "held", "per_parameter") == [16, 16]


def make_the_optimizer_too_early(session):
    model = Layers(1)
    optimizer = optim.AdamW(model.parameters())
    session.shard(model)
    session.restore({"model": model, "optim": optimizer})


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (make_the_optimizer_too_early, "Make the optimizer after session.shard()"),
        (partial(train, makers=[optim.LBFGS]), "LBFGS cannot update shards"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(run_loop, loop, message):
    assert message in run_loop(loop, status=2).output
