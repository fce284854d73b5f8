"""Optimizers from `torch.optim`, as state that can be saved and restored on any number of ranks.

Their own `state_dict` will not do. It is empty until the first step, so a restore has no tensors to
fill. It names parameters by number, and it holds tuples, which JSON would turn into lists.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ft.base.call_order import Call, CallOrder
from ft.base.errors import InputError
from ft.parallel import foreach
from ft.parallel.grad_norm import gradients_of
from ft.parallel.sharding import local_rows

# Unless they are fused, these give the same bits on any number of ranks. A test checks each one.
SAME_ON_ANY_RANKS = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.Adagrad,
    optim.Adadelta,
    optim.RMSprop,
)

Options = dict[str, Any]  # of one parameter group, such as {"lr": 0.01}


class OptimizerState:
    """One optimizer's state, under the names of the model's parameters."""

    def __init__(
        self, name: str, optimizer: optim.Optimizer, model: nn.Module, warn: Callable[[str], None]
    ) -> None:
        self.optimizer = optimizer
        self._warn = warn
        self._name = name
        names: dict[Tensor, str] = {p: p_name for p_name, p in model.named_parameters()}
        parameters = _parameters_of(optimizer)
        if any(parameter not in names for parameter in parameters):
            raise InputError(
                f"{name} has parameters that are not the sharded model's. Make the optimizer after "
                "session.shard(), from model.parameters()"
            )
        self._parameters = {names[parameter]: parameter for parameter in parameters}
        self._built_with = [
            {key: value for key, value in group.items() if not isinstance(value, Tensor)}
            for group in self._options()
        ]
        # These tensors describe the state, and take a checkpoint's values. A run that starts at
        # step 0 never uses them, so its first update is exactly that of a new optimizer.
        self._template = dict(zip(self._parameters, self._state_after_a_step(), strict=True))
        self._awaiting_state = [name for name, state in self._template.items() if state]

    def _state_after_a_step(self) -> list[dict[str, Any]]:
        """Each parameter's state in a copy of the optimizer that has made one step."""
        stand_ins = {id(p): _zeros_with_gradient(p) for p in _parameters_of(self.optimizer)}
        trial = copy.deepcopy(self.optimizer, memo=stand_ins)  # it has none of the hooks
        for attribute, value in vars(self.optimizer).items():
            # A scheduler replaces `step` with a wrapper that still points at the original.
            if attribute != "step":
                vars(trial).setdefault(attribute, value)
        try:
            trial.step()
        except (TypeError, NotImplementedError) as error:
            kind = type(trial).__name__
            if not _is_fused(trial):
                raise InputError(f"{self._name}: {kind} cannot update shards: {error}") from error
            self._warn(f"this torch has no fused {kind} for shards, so {self._name} runs unfused")
            for group in self.optimizer.param_groups:
                group["fused"] = False
            return self._state_after_a_step()
        return [trial.state.get(parameter, {}) for parameter in _parameters_of(trial)]

    def free_template(self) -> None:
        """Before an update: make room for the state that the optimizer is about to create."""
        self._template = {}

    def check_state_exists(self) -> None:
        """After a step: refuse if a parameter still has no state, since it could not be saved."""
        for name in self._awaiting_state:
            if not self.optimizer.state.get(self._parameters[name]):
                raise InputError(
                    f"{self._name} has no state for {name} after the first step. Call "
                    "optimizer.step() before step.log(), with no zero_grad() just before it, and "
                    "freeze parameters that get no gradient"
                )
        self._awaiting_state = []

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, parameter in self._parameters.items():
            if values := self._template.get(name) or self.optimizer.state.get(parameter):
                state[name] = values
        groups = {str(number): group for number, group in enumerate(self._options())}
        return {"state": state, "param_groups": groups, "built_with": self._built_with}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, values in state["state"].items():
            self.optimizer.state[self._parameters[name]] = values
        for number, group in enumerate(self.optimizer.param_groups):
            saved = state["param_groups"][str(number)]
            new_keys = self._newly_set(saved, state["built_with"][number], self._built_with[number])
            for key, value in saved.items():
                if key not in new_keys:
                    group[key] = tuple(value) if type(group.get(key)) is tuple else value
        self._template = {}

    def _options(self) -> list[Options]:
        """Each parameter group's options as they are now, with lists in place of tuples."""
        return [
            {
                key: list(value) if type(value) is tuple else value
                for key, value in group.items()
                if key not in ("params", "param_names")
            }
            for group in self.optimizer.param_groups
        ]

    def _newly_set(self, saved: Options, built_then: Options, built_now: Options) -> set[str]:
        """The options for which the constructor's new value replaces the checkpoint's.

        Otherwise `AdamW(..., lr=session.settings["lr"])` would ignore a change of that setting.
        An option that changes as the run goes on is state, so it is always restored.
        """
        keys = set()
        for key in built_now.keys() & built_then.keys():
            if built_now[key] == built_then[key] or key == "initial_lr":
                continue
            has_scheduler = key == "lr" and "initial_lr" in saved  # schedulers add that option
            if saved[key] == built_then[key] and not has_scheduler:
                keys.add(key)
            else:
                self._warn(
                    f"{self._name} was built with a new {key}, but keeps the checkpoint's "
                    f"{saved[key]}, because a scheduler or the loop sets {key} as it runs"
                )
        return keys


class StockOptimizers:
    """All the `torch.optim` optimizers in a loop's state, and the checks on how they are used."""

    def __init__(
        self, state: Mapping[str, Any], model: nn.Module, warn: Callable[[str], None]
    ) -> None:
        self.parts = {
            name: OptimizerState(name, part, model, warn)
            for name, part in state.items()
            if isinstance(part, optim.Optimizer)
        }
        self.depend_on_size = False
        self._parameters = list(model.parameters())
        self._warn = warn
        self._noted_peaks: Tensor | None = None
        self._has_warned_of_gradients = False
        for part in self.parts.values():
            if kind := _untested_kind(part.optimizer):
                self.depend_on_size = True
                warn(
                    f"the bits of {kind} may depend on the number of ranks. The run resumes "
                    "exactly on the same number"
                )

    def check_state_exists(self) -> None:
        for part in self.parts.values():
            part.check_state_exists()

    def note_gradients(self) -> None:
        """Remember the gradients as they are, to notice if the loop changes them by itself."""
        # Only rank 0 looks, as it has rows of every gradient and is the one that warns.
        if self.parts and not self._has_warned_of_gradients and dist.get_rank() == 0:
            self._noted_peaks = self._gradient_peaks()

    @contextlib.contextmanager
    def watching(self, order: CallOrder) -> Iterator[None]:
        """Check every `step` of any optimizer in this process, while the block runs."""

        def before_step(optimizer: optim.Optimizer, *_: Any) -> None:
            part = next((part for part in self.parts.values() if part.optimizer is optimizer), None)
            if part is None:
                raise InputError(
                    f"this {type(optimizer).__name__} is not saved, so a restart would reset it. "
                    "Add it to the state that session.restore() is given"
                )
            order.check(Call.LOG, made="optimizer.step()")
            part.free_template()
            self._warn_if_gradients_changed()

        with register_optimizer_step_pre_hook(before_step):
            yield

    def _warn_if_gradients_changed(self) -> None:
        noted = self._noted_peaks
        self._noted_peaks = None  # an optimizer may change the gradients too, so compare only once
        if noted is not None and not torch.equal(noted, self._gradient_peaks()):
            self._has_warned_of_gradients = True
            self._warn(
                "the loop changes its gradients before the update. If it uses clip_grad_norm_, its "
                "bits depend on the number of ranks; step.clip(max_norm) keeps them"
            )

    def _gradient_peaks(self) -> Tensor:
        """The largest values in the first and the last gradient. Clipping would scale them."""
        gradients = gradients_of(self._parameters)
        shards = [local_rows(gradient) for gradient in (gradients[0], gradients[-1])]
        return foreach.largest_magnitudes(shards)


def _parameters_of(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _zeros_with_gradient(parameter: Tensor) -> nn.Parameter:
    """A stand-in for a parameter. One tensor of zeros is both its value and its gradient."""
    zeros = nn.Parameter(torch.zeros_like(parameter), parameter.requires_grad)
    zeros.grad = zeros.detach() if parameter.requires_grad else None
    return zeros


def _is_fused(optimizer: optim.Optimizer) -> bool:
    return any(group.get("fused") for group in optimizer.param_groups)


def _untested_kind(optimizer: optim.Optimizer) -> str | None:
    """The optimizer's name, unless it is known to give the same bits on any number of ranks."""
    name = type(optimizer).__name__
    if _is_fused(optimizer):
        return f"fused {name}"
    return None if type(optimizer) in SAME_ON_ANY_RANKS else name
