"""Muon against torch's, and against itself on other numbers of ranks."""

import dataclasses
import hashlib

import pytest
import torch
from support import on_ranks
from torch import nn

import ft
from ft.optim import muon
from ft.parallel import device, sharding

pytestmark = pytest.mark.job

STEPS = 4
LR = 0.02
CONFIG = ft.OptimConfig(name="muon", muon_lr_ratio=2.0, clip=0)


class Uneven(nn.Module):
    """Tall, wide and square matrices, with fewer rows than ranks in one, and one that is frozen."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(7, 37)
        sizes = [(37, 70), (70, 2), (2, 19), (19, 19), (19, 19), (19, 33)]
        self.layers = nn.ModuleList(nn.Linear(*size) for size in sizes)
        self.layers[4].weight.requires_grad = False


def fill(name, tensor):
    tensor.normal_(std=0.3)


def train(group, bf16=False, replicas=1):
    """Make some updates from random gradients, and return the state as whole tensors."""
    with torch.device("meta"):
        model = Uneven()
    group = dataclasses.replace(group, replicas=replicas)
    config = ft.ParallelConfig(min_unit_mb=0, reduce="native")
    sharding.shard(model, model.layers, config, group)
    sharding.initialise(model.named_parameters(), fill, seed=0)
    with pytest.MonkeyPatch.context() as patch:
        if bf16:
            patch.setattr(device, "compute_dtype", lambda *_: torch.bfloat16)
        optimizer = ft.Optimizer(model, CONFIG, model.layers)
    for step in range(STEPS):
        set_gradients(model, step)
        optimizer.step(LR, grad_norm=1.0)
    state = {name: weight.full_tensor().detach() for name, weight in model.named_parameters()}
    for name, own in optimizer.state_dict()["state"].items():
        if "momentum_buffer" in own:
            assert own["momentum_buffer"].placements == model.get_parameter(name).placements
            state[f"momentum of {name}"] = own["momentum_buffer"].full_tensor()
    return state


def set_gradients(model, step):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for parameter in trained.values():
        parameter.grad = torch.zeros_like(parameter)
    sharding.initialise(((name, p.grad) for name, p in trained.items()), fill, seed=step + 1)


def digests(group):
    """Also returns the shapes of the matrices that this rank has orthogonalized."""
    shapes = []

    def spy(matrix, newton_schulz=muon.newton_schulz):
        shapes.append(list(matrix.shape))
        return newton_schulz(matrix)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "newton_schulz", spy)
        states = [train(group)]
    states += [train(group, bf16=True), train(group, replicas=2 if group.size == 4 else 1)]
    content = [b"".join(tensor.numpy().tobytes() for tensor in s.values()) for s in states]
    return [hashlib.sha256(each).hexdigest() for each in content], shapes


def test_any_number_of_ranks_shares_the_work_and_gives_the_same_bits():
    [(expected, all_shapes)] = on_ranks(1, digests)
    assert len(all_shapes) == 5 * STEPS
    assert expected[0] != expected[1]
    for count in 3, 4:
        results = on_ranks(count, digests)
        assert [found for found, _ in results] == [expected] * count
        assert sorted(shape for _, shapes in results for shape in shapes) == sorted(all_shapes)
        assert max(len(shapes) for _, shapes in results) == 2 * STEPS


def compare_with_torch(group):
    plain = Uneven()
    sharding.initialise(plain.named_parameters(), fill, seed=0)
    first = {name: weight.detach().clone() for name, weight in plain.named_parameters()}
    matrices = [layer.weight for layer in plain.layers if layer.weight.requires_grad]
    vectors = [weight for weight in plain.parameters() if weight.dim() == 1]
    theirs = torch.optim.Muon(matrices, lr=2 * LR, adjust_lr_fn="match_rms_adamw")
    groups = [{"params": [plain.first.weight]}, {"params": vectors, "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(STEPS):
        set_gradients(plain, step)
        theirs.step()
        adamw.step()

    errors = {}
    for bf16 in True, False:
        ours = train(group, bf16)
        for name, weight in plain.named_parameters():
            if weight.requires_grad:
                error = (ours[name] - weight).norm() / (weight - first[name]).norm()
                errors[f"{name} {bf16}"] = error.item()
            else:
                assert torch.equal(ours[name], weight)
            if weight in theirs.state:
                momentum = theirs.state[weight]["momentum_buffer"]
                torch.testing.assert_close(ours[f"momentum of {name}"], momentum)
    with pytest.raises(ft.InputError, match="Name the blocks"):
        sharding.shard(plain, [], ft.ParallelConfig(), group)
        ft.Optimizer(plain, CONFIG)
    return errors


def test_the_updates_are_those_of_torchs_muon_and_adamw():
    [errors] = on_ranks(1, compare_with_torch)
    for name, error in errors.items():
        is_muon = name.startswith("layers") and "weight" in name
        if not is_muon:
            assert error < 1e-5, name
        elif name.endswith("True"):
            assert error < 0.005, name  # one more rounding to bf16, as the update is scaled
        else:
            assert error < 0.05, name  # torch orthogonalizes in bf16 on the CPU too
