"""The objects of torch that go with an optimizer, and that a session is never shown.

A repeated step would not reveal these. An unsaved scheduler may first change the rate a thousand
steps after a restore, and a `GradScaler` gives the same wrong result every time. So we look for
them among the objects that this worker has made.
"""

import gc
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from torch import nn
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from ft.base.errors import InputError

T = TypeVar("T")

COPY_ADVICE = (
    "For an average of the weights, keep a dict of their clones in the state, as in "
    "docs/own-loop.md. For a second model, put both in one nn.Module before session.shard()"
)
_DEEPEST_IN_STATE = 6  # a list of schedulers, in a scheduler, in an object of the loop's, and so on


class Companions:
    """Make this just before the loop's first step."""

    def __init__(self) -> None:
        kinds = GradScaler, AveragedModel, LRScheduler
        self._objects = [each for each in gc.get_objects() if issubclass(type(each), kinds)]

    def refuse_unusable(self) -> None:
        if any(scaler.is_enabled() for scaler in self._all(GradScaler)):
            raise InputError(
                "a GradScaler would make step.loss and step.grad_norm wrong. Remove it, or give it "
                'enabled=False: ParallelConfig(precision="bf16") needs no scaler'
            )
        for average in self._all(AveragedModel):
            if not all(isinstance(parameter, DTensor) for parameter in average.parameters()):
                raise InputError(f"an AveragedModel cannot follow a sharded model. {COPY_ADVICE}")

    def unsaved_scheduler(self, state: Mapping[str, Any]) -> str | None:
        """Describe a scheduler that is not in `state` although its optimizer is, if any."""
        optimizers = {id(part) for part in state.values()}
        unsaved = [s for s in self._all(LRScheduler) if id(vars(s).get("optimizer")) in optimizers]
        holders = list(state.values())
        for _ in range(_DEEPEST_IN_STATE):
            saved = {id(holder) for holder in holders}
            unsaved = [scheduler for scheduler in unsaved if id(scheduler) not in saved]
            if not unsaved:
                return None
            holders = [each for holder in holders for each in _held_by(holder)]
        return (
            f"the scheduler {type(unsaved[-1]).__name__} is not saved, so a restart would reset "
            "it. Add it to the state that session.restore() is given"
        )

    def _all(self, kind: type[T]) -> list[T]:
        return [each for each in self._objects if isinstance(each, kind)]


def _held_by(holder: Any) -> Iterable[Any]:
    """Return a container's items, or an object's attributes."""
    if isinstance(holder, Mapping):
        return holder.values()
    if isinstance(holder, list | tuple):
        return holder
    if isinstance(holder, nn.Module | Optimizer | type | ModuleType):
        return ()
    return vars(holder).values() if hasattr(holder, "__dict__") else ()
