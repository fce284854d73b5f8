"""`ft.Optimizer`: clips the gradients, and gives each parameter to AdamW or to Muon."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ft.base.errors import InputError
from ft.optim.adamw import AdamW
from ft.optim.muon import Muon
from ft.optim.schedule import OptimConfig
from ft.parallel import device
from ft.parallel.grad_norm import clip_, gradients_of
from ft.parallel.sharding import local_rows


class Optimizer:
    """AdamW or Muon, with gradient clipping, and with the same bits on any number of ranks.

    Args:
        model: A sharded model.
        config: The optimizer and its settings. The learning rate is given to each `step`.
        blocks: Needed for Muon, which updates the matrices in these modules. AdamW updates all
            other parameters, such as embeddings, the head, gains and biases.
        experts: Parameters with the shape `(expert, row, column)`, whose matrices Muon updates too.
    """

    def __init__(
        self,
        model: nn.Module,
        config: OptimConfig,
        blocks: Iterable[nn.Module] = (),
        experts: Iterable[Tensor] = (),
    ) -> None:
        self._config = config
        self._parameters: dict[str, DTensor] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                assert isinstance(parameter, DTensor)
                self._parameters[name] = parameter

        for_muon = self._parameters_for_muon(blocks, set(experts))
        # It has no state for a frozen parameter, and Muon would go on moving a matrix that freezes.
        self._must_stay = [
            (name, parameter, parameter.requires_grad)
            for name, parameter in model.named_parameters()
            if name in for_muon or not parameter.requires_grad
        ]
        for_adamw = {name: p for name, p in self._parameters.items() if name not in for_muon}
        embeddings = [each.weight for each in model.modules() if isinstance(each, nn.Embedding)]
        self._adamw = AdamW(for_adamw, config, () if config.decay_embeddings else embeddings)
        self._state = self._adamw.state
        self._muon = None
        if for_muon:
            dtype = device.compute_dtype(next(model.parameters()).device, "auto")
            self._muon = Muon(for_muon, config, dtype)
            self._state = self._adamw.state | self._muon.state

    def _parameters_for_muon(
        self, blocks: Iterable[nn.Module], experts: set[Tensor]
    ) -> dict[str, DTensor]:
        if self._config.name == "adamw":
            return {}
        if self._config.name != "muon":
            raise InputError(f"optim.name must be adamw or muon, not {self._config.name!r}")
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        matrices = {
            name: parameter
            for name, parameter in self._parameters.items()
            if parameter in experts or (parameter in in_blocks and parameter.dim() == 2)
        }
        if not matrices:
            raise InputError(
                "Muon updates the matrices in the model's blocks, and found none. Name the blocks, "
                "as in ft.Optimizer(model, config, blocks=model.layers)"
            )
        return matrices

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float) -> None:
        """Clip the gradients, whose norm is `grad_norm`, and update the weights."""
        for name, parameter, is_trained in self._must_stay:
            if parameter.requires_grad != is_trained:
                raise InputError(
                    f"ft.Optimizer cannot follow {name}, whose requires_grad has changed. To "
                    "freeze and thaw as the run goes on, use an optimizer of torch.optim"
                )
        gradients = gradients_of(self._parameters.values())
        clip_([gradient.to_local() for gradient in gradients], grad_norm, self._config.clip)
        self._adamw.step(lr)
        if self._muon:
            self._muon.step(lr * self._config.muon_lr_ratio)

    def state_dict(self) -> dict[str, Any]:
        """Views of the live state, named and sharded as torch.distributed.checkpoint has them."""
        return {"state": dict(self._state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, views in self._state.items():
            for key, view in views.items():
                saved = state["state"][name][key]
                if saved is not view:  # a restore fills the views in place
                    local_rows(view).copy_(local_rows(saved))
