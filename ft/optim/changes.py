"""What a loop has changed about its parameters as it ran, so that a restore can do the same.

A restart builds the model and the optimizers as they were at step 0. But the loop may since have
frozen or thawed a parameter, or added a parameter group. These changes decide which tensors the
checkpoint has, so they are made again before it is loaded.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ft.optim.stock import OptimizerState

PART = "_changes"
VALUE = f"{PART}.parameters"


class ParameterChanges:
    """A part of the saved state. It is empty unless the loop has changed something.

    Args:
        model: The sharded model. Its `requires_grad` flags are set as `saved` has them.
        saved: The checkpoint's `VALUE`, or an empty dict.

    Attributes:
        optimizers: Those whose changes are saved too, by name.
    """

    def __init__(self, model: nn.Module, saved: Mapping[str, Any]) -> None:
        self.optimizers: Mapping[str, OptimizerState] = {}
        self._parameters = dict(model.named_parameters())
        self._at_step_0 = {name: p.requires_grad for name, p in self._parameters.items()}
        for name, is_trained in saved.get("requires_grad", {}).items():
            if name in self._parameters:  # if not, the restore refuses this model
                self._parameters[name].requires_grad_(is_trained)
                self._at_step_0[name] = not is_trained

    def state_dict(self) -> dict[str, Any]:
        flags = {
            name: parameter.requires_grad
            for name, parameter in self._parameters.items()
            if parameter.requires_grad != self._at_step_0[name]
        }
        of_optimizers = {name: part.changes() for name, part in self.optimizers.items()}
        changes = {"requires_grad": flags, "optimizers": _without_empty(of_optimizers)}
        return _without_empty({"parameters": _without_empty(changes)})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The constructors have used the saved value already."""


def _without_empty(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
