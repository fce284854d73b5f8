"""Fused AdamW on each rank's shards, with the same bits on any number of ranks."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from ft.optim.schedule import OptimConfig
from ft.parallel import foreach
from ft.parallel.grad_norm import gradients_of
from ft.parallel.sharding import local_rows, sharded_like

_SIMD_FLOATS = 16  # in the widest vector register


class AdamW:
    """AdamW, with weight decay for matrices only.

    It updates plain views of the shards, because the update is elementwise and DTensor's dispatch
    would only slow it down.

    Args:
        parameters: The parameters to update, by name.
        config: AdamW's settings.
        undecayed: Matrices that have no weight decay either.

    Attributes:
        state: Each parameter's state by name, as views that a checkpoint reads and fills.
    """

    def __init__(
        self,
        parameters: Mapping[str, DTensor],
        config: OptimConfig,
        undecayed: Iterable[Tensor] = (),
    ) -> None:
        self._config = config
        self._decayed = {p for p in parameters.values() if p.dim() > 1}.difference(undecayed)
        self._states = {name: _ParameterState(parameter) for name, parameter in parameters.items()}
        self.state = {name: state.views for name, state in self._states.items()}

    def step(self, lr: float) -> None:
        """Update the weights that have a gradient."""
        states = [state for state in self._states.values() if state.parameter.grad is not None]
        decayed = [state for state in states if state.parameter in self._decayed]
        others = [state for state in states if state.parameter not in self._decayed]
        self._update(decayed, lr, self._config.weight_decay)
        self._update(others, lr, weight_decay=0.0)

    def _update(self, states: list["_ParameterState"], lr: float, weight_decay: float) -> None:
        # The shards are looked up at each step, as FSDP may move them in its first forward pass.
        shards = [state.parameter.to_local() for state in states]
        weights = [_padded(shard) for shard in shards]
        gradients = [_padded(g.to_local()) for g in gradients_of(s.parameter for s in states)]
        adamw(
            weights,
            gradients,
            exp_avgs=[state.exp_avg for state in states],
            exp_avg_sqs=[state.exp_avg_sq for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state.step for state in states],
            fused=True,
            amsgrad=False,
            beta1=self._config.beta1,
            beta2=self._config.beta2,
            lr=lr,
            weight_decay=weight_decay,
            eps=self._config.eps,
            maximize=False,
        )
        # A shard that needed padding was updated in a copy.
        copied = [(s, w) for s, w in zip(shards, weights, strict=True) if w is not s]
        foreach.copy_([s.view(-1) for s, _ in copied], [w[: s.numel()] for s, w in copied])


class _ParameterState:
    """One parameter's moments. They exist from the start, so a restore has tensors to fill."""

    def __init__(self, parameter: DTensor) -> None:
        self.parameter = parameter
        shard = local_rows(parameter)
        self.step = torch.zeros((), device=shard.device)
        self.exp_avg = _padded(torch.zeros_like(shard))
        self.exp_avg_sq = _padded(torch.zeros_like(shard))
        self.views: dict[str, Tensor] = {
            "step": self.step,
            "exp_avg": self._sharded_view(self.exp_avg, shard),
            "exp_avg_sq": self._sharded_view(self.exp_avg_sq, shard),
        }

    def _sharded_view(self, moment: Tensor, shard: Tensor) -> DTensor:
        """A view of a moment without its padding, sharded like the parameter."""
        return sharded_like(self.parameter, moment.view(-1)[: shard.numel()].view(shard.shape))


def _padded(shard: Tensor) -> Tensor:
    """Return the shard if its size is a multiple of 16, and otherwise a padded flat copy.

    Fused AdamW rounds its scalar tail differently from its SIMD body. Which elements are in the
    tail depends on the world size, so no shard may have a tail.
    """
    missing = -shard.numel() % _SIMD_FLOATS
    return nn.functional.pad(shard.view(-1), (0, missing)) if missing else shard
