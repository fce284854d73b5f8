"""Copies of the weights that a loop keeps, and does not save.

An average of the weights may never reach the gradient, so no repeated step shows that it is lost.
But a rehearsal builds it anew, as a failure does, and must not spoil an undisturbed run. So the
rehearsal compares these tensors too. One that never changes is built equal, and need not be saved.
"""

import gc
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor

from ft.checkpoint.format.state import Parts, State
from ft.parallel.sharding import local_rows
from ft.parallel.tensor_hash import TensorHash


class UnsavedCopies:
    """Finds the sharded tensors that have a parameter's shape. Make it just before the loop."""

    def __init__(self, parts: Parts, parameters: Sequence[Tensor]) -> None:
        self._parts = parts
        shapes = {parameter.shape for parameter in parameters}
        sharded = (each for each in gc.get_objects() if type(each) is DTensor)
        self._found = [weakref.ref(tensor) for tensor in sharded if tensor.shape in shapes]

    def hashes(self) -> set[str]:
        """Hash this rank's rows of each one that still exists, and is no part of the state."""
        saved = {_address(tensor) for tensor in State(self._parts).tensors.values()}
        alive = [tensor for reference in self._found if (tensor := reference()) is not None]
        unsaved = [tensor for tensor in alive if _address(tensor) not in saved]
        return {TensorHash([local_rows(tensor)]).hexdigest() for tensor in unsaved}


def _address(tensor: Tensor) -> int:
    return local_rows(tensor).untyped_storage().data_ptr()
