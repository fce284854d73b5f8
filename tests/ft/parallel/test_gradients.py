"""The sharded step against a plain PyTorch loop, and on models that are awkward on purpose."""

import math
import os
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
from support import on_ranks, resume
from torch import nn

import ft
import gpt
from ft import WatchdogConfig
from ft.launcher import agent
from ft.parallel import device, sharding
from ft.parallel.grad_norm import Squares, grad_norm, gradients_of
from ft.parallel.gradients import Gradients
from ft.parallel.group import STORE_FILE, Group
from ft.records import run_lock

pytestmark = pytest.mark.job

COUNT = 5


def fill(name, tensor):
    tensor.normal_(std=0.3) if tensor.is_floating_point() else tensor.zero_()


def sharded(make, group, warn=print, **settings):
    with torch.device("meta"):
        model = make()
    config = ft.ParallelConfig(min_unit_mb=0, **settings)
    sharding.shard(model, model.h, config, group)
    sharding.initialise([*model.named_parameters(), *model.named_buffers()], fill, seed=0)
    return model, Gradients(model, config, group, warn)


def loss_of(model, *position):
    ft.seed_all(0, *position)
    tokens = torch.randint(257, (2, 8))
    return model(tokens[:, :-1], tokens[:, 1:])


def make_gpt():
    return gpt.GPT(gpt.GPTConfig(2, 2, 22, 7, dropout=0.1), 257)


class Awkward(nn.Module):
    """Tied by assignment, with a parameter of fewer rows than ranks, and one that is frozen."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(257, 5)
        self.h = nn.ModuleList([nn.Linear(5, 1), nn.Linear(1, 5)])
        self.h[1].bias.requires_grad = False
        self.head = nn.Linear(5, 257, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, targets):
        x = self.embedding(tokens)
        logits = self.head(x + self.h[1](self.h[0](x).tanh()))
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def norm_of(model, group):
    return grad_norm(gradients_of(model.parameters()), group)


def compare_with_a_plain_loop(group, make, settings):
    model, gradients = sharded(make, group, **settings)
    optimizer = ft.Optimizer(model, ft.OptimConfig(clip=0.1, eps=1e-4))
    plain = make()
    sharding.initialise(plain.named_parameters(), fill, seed=0)
    by_decay = [
        {"params": [p for p in plain.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in plain.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(by_decay, lr=0.01, betas=(0.9, 0.95), eps=1e-4)
    compared = 0
    for step in range(3):
        own = []
        for number in gradients.micro_batches(COUNT):
            own.append(loss_of(model, step, number))
            gradients.add(own[-1])
        numbers = range(group.rank, COUNT, group.size)
        rows = torch.stack(own).detach()[: len(numbers), None]
        losses, _ = group.exchange_rows(rows, numbers, COUNT)
        adamw.zero_grad()
        expected = torch.stack([loss_of(plain, step, number) for number in range(COUNT)])
        expected.mean().backward()
        assert losses.flatten().tolist() == pytest.approx(expected.tolist(), rel=1e-5)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.full_tensor(), theirs, rtol=1e-5, atol=1e-5)
            if theirs.requires_grad:
                torch.testing.assert_close(
                    ours.grad.full_tensor(), theirs.grad, rtol=1e-4, atol=1e-6
                )
                compared += 1
        norm, clipped = norm_of(model, group), nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        assert norm == pytest.approx(clipped.item(), rel=1e-5)
        optimizer.step(0.01, norm)
        adamw.step()
    return compared


@pytest.mark.parametrize(
    ("ranks", "make", "settings"),
    [
        (1, make_gpt, {}),
        (3, make_gpt, {"zero": 2}),
        (3, make_gpt, {"zero": 3}),
        (3, make_gpt, {"reduce": "native"}),
        (3, Awkward, {}),
    ],
)
def test_gradients_and_updates_match_a_plain_loop(ranks, make, settings):
    trained = sum(p.requires_grad for p in make().parameters())
    assert on_ranks(ranks, compare_with_a_plain_loop, make, settings) == [3 * trained] * ranks


def train_awkward(group, folder, steps):
    """Resume, make the steps, and save."""
    model, gradients = sharded(Awkward, group)
    optimizer = ft.Optimizer(model, ft.OptimConfig())
    config = ft.CheckpointConfig(memory_every=0)
    checkpoints = resume(group, folder, config, {"model": model, "optim": optimizer})[1]
    for step in steps:
        for number in gradients.micro_batches(COUNT):
            gradients.add(loss_of(model, step, number))
        optimizer.step(0.01, norm_of(model, group))
    checkpoints.finish(steps[-1])
    assert model.head.weight is model.embedding.weight
    return checkpoints.digest_together(steps[-1])


def test_tied_weights_and_empty_shards_through_2_4_3_and_1_ranks(tmp_path):
    for step, ranks in enumerate([2, 4, 3, 1], start=1):
        digests = on_ranks(ranks, train_awkward, tmp_path / "run", [step])
    assert digests == on_ranks(1, train_awkward, tmp_path / "calm", [1, 2, 3, 4])


def poison_the_idle_slot(group):
    model, gradients = sharded(Awkward, group)
    for number in gradients.micro_batches(1):
        gradients.add(loss_of(model, number) * (math.nan if group.rank else 1))
    return norm_of(model, group)


def test_an_idle_ranks_nan_stays_out_of_the_sum():
    assert on_ranks(2, poison_the_idle_slot) == on_ranks(1, poison_the_idle_slot) * 2


class WithBatchNorm(Awkward):
    def __init__(self):
        super().__init__()
        self.h[0] = nn.Sequential(nn.BatchNorm1d(7), self.h[0])


class WithExperts(Awkward):
    def __init__(self):
        super().__init__()
        self.experts = nn.ParameterList([torch.empty(3), torch.empty(9)])

    def forward(self, tokens, targets):
        return super().forward(tokens, targets) * self.experts[int(tokens[0, 0]) % 2].sum()


def one_step(group, make, reduce):
    model, gradients = sharded(make, group, reduce=reduce)
    passes = 0
    for number in gradients.micro_batches(COUNT):
        gradients.add(loss_of(model, number))
        passes += 1
    return passes


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("make", "reason"), [(WithBatchNorm, "changes its buffer"), (WithExperts, "leaves parameters")]
)
def test_models_that_cannot_keep_the_promise_are_refused(ranks, make, reason):
    with pytest.raises(ft.InputError, match=reason):
        on_ranks(ranks, one_step, make, "ordered")


def warnings_of_two_steps(group, make):
    warnings = []
    model, gradients = sharded(make, group, warnings.append, reduce="native")
    for step in range(2):
        for number in gradients.micro_batches(COUNT):
            gradients.add(loss_of(model, step, number))
    return warnings


def test_native_reduction_warns_once_of_a_buffer_that_changes():
    (warning,) = on_ranks(2, warnings_of_two_steps, WithBatchNorm)[0]
    assert "h.0.0.running_mean" in warning
    assert "may differ after a restart" in warning


class WithEqualExperts(WithExperts):
    """The ranks' messages have the same size, so FSDP would add one expert to the other."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ParameterList([torch.empty(4), torch.empty(4)])


class WithIdleExpert(WithExperts):
    def forward(self, tokens, targets):
        return Awkward.forward(self, tokens, targets) * self.experts[0].sum()


@pytest.mark.parametrize("make", [WithExperts, WithEqualExperts])
def test_native_reduction_refuses_ranks_that_use_different_parameters(make):
    with pytest.raises(ft.InputError, match=r"disagree on whether experts\.0 has a gradient"):
        on_ranks(2, one_step, make, "native")


def test_native_reduction_takes_a_parameter_that_no_rank_uses():
    assert on_ranks(2, one_step, WithIdleExpert, "native") == [3, 3]


def collectives_of_a_later_step(group):
    """Count the small collectives, which FSDP's all-gathers and reduce-scatters are not."""
    model, gradients = sharded(WithIdleExpert, group, reduce="native")
    calls = []
    for step in range(2):
        for number in gradients.micro_batches(COUNT):
            gradients.add(loss_of(model, step, number))
        for name in "all_reduce", "all_gather", "broadcast":
            real = getattr(dist, name)
            setattr(dist, name, lambda *a, real=real, **k: calls.append(1) or real(*a, **k))
    return len(calls)


def test_native_reduction_makes_no_collective_of_its_own_in_a_micro_batch():
    assert on_ranks(2, collectives_of_a_later_step) == [0, 0]


class FollowsTheAdvice(WithExperts):
    def __init__(self):
        super().__init__()
        self.h[0] = nn.Sequential(nn.BatchNorm1d(7, track_running_stats=False), self.h[0])

    def forward(self, tokens, targets):
        return super().forward(tokens, targets) + sum(0 * expert.sum() for expert in self.experts)


def norm_after_a_step(group, make):
    model, gradients = sharded(make, group)
    for number in gradients.micro_batches(COUNT):
        gradients.add(loss_of(model, number))
    return norm_of(model, group)


def test_the_advice_in_the_refusals_keeps_the_bits():
    (one,) = on_ranks(1, norm_after_a_step, FollowsTheAdvice)
    assert on_ranks(2, norm_after_a_step, FollowsTheAdvice) == [one, one]


def keeps_what_was_loaded(group):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 5, device="meta"))
    model[1].running_mean.normal_()
    loaded = {name: tensor.clone() for name, tensor in model[:2].state_dict().items()}
    sharding.shard(model, [model[0]], ft.ParallelConfig(min_unit_mb=0), group)
    now = {
        n: t.full_tensor() if hasattr(t, "full_tensor") else t
        for n, t in model.state_dict().items()
    }
    return (
        all(torch.equal(now[name], loaded[name]) for name in loaded) and not now["2.bias"].is_meta
    )


def test_sharding_keeps_loaded_weights_and_buffers_beside_meta_tensors():
    assert on_ranks(2, keeps_what_was_loaded) == [True, True]


def train_in_two_groups(group, folder):
    """As a standby worker would: it keeps its device, and leaves one group for another."""
    first = train_awkward(group, f"{folder}/first", [1])
    group.gather(None)
    group.close()
    os.environ[STORE_FILE] += "-second"
    second = Group.connect(group.device, transport="gloo")
    assert group.shared_memory and not second.shared_memory
    assert train_awkward(second, f"{folder}/second", [1]) == first
    return ft.Exit.FINISHED


def join_and_train_in_two_groups(folder):
    return train_in_two_groups(Group.join("cpu"), folder)


def test_a_group_can_be_closed_and_another_joined(tmp_path):
    with run_lock.hold(run := ft.RunDir(tmp_path)):
        once = ft.LaunchConfig(max_restarts=0)
        assert (
            agent.launch(
                once, 2, run, join_and_train_in_two_groups, tmp_path, watchdog=WatchdogConfig()
            )
            == 0
        )
    assert (tmp_path / "second/checkpoints/step-00000001/manifest.json").exists()


def norm_cases():
    rng = torch.Generator().manual_seed(0)
    for scale in 1e-30, 1e-6, 1.0, 1e25:
        yield [torch.randn(n, generator=rng) * scale for n in (1, 2, 1001, 70001)]
    yield [torch.randn(5000, generator=rng).mul(8).exp()]  # values across 25 decades
    yield [torch.full((2**16 - 1,), 2 - 2.0**-23)]  # as near to overflow as an input can come
    yield [torch.zeros(7)]
    # Several bundles, of which the second is one tensor of many chunks.
    yield [torch.randn(n, generator=rng) / n for n in (3, 2**20 + 1, 2**19, 2**19, 5)]
    for special in math.nan, -math.inf:
        yield [torch.ones(3), torch.tensor([1.0, 2.0, special])]


def global_norm(shards, whole_numels, group):
    squares = Squares(shards, whole_numels, group)
    group.add_counts([squares.sums])
    return squares.norm()


def norms(group):
    return [
        global_norm(
            [t.tensor_split(group.size)[group.rank] for t in case], [len(t) for t in case], group
        )
        for case in norm_cases()
    ]


def test_the_norm_is_accurate_and_the_same_however_it_is_cut():
    (whole,) = on_ranks(1, norms)
    exact = [torch.cat(case).double().norm().item() for case in norm_cases()]
    assert whole == pytest.approx(exact, rel=1e-6, abs=0, nan_ok=True)
    for ranks in 2, 3:
        assert repr(on_ranks(ranks, norms)) == repr([whole] * ranks)


def norm_by_definition(tensors):
    """In exact arithmetic. These bits are released: a run that is under way depends on them."""
    bundles = []
    for tensor in tensors:
        if not bundles or len(bundles[-1]) + len(tensor) > 2**20:
            bundles.append([])
        bundles[-1] += tensor.tolist()
    squares = []
    for values in bundles:
        shift = min(63 - len(values).bit_length(), 52) // 2 - math.frexp(max(map(abs, values)))[1]
        total = sum(round(math.ldexp(value * value, 2 * shift)) for value in values)
        squares.append(float(total / Fraction(4) ** shift))
    return math.sqrt(math.fsum(squares))


@pytest.mark.parametrize("chunk", [1 << 14, 1 << 24])
def test_the_norm_has_the_bits_of_its_definition_at_any_chunk_size(chunk, monkeypatch):
    monkeypatch.setattr(device, "chunk_numel", lambda _: chunk)
    alone = Group(0, 1, torch.device("cpu"), "")
    for case in [*norm_cases(), [torch.tensor([1e-44, -3e-45])], [torch.tensor([3e38, 1.0])]]:
        if all(tensor.isfinite().all() for tensor in case):
            assert global_norm(case, [len(t) for t in case], alone) == norm_by_definition(case)


def updated(group, threads):
    """Each number of ranks leaves other elements over, beyond the last whole vector register."""
    torch.set_num_threads(threads)
    with torch.device("meta"):
        model = nn.Linear(131, 509)
    sharding.shard(model, [], ft.ParallelConfig(), group)
    sharding.initialise(model.named_parameters(), fill, seed=0)
    optimizer = ft.Optimizer(model, ft.OptimConfig())
    for step in range(4):
        for name, parameter in model.named_parameters():
            parameter.grad = torch.empty_like(parameter)
            sharding.initialise([(name, parameter.grad)], fill, seed=step + 1)
        optimizer.step(0.01, norm_of(model, group))
    return [p.full_tensor().detach().numpy().tobytes().hex() for p in model.parameters()]


@pytest.mark.parametrize("threads", [1, 3])
def test_the_update_is_the_same_however_it_is_cut(threads):
    (whole,) = on_ranks(1, updated, threads)
    for ranks in 2, 3:
        assert on_ranks(ranks, updated, threads) == [whole] * ranks
