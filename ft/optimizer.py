"""AdamW on each rank's shards, with clipping and the learning-rate schedule."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ft.norm import global_norm
from ft.sharding import local_rows, replicas_of


@dataclass
class OptimConfig:
    lr: float = 3e-3
    min_lr_ratio: float = 0.1  # the last step's learning rate, over `lr`
    warmup_steps: int = 100
    schedule: str = "cosine"  # or wsd: warm-up, stable, linear decay
    decay_fraction: float = 0.2  # wsd: the share of the steps that decay
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.1  # of matrices; gains and biases have none
    clip: float = 1.0  # the largest gradient norm, or 0 for no clipping


def learning_rate(config: OptimConfig, step: float, steps: int) -> float:
    """The rate for update number `step` of `steps`, counted from 1. It keeps no state."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "cosine":
        done = (step - config.warmup_steps) / (steps - config.warmup_steps)
        height = (1 + math.cos(math.pi * done)) / 2
    else:
        decay_steps = min(config.decay_fraction * steps, steps - config.warmup_steps)
        height = min(1.0, (steps - step) / decay_steps)
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * height)


class Optimizer:
    """Steps on plain views of the shards: the update is elementwise, and DTensor only slows it."""

    def __init__(self, model: nn.Module, config: OptimConfig) -> None:
        self._clip = config.clip
        self._parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._shards = {name: local_rows(p) for name, p in self._parameters.items()}
        self._is_copy = dist.get_rank() >= dist.get_world_size() // replicas_of(model.parameters())
        shards = self._shards.values()
        self._adamw = torch.optim.AdamW(
            [
                {"params": [s for s in shards if s.dim() > 1], "weight_decay": config.weight_decay},
                {"params": [s for s in shards if s.dim() <= 1], "weight_decay": 0.0},
            ],
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            foreach=True,  # the fused CPU kernel's result depends on where a shard begins
        )
        # torch would create these in the first step, which leaves a restore nothing to fill.
        for shard in shards:
            self._adamw.state[shard] = {
                "step": torch.tensor(0.0),
                "exp_avg": torch.zeros_like(shard),
                "exp_avg_sq": torch.zeros_like(shard),
            }
        self._views = {
            name: {
                key: _sharded_like(self._parameters[name], value) if value.dim() else value
                for key, value in self._adamw.state[shard].items()
            }
            for name, shard in self._shards.items()
        }

    def _gradients(self) -> dict[str, Tensor]:
        return {n: local_rows(p.grad) for n, p in self._parameters.items() if p.grad is not None}

    def grad_norm(self) -> float:
        """The norm of the whole gradient. Every rank must call it, and gets the same bits."""
        gradients = self._gradients()
        numels = [self._parameters[name].numel() for name in gradients]
        return global_norm(list(gradients.values()), numels, self._is_copy)

    def step(self, lr: float, grad_norm: float) -> None:
        for name, gradient in self._gradients().items():
            if 0 < self._clip < grad_norm:
                gradient *= self._clip / grad_norm
            # FSDP may move a shard to new memory in its first forward pass.
            self._shards[name].data = local_rows(self._parameters[name])
            self._shards[name].grad = gradient
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._adamw.step()
        self._adamw.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """Views of the live state, named and sharded as torch.distributed.checkpoint has them."""
        return {"state": self._views}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, shard in self._shards.items():
            for key, value in self._adamw.state[shard].items():
                value.copy_(local_rows(state["state"][name][key]))


def _sharded_like(parameter: Tensor, local: Tensor) -> DTensor:
    assert isinstance(parameter, DTensor)
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(
        local, mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )
