"""A standby's warm-up: one step of a small copy of the model, so that a restart need not compile.

A forked worker already has the imports. It still needs a device context, loaded kernels and
compiled blocks, and those belong to one process. A standby gets them while the job trains, and
takes a rank at the next restart. `launcher/local/standbys.py` starts it, and gives it that rank.
"""

import contextlib
import contextvars
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from ft.base.errors import InputError
from ft.parallel import compile_cache, device, sharding
from ft.parallel.group import Group
from ft.session.options import Options
from ft.watchdog import hang_dump

BLOCKS = 2  # the first block's input differs from the others', so it may need its own code
_NICENESS = 10  # about a tenth of a core that training wants too, and all of an idle one


class Standby:
    """What a warm-up function gets in place of a `Session`. It can neither read nor change the run.

    The function should build the model, shard it here, and make a forward pass, a backward pass
    and an update. Its inputs need the shapes and types of a real micro-batch, but any values do.

    Attributes:
        group: A private group, with this process as its only rank.
        settings: This launch's settings, as in `Session.settings`.
    """

    def __init__(self, spec: Options, group: Group) -> None:
        self.group = group
        self.settings = spec.decision_settings(spec.config())
        self._spec = spec

    def shard(
        self,
        model: nn.Module,
        blocks: Iterable[nn.Module] = (),
        init: sharding.Initialiser | None = None,
        activations: int = 0,
    ) -> None:
        """Like `Session.shard`, but first remove all blocks from the model except the first two.

        Give it the whole model on the meta device, and the same arguments as in training.
        """
        blocks = list(blocks)
        _remove(model, blocks[BLOCKS:])
        unfilled = {name for name, tensor in sharding.named_tensors(model) if tensor.is_meta}
        if unfilled and init is None:
            raise InputError("the model is on the meta device, so standby.shard() needs `init`")
        sharding.shard(model, blocks[:BLOCKS], self._spec.parallel, self.group, activations)
        if init:
            tensors = [(name, t) for name, t in sharding.named_tensors(model) if name in unfilled]
            sharding.initialise(tensors, init, self._spec.seed)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Like `Session.to_device`."""
        return device.to_device(tensor, self.group.device)


def warm_up(spec: Options, function: Callable[[Standby], None]) -> None:
    """Claim this standby's device, run the warm-up `function` on it, and free the memory again."""
    local_rank = int(os.environ["LOCAL_RANK"])
    claimed = device.claim(spec.device_type, local_rank)
    # A thread inherits the priority of the one that starts it. So start the threads that training
    # will need, those of the device's driver and of the backward pass, from this one.
    torch.ones(1, device=claimed, requires_grad=True).sum().backward()
    compile_cache.begin_warm_up()

    def run_small_copy() -> None:
        device.claim(spec.device_type, local_rank)  # torch keeps this choice for each thread
        torch.set_num_threads(spec.threads)
        with contextlib.closing(Group.alone(claimed)) as group:
            function(Standby(spec, group))
        compile_cache.end_warm_up()

    with device.leaving_room_for_training(claimed):
        _run_at_low_priority(run_small_copy)
    gc.collect()  # FSDP's hooks keep the model alive in reference cycles
    device.release_memory(claimed)
    gc.freeze()  # or each later collection would walk through all that the compiler has made
    hang_dump.ignore_collectives_so_far()


def load_compiler(standby: Standby) -> None:
    """The warm-up of a loop that has none of its own. It cannot know the model."""
    values = torch.ones(8, device=standby.group.device, requires_grad=True)
    device.compile_repeatably(_square_and_add)(values).backward()


def _square_and_add(values: Tensor) -> Tensor:
    return values.square().sum()


def _remove(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Take `blocks` out of the lists, dicts and sequences of the model that hold them."""
    unwanted = set(blocks)
    for container in list(model.modules()):
        if isinstance(container, nn.ModuleList | nn.Sequential):
            for index in reversed(range(len(container))):
                if container[index] in unwanted:
                    del container[index]
        elif isinstance(container, nn.ModuleDict):
            for name in [name for name, block in container.items() if block in unwanted]:
                del container[name]
    if unwanted.intersection(model.modules()):
        raise InputError(
            f"standby.shard() keeps only {BLOCKS} blocks, and can remove others only from a "
            "ModuleList, a ModuleDict or a Sequential. Build the model with fewer blocks"
        )


def _run_at_low_priority(action: Callable[[], None]) -> None:
    """Run `action` on another thread. The main thread could not get its priority back."""
    # torch keeps the compiler's settings in context variables, which a new thread would not have.
    context = contextvars.copy_context()
    _low_priority_thread().submit(context.run, action).result()


@functools.cache
def _low_priority_thread() -> ThreadPoolExecutor:
    """A thread that lives as long as the process.

    Without a GPU, a CUDA build of torch 2.11 crashes if the first thread that has used a fake
    tensor has ended. FSDP and the compiler both use them.
    """

    def lower_priority() -> None:
        with contextlib.suppress(OSError):  # only on Linux does a thread have its own priority
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)

    return ThreadPoolExecutor(1, "warm-up", initializer=lower_priority)
