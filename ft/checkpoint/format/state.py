"""Splitting `state_dict`s into tensors, which go into shard files, and the rest, which is JSON."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from ft.base.errors import InputError
from ft.checkpoint.format.values import decode, encode


class Stateful(Protocol):
    """Anything that can be saved, such as a model, an optimizer or a data stream."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


Parts = Mapping[str, Stateful]  # all that a checkpoint holds, such as {"model": ..., "optim": ...}
# For each tensor's name: its whole "shape", its "dtype", and whether it is "sharded".
Description = dict[str, dict[str, Any]]

_ROW_SHARDS = ((Shard(0),), (Replicate(), Shard(0)))  # the placements of FSDP, and of HSDP


class State:
    """The present state of some named parts, under dotted names such as `model.wte.weight`.

    Checkpoints rely on two rules. A DTensor must be sharded by rows, and may change only in the
    optimizer's step. Any other tensor, and any value, must be the same on every rank.

    A new State is built for each snapshot, on the training thread, so building one must be cheap.
    """

    def __init__(self, parts: Parts) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, Any] = {}
        self._parts = parts
        self._dicts = {name: _state_dict_of(part) for name, part in parts.items()}
        # For each value, the dict and the key that it came from, so that `apply` can replace it.
        self._places: dict[str, tuple[dict[str, Any], str]] = {}
        self._collect(self._dicts, "")

    def _collect(self, node: dict[str, Any], prefix: str) -> None:
        """Sort the entries of a nested dict into tensors and values.

        Inside a part, a dict without any tensors is kept whole, as one value.
        """
        for key, value in node.items():
            name = f"{prefix}{key}"
            if isinstance(value, Tensor):
                _check_placements(name, value)
                self.tensors[name] = value
            elif isinstance(value, dict) and (not prefix or _holds_tensors(value)):
                self._collect(value, f"{name}.")
            else:
                self.values[name] = value
                self._places[name] = (node, key)

    def describe(self) -> Description:
        """Describe the whole tensors. The result is the same for any number of ranks."""
        return {
            name: {
                "shape": list(tensor.shape),
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "sharded": isinstance(tensor, DTensor),
            }
            for name, tensor in self.tensors.items()
        }

    def frozen_values(self) -> dict[str, Any]:
        """Return a deep copy of the values, as JSON can hold them."""
        frozen = {}
        for name, value in self.values.items():
            try:
                frozen[name] = encode(value)
            except TypeError as error:
                raise InputError(
                    f"cannot save {name}, as a tensor or as JSON: {error}. Keep it in lists and "
                    "dicts, or compute it from step.number and leave it out of the state"
                ) from error
        return frozen

    def apply(self, values: Mapping[str, Any]) -> None:
        """Load the parts with these values, and with `tensors`, which the caller has filled."""
        for name, (node, key) in self._places.items():
            node[key] = decode(values[name])
        for name, part in self._parts.items():
            _load(part, self._dicts[name])


def _state_dict_of(part: Stateful) -> dict[str, Any]:
    if isinstance(part, nn.Module):
        # By default torch detaches each DTensor, which takes longer than a small snapshot does.
        return part.state_dict(keep_vars=True)
    return part.state_dict()


def _load(part: Stateful, state: dict[str, Any]) -> None:
    if isinstance(part, nn.Module) and type(part).load_state_dict is nn.Module.load_state_dict:
        # Its parameters are filled already. To copy each DTensor onto itself takes a millisecond.
        filled = {id(parameter) for parameter in part.parameters()}
        rest = {key: value for key, value in state.items() if id(value) not in filled}
        part.load_state_dict(rest, strict=False)
    else:
        part.load_state_dict(state)


def _check_placements(name: str, tensor: Tensor) -> None:
    """Refuse a DTensor that is not split by rows: a shard file can hold only a range of rows."""
    if isinstance(tensor, DTensor) and tensor.placements not in _ROW_SHARDS:
        raise InputError(
            f"cannot save {name}: it has the placements {tensor.placements}, and a checkpoint "
            "holds only row shards. Give it the placements of the model's parameters, "
            "(Shard(0),) or under HSDP (Replicate(), Shard(0)), or keep it as a plain tensor "
            "that is the same on every rank"
        )


def _holds_tensors(node: dict[str, Any]) -> bool:
    return any(
        isinstance(value, Tensor) or (isinstance(value, dict) and _holds_tensors(value))
        for value in node.values()
    )
