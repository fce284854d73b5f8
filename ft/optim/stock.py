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
from ft.parallel.group import Group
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
    """One optimizer's state, under the names of the model's parameters.

    Args:
        name: Its name in the loop's state.
        optimizer: The optimizer, as the loop has built it.
        model: The sharded model.
        saved_changes: What `changes` returned for the checkpoint that is about to be loaded.
        group: The ranks.
        warn: Shows a warning to the user.
    """

    def __init__(
        self,
        name: str,
        optimizer: optim.Optimizer,
        model: nn.Module,
        saved_changes: Mapping[str, Any],
        group: Group,
        warn: Callable[[str], None],
    ) -> None:
        self.optimizer = optimizer
        self._warn = warn
        self._name = name
        self._names: dict[Tensor, str] = {p: p_name for p_name, p in model.named_parameters()}
        added_groups = {int(n): added for n, added in saved_changes.get("groups", {}).items()}
        first_groups = self._options()[: min(added_groups, default=None)]
        self._built_with = [_without_tensors(options) for options in first_groups]
        for number, added in added_groups.items():
            if number == len(optimizer.param_groups):  # unless the loop has added it by itself
                self._add_group(model, **added)

        # These tensors describe the state, and take a checkpoint's values. A run that starts at
        # step 0 never uses them, so its first update is exactly that of a new optimizer.
        exceptions = set(saved_changes.get("exceptions", ()))
        parameters = self._parameters()
        with_state = {
            p for name, p in parameters.items() if p.requires_grad != (name in exceptions)
        }
        self._template = dict(zip(parameters, self._trial_state(with_state, group), strict=True))
        self._awaiting_state = {n: parameters[n] for n, state in self._template.items() if state}

    def _parameters(self) -> dict[str, Tensor]:
        parameters = _parameters_of(self.optimizer)
        if any(parameter not in self._names for parameter in parameters):
            raise InputError(
                f"{self._name} has parameters that are not the sharded model's. Make the optimizer "
                "after session.shard(), from model.parameters()"
            )
        return {self._names[parameter]: parameter for parameter in parameters}

    def _add_group(self, model: nn.Module, params: list[str], **options: Any) -> None:
        parameters: list[Any] = [model.get_parameter(name) for name in params]
        if "param_names" in self.optimizer.param_groups[0]:
            parameters = list(zip(params, parameters, strict=True))
        self.optimizer.add_param_group({"params": parameters, **options})

    def _trial_state(self, with_state: set[Tensor], group: Group) -> list[dict[str, Any]]:
        """Each parameter's state in a copy of the optimizer, after one step on `with_state`."""
        parameters = _parameters_of(self.optimizer)
        stand_ins = {id(p): _zeros(p, has_gradient=p in with_state) for p in parameters}
        trial = copy.deepcopy(self.optimizer, memo=stand_ins)  # it has none of the hooks
        for attribute, value in vars(self.optimizer).items():
            # A scheduler replaces `step` with a wrapper that still points at the original.
            if attribute != "step":
                vars(trial).setdefault(attribute, value)
        problem = None
        try:
            trial.step()
        except torch.OutOfMemoryError:
            raise
        except (TypeError, RuntimeError) as error:
            problem = str(error).partition("\n")[0]
        # If the error came because another rank has died, this fails too, and the workers restart.
        problem = next(filter(None, group.gather(problem)), None)
        if problem is None:
            return [trial.state.get(parameter, {}) for parameter in _parameters_of(trial)]

        kind = type(trial).__name__
        if not _is_fused(trial):
            raise InputError(
                f"{self._name}: {kind} cannot update shards. Use one that treats each value by "
                f"itself, such as AdamW. torch says: {problem}"
            )
        self._warn(f"this torch has no fused {kind} for shards, so {self._name} runs unfused")
        for options in self.optimizer.param_groups:
            options["fused"] = False
        return self._trial_state(with_state, group)

    def free_template(self) -> None:
        """Before an update: make room for the state that the optimizer is about to create."""
        self._template = {}

    def check_state_exists(self) -> None:
        """After the first step: refuse if a trained parameter has got no state."""
        for name, parameter in self._awaiting_state.items():
            if parameter.requires_grad and not self.optimizer.state.get(parameter):
                raise InputError(
                    f"{self._name} has no state for {name} after the first step. Call "
                    "optimizer.step() before step.log(), with no zero_grad() just before it, and "
                    "freeze parameters that get no gradient"
                )
        self._awaiting_state = {}

    def layout(self) -> tuple[int, list[str]]:
        """Return a value that changes whenever `state_dict` gains or loses a tensor."""
        return len(self.optimizer.param_groups), list(self._state())

    def changes(self) -> dict[str, Any]:
        """Return what a restore must know before it can make this optimizer's tensors.

        That is each group that the loop has added, and the exceptions to the rule that just the
        trained parameters have state.
        """
        changes: dict[str, Any] = {}
        for number in range(len(self._built_with), len(self.optimizer.param_groups)):
            names = [self._names[p] for p in self.optimizer.param_groups[number]["params"]]
            options = _without_tensors(self._options()[number])
            changes.setdefault("groups", {})[str(number)] = {"params": names, **options}
        if state := self._state():
            for name, parameter in self._parameters().items():
                if parameter.requires_grad != (name in state):
                    changes.setdefault("exceptions", []).append(name)
        return changes

    def _state(self) -> dict[str, dict[str, Any]]:
        state = {}
        for name, parameter in self._parameters().items():
            if values := self._template.get(name) or self.optimizer.state.get(parameter):
                state[name] = values
        return state

    def state_dict(self) -> dict[str, Any]:
        groups = {str(number): group for number, group in enumerate(self._options())}
        return {"state": self._state(), "param_groups": groups, "built_with": self._built_with}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = self._parameters()
        for name, values in state["state"].items():
            self.optimizer.state[parameters[name]] = values
        groups, saved_groups = self.optimizer.param_groups, state["param_groups"]
        if len(groups) != len(saved_groups):
            raise InputError(
                f"{self._name} has {len(groups)} parameter groups, and the checkpoint has "
                f"{len(saved_groups)}. Undo that change, or start a new run"
            )
        built = dict(enumerate(zip(state["built_with"], self._built_with, strict=False)))
        for number, group in enumerate(groups):
            saved = saved_groups[str(number)]
            new_keys = self._newly_set(saved, *built[number]) if number in built else set()
            for key, value in saved.items():
                if key not in new_keys:
                    group[key] = tuple(value) if type(group.get(key)) is tuple else value
        self._template = {}
        self._awaiting_state = {}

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
    """All the `torch.optim` optimizers in a loop's state, and the checks on how they are used.

    Attributes:
        parts: Each one's `OptimizerState`, by its name in the loop's state.
        depend_on_size: Whether some update so far may have given other bits on other ranks. Only
            rank 0 notices `clip_grad_norm_`.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        model: nn.Module,
        saved_changes: Mapping[str, Any],
        group: Group,
        warn: Callable[[str], None],
    ) -> None:
        self.parts = {
            name: OptimizerState(name, part, model, saved_changes.get(name, {}), group, warn)
            for name, part in state.items()
            if isinstance(part, optim.Optimizer)
        }
        self.depend_on_size = False
        self._parameters = list(model.parameters())
        self._warn = warn
        self._noted_peaks: Tensor | None = None
        self._layout = self._present_layout()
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

    def have_new_layout(self) -> bool:
        """Return whether the state has gained or lost a tensor since the last call."""
        before = self._layout
        self._layout = self._present_layout()
        return self._layout != before

    def _present_layout(self) -> list[object]:
        return [part.layout() for part in self.parts.values()]

    def note_gradients(self) -> None:
        """Remember the gradients as they are, to notice if the loop changes them by itself."""
        # Only rank 0 looks, as it has rows of every gradient and is the one that warns.
        if self.parts and dist.get_rank() == 0:
            self._noted_peaks = self._gradient_peaks()

    def gradients_have_changed(self) -> bool:
        """Return whether the gradients differ from those that were noted, if any were."""
        noted = self._noted_peaks
        return noted is not None and not torch.equal(noted, self._gradient_peaks())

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
        have_changed = self.gradients_have_changed()
        self._noted_peaks = None  # an optimizer may change the gradients too, so compare only once
        if have_changed:
            self.depend_on_size = True
            self._warn(
                "the loop changes its gradients before the update. If it uses clip_grad_norm_, its "
                "bits depend on the number of ranks and replicas; step.clip(max_norm) keeps them"
            )

    def _gradient_peaks(self) -> Tensor:
        """The largest values in the first and the last gradient. Clipping would scale them."""
        gradients = gradients_of(self._parameters)
        shards = [local_rows(gradient) for gradient in gradients[:1] + gradients[-1:]]
        return foreach.largest_magnitudes(shards) if shards else torch.empty(0)


def _parameters_of(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _without_tensors(options: Options) -> Options:
    return {key: value for key, value in options.items() if not isinstance(value, Tensor)}


def _zeros(parameter: Tensor, has_gradient: bool) -> nn.Parameter:
    """A stand-in for a parameter. One tensor of zeros is both its value and its gradient."""
    zeros = nn.Parameter(torch.zeros_like(parameter), has_gradient)
    zeros.grad = zeros.detach() if has_gradient else None
    return zeros


def _is_fused(optimizer: optim.Optimizer) -> bool:
    return any(group.get("fused") for group in optimizer.param_groups)


def _untested_kind(optimizer: optim.Optimizer) -> str | None:
    """The optimizer's name, unless it is known to give the same bits on any number of ranks."""
    name = type(optimizer).__name__
    if _is_fused(optimizer):
        return f"fused {name}"
    return None if type(optimizer) in SAME_ON_ANY_RANKS else name
