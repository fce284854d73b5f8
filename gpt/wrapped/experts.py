"""What the library's mixtures of experts have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel


def balance_weight(model: PreTrainedModel) -> float | None:
    """The weight of the balance loss, or None for a model that has no such loss."""
    if not stacked_weights(model):
        return None
    keys = vars(model.config)
    return keys.get("router_aux_loss_coef", keys.get("aux_loss_coef"))


def stacked_weights(model: PreTrainedModel) -> list[Tensor]:
    """The parameters that hold one matrix for each expert."""
    return [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.dim() == 3 and "experts" in name.split(".")
    ]


def idle_weights(model: PreTrainedModel) -> int:
    """How many of the experts' weights a token does not meet."""
    return sum(
        stack.numel() - model.config.num_experts_per_tok * stack.shape[1:].numel()
        for stack in stacked_weights(model)
    )


@torch.no_grad()
def load(router_logits: Sequence[Tensor], config: PreTrainedConfig) -> Tensor:
    """Each expert's share of its layer's tokens, with the shape `(layer, expert)`."""
    scores = torch.stack([layer.flatten(0, -2) for layer in router_logits])
    chosen = scores.topk(config.num_experts_per_tok).indices
    is_chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, chosen, True)
    return is_chosen.sum(1) / chosen[0].numel()
