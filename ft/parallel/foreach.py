"""Operations on a list of tensors, each in one call.

On a GPU a loop over the tensors would launch a kernel for each. On a background thread it would
also take the GIL once for each. torch's list operations have private names, so they are used here
and nowhere else.
"""

import math

import torch
from torch import Tensor


def copy_(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    if targets:
        torch._foreach_copy_(targets, sources, non_blocking=non_blocking)


def clone(tensors: list[Tensor]) -> list[Tensor]:
    clones = [torch.empty_like(tensor) for tensor in tensors]
    copy_(clones, tensors)
    return clones


def add_(targets: list[Tensor], others: list[Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, others)


def multiply_(tensors: list[Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def largest_magnitudes(tensors: list[Tensor]) -> Tensor:
    """The largest absolute value in each tensor, or NaN if it holds one. None may be empty."""
    if tensors[0].is_cpu:  # there the norm's kernel is not vectorised, and is ten times as slow
        return torch.stack(torch._foreach_max(torch._foreach_abs(tensors)))
    return torch.stack(torch._foreach_norm(tensors, math.inf))


def not_finite(tensors: dict[str, Tensor]) -> list[str]:
    """The names of the tensors that hold a NaN or an infinity."""
    if not tensors:
        return []
    # The norm is the quickest pass, but it can overflow. So look again at each tensor that fails.
    norms = torch.stack(torch._foreach_norm(list(tensors.values()))).tolist()
    suspects = [name for name, norm in zip(tensors, norms, strict=True) if not math.isfinite(norm)]
    return [name for name in suspects if not tensors[name].isfinite().all()]
