"""Turning the state that a loop gives to `Session.restore` into parts that can be saved."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ft.base.errors import InputError
from ft.checkpoint.format.state import Parts as Parts


class _DictPart:
    """Lets a plain dict be a part. A restore fills its tensors and replaces its other values."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def state_dict(self) -> dict[str, Any]:
        return self._values

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._values.update(state)


def parts_of(state: Mapping[str, Any], own_parts: Parts, model: nn.Module) -> Parts:
    """Check the loop's `state`, and join it with the parts that the session itself saves."""
    if not any(part is model for part in state.values()):
        raise InputError('the state must hold the sharded model, as in {"model": model}')
    parts = {}
    for name, part in state.items():
        if name in own_parts or not str(name).isidentifier():
            taken = " or ".join(own_parts)
            raise InputError(f"a part of the state needs a plain name, not {name!r}, {taken}")
        if isinstance(part, dict):
            parts[name] = _DictPart(part)
        elif hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            parts[name] = part
        else:
            raise InputError(
                f"cannot save {name}, a {type(part).__name__}: put it in a dict, or give it "
                "state_dict and load_state_dict"
            )
    return {**parts, **own_parts}
