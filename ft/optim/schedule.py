"""The optimizer's settings, and the learning rate as a function of the step."""

import math
from dataclasses import dataclass


@dataclass
class OptimConfig:
    """The settings of `Optimizer` and `learning_rate`.

    Args:
        lr: The peak learning rate.
        min_lr_ratio: The last step's learning rate, as a share of `lr`.
        warmup_steps: The steps over which the rate rises linearly to `lr`.
        schedule: `cosine`, or `wsd` for warm-up, a stable rate, and then a linear decay.
        decay_fraction: Under `wsd`, the share of the steps in which the rate decays.
        beta1: AdamW's decay of the first moment.
        beta2: AdamW's decay of the second moment.
        eps: AdamW's epsilon.
        weight_decay: It applies to matrices, and not to gains or biases.
        clip: The largest gradient norm, or 0 for no clipping.
        name: `adamw`, or `muon` for Muon on the blocks' matrices and AdamW on the rest.
        muon_lr_ratio: Muon's learning rate, as a multiple of AdamW's.
        muon_momentum: The decay of Muon's momentum.
        decay_embeddings: Whether the weight decay applies to embeddings, and so to a tied head.
    """

    lr: float = 3e-3
    min_lr_ratio: float = 0.1
    warmup_steps: int = 100
    schedule: str = "cosine"
    decay_fraction: float = 0.2
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.1
    clip: float = 1.0
    name: str = "adamw"
    muon_lr_ratio: float = 1.0
    muon_momentum: float = 0.95
    decay_embeddings: bool = True


def learning_rate(config: OptimConfig, step: float, steps: int) -> float:
    """The learning rate of a step. There is no scheduler object, so there is no state to save.

    Args:
        config: The schedule.
        step: The step, counted from 1.
        steps: The length of the run.
    """
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "cosine":
        done = (step - config.warmup_steps) / (steps - config.warmup_steps)
        height = (1 + math.cos(math.pi * done)) / 2
    else:
        decay_steps = min(config.decay_fraction * steps, steps - config.warmup_steps)
        height = min(1.0, (steps - step) / decay_steps)
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * height)
