"""The frequencies of rotary positions, in radians per token."""

import math

import torch
from torch import Tensor


def frequencies(head_size: int, theta: float, device: torch.device) -> Tensor:
    """One frequency for each pair of channels, falling from 1 towards `1 / theta`."""
    exponents = torch.arange(0, head_size, 2, device=device) / head_size
    return 1 / theta**exponents


def yarn_scaled(plain: Tensor, factor: float, context: int, theta: float) -> Tensor:
    """Slow the low frequencies down, as YaRN does (Peng et al., 2023).

    The pairs of channels that make over 32 turns within the first `context` stay as they are, and
    those that make under one are divided by `factor`. The others get a blend, by their index.
    """
    pairs = len(plain)

    def index_with(turns: int) -> float:
        return pairs * math.log(context / (2 * math.pi * turns)) / math.log(theta)

    first = max(math.floor(index_with(32)), 0)
    last = min(math.ceil(index_with(1)), 2 * pairs - 1)
    indices = torch.arange(pairs, device=plain.device)
    share_scaled = ((indices - first) / ((last - first) or 1e-3)).clamp(0, 1)
    return (1 - share_scaled) * plain + share_scaled * plain / factor


def yarn_magnitude(factor: float) -> float:
    """What YaRN multiplies queries and keys by, to keep attention as sharp over more tokens."""
    return 1 + 0.1 * math.log(max(factor, 1))


def llama3_scaled(plain: Tensor, factor: float, context: int, low: float, high: float) -> Tensor:
    """Slow the low frequencies down, as Llama 3.1 does to reach a longer context.

    Args:
        plain: The frequencies with which the model was first trained.
        factor: Divides the low frequencies.
        context: The context length with which the model was first trained.
        low: A frequency is low if it makes fewer turns than this within `context` tokens.
        high: A frequency stays as it is if it makes more turns than this. Others get a blend.
    """
    turns = plain * context / (2 * math.pi)
    share_kept = ((turns - low) / (high - low)).clamp(0, 1)
    return share_kept * plain + (1 - share_kept) * plain / factor
