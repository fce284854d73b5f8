"""What a step of GPT-2 124M asks of the host outside the model, counted without a GPU.

A GPU idles whenever the host waits to read from it, and while the host launches small kernels. The
count follows every tensor that would be on the GPU: the weights, and all that is made from them.
"""

import contextlib

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ft
import train
from ft.parallel import device
from ftgpt import command_line, startup

READS = {"cpu", "item", "tolist", "numpy", "equal", "__bool__", "__float__", "__int__"}


class Counts:
    def __init__(self):
        self.launches, self.reads = [], []
        self.is_counting = False
        # Storages by their address. Holding them keeps the addresses from being reused.
        self._on_device = {}

    def put_on_device(self, value):
        for storage in _storages(value):
            self._on_device[storage.data_ptr()] = storage

    def is_on_device(self, value):
        return any(storage.data_ptr() in self._on_device for storage in _storages(value))

    @contextlib.contextmanager
    def paused(self):
        was_counting, self.is_counting = self.is_counting, False
        yield
        self.is_counting = was_counting


def _storages(value):
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    local = [t._local_tensor if isinstance(t, DTensor) else t for t in tensors]
    return [tensor.untyped_storage() for tensor in local if tensor.numel()]


class CountLaunches(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if self.counts.is_counting and self.counts.is_on_device((args, kwargs)):
            self.counts.put_on_device(result)
            if function._schema.is_mutable:
                self.counts.put_on_device(args[0])
            if not function.is_view and "empty" not in str(function):
                self.counts.launches.append(str(function))
        return result


class CountReads(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name not in READS or not self.counts.is_counting or not self.counts.is_on_device(args):
            return function(*args, **(kwargs or {}))
        self.counts.reads.append(name)
        with self.counts.paused():
            return args[0].clone() if name == "cpu" else function(*args, **(kwargs or {}))


def test_the_counts_see_a_loop_over_tensors():
    counts = Counts()
    counts.put_on_device(gradients := [torch.ones(3), torch.ones(2)])
    counts.is_counting = True
    with CountLaunches(counts), CountReads(counts):
        assert sum(float(gradient.view(-1).sum()) for gradient in gradients) == 5
        assert torch.ones(2).sum().item() == 2
    assert counts.launches == ["aten.sum.default"] * 2
    assert counts.reads == ["__float__"] * 2


CODE = train.CODE


def count_the_second_step(session, cfg, corpus):
    """Runs train.py's loop, with the GPU's chunk size. The model's two passes are not counted."""
    counts = Counts()
    device.chunk_numel = lambda _: 1 << 24
    steps, loss, backward = session.steps, train.Trainer.loss, ft.Step.backward

    def uncounted_loss(trainer, batch):
        with counts.paused():
            return loss(trainer, batch)

    def uncounted_backward(step, value, *others):
        with counts.paused():
            backward(step, value, *others)
            counts.put_on_device([value, *((p, p.grad) for p in session._model.parameters)])

    def counted_steps(*args):
        for step in steps(*args):
            counts.is_counting = step.number == 2
            if step.number == 3:
                session.run.log_event("counts", launches=counts.launches, reads=counts.reads)
                raise ft.Fatal("counted")  # a finish would write 1.5 GB
            yield step

    session.steps = counted_steps
    train.Trainer.loss = uncounted_loss
    ft.Step.backward = uncounted_backward
    with CountLaunches(counts), CountReads(counts):
        return train.train(session, cfg, corpus)


@pytest.mark.job
def test_a_step_has_two_reads_and_under_a_hundred_launches(small, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    settings = [override for override in small if not override.startswith("model.n_")]
    settings += ["model=gpt2", "train.global_batch=2", "train.micro_batch=1", "launch.nproc=1"]
    settings += ["checkpoint.every=0", "checkpoint.memory_every=0", "optim.clip=0.01"]
    with pytest.raises(ft.Fatal, match="counted"):
        startup.start(
            command_line.parse_all([*settings, f"run.dir={tmp_path}"])[0], count_the_second_step
        )
    (counts,) = ft.RunDir(tmp_path).events("counts")
    assert counts["reads"] == ["cpu", "cpu"]  # the norm, and the losses
    assert {"aten._foreach_mul_.Scalar", "aten._fused_adamw_.default"} < set(counts["launches"])
    assert len(counts["launches"]) < 100
