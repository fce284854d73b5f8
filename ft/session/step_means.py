"""From what a loop gives `step.backward` for each micro-batch, to the step's loss and metrics.

Every rank gets the values of all the micro-batches, and takes the same means of them, in the
micro-batches' order. So the means are the same on any number of ranks.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ft.base.errors import InputError
from ft.parallel import device
from ft.parallel.results import Results

_LOSS = "loss"
_TOKENS = "tokens"
_METRIC = "metric "  # the prefix of a metric's name, which keeps it apart from the two above
# bf16 and fp16 cannot hold every count, and a bool is a mask that has not been summed.
_COUNT_DTYPES = (torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)


def token_count(tokens: Any) -> float | Tensor:
    """Check the type of a count. It stays a tensor only if to read it would make the host wait.

    Its value is checked by `StepMeans.of`, when the host has it.
    """
    if isinstance(tokens, int | float | np.integer | np.floating) and not isinstance(tokens, bool):
        return float(tokens)
    if not isinstance(tokens, Tensor) or isinstance(tokens, DTensor):
        found = f"a {type(tokens).__name__}"
    elif tokens.dim() > 0 or tokens.dtype not in _COUNT_DTYPES:
        found = f"a tensor of {tokens.dtype} with the shape {list(tokens.shape)}"
    else:
        return float(tokens.detach()) if tokens.is_cpu else tokens.detach()
    raise InputError(f"tokens must be one whole number, such as mask.sum(), not {found}")


def results_of(loss: Tensor, tokens: float | Tensor | None, metrics: Any) -> Results:
    """One micro-batch's values, on the device of its loss, as `StepMeans.of` needs them."""
    if not isinstance(metrics, Mapping):
        raise InputError(f"metrics must be a dict, not a {type(metrics).__name__}")
    values = {} if tokens is None else {_TOKENS: tokens}
    for name, value in metrics.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"a metric must be named by a string, not by {name!r}")
        values[_METRIC + name] = value
    copies = {name: _copy(name, value, loss.device) for name, value in values.items()}
    return {_LOSS: loss.detach().reshape(()), **copies}


def _copy(name: str, value: Any, on: torch.device) -> Tensor:
    """Copy a value, because the loop may use the same tensor again for its next micro-batch."""
    if isinstance(value, int | float | np.generic | np.ndarray):
        array = np.array(value)
        if array.dtype.kind in "biuf":
            value = torch.from_numpy(array.astype(np.float64))
    if not isinstance(value, Tensor) or isinstance(value, DTensor):
        raise InputError(
            f"the {name} must be a number or a plain tensor, not a {type(value).__name__}"
        )
    if value.is_complex() or value.numel() == 0:
        raise InputError(f"the {name} must hold at least one value, and only real ones")
    return device.to_device(value.detach().to(torch.float64, copy=True), on)


@dataclass(frozen=True)
class StepMeans:
    """The means over a step's micro-batches, or over its counted tokens if the loop gives counts.

    If a step counts no token at all, its loss and its metrics are 0.
    """

    loss: float
    losses: Sequence[float | None]  # of each micro-batch; None for one that counts no token
    tokens: int | None  # None if the loop gives no counts
    metrics: dict[str, Tensor]  # fp64, on the CPU

    @classmethod
    def of(cls, results: Mapping[str, Tensor]) -> "StepMeans":
        """Take the means of `results`, which have a row for each micro-batch."""
        losses = results[_LOSS].tolist()
        has_counts = _TOKENS in results
        weights = _checked_counts(results[_TOKENS].tolist()) if has_counts else [1] * len(losses)
        metrics = {
            name.removeprefix(_METRIC): _mean(rows, weights)
            for name, rows in results.items()
            if name.startswith(_METRIC)
        }
        if not has_counts:
            return cls(statistics.fmean(losses), losses, None, metrics)
        counted = [loss if weight else None for loss, weight in zip(losses, weights, strict=True)]
        return cls(float(_mean(results[_LOSS], weights)), counted, sum(weights), metrics)


def _checked_counts(counts: list[float]) -> list[int]:
    for number, count in enumerate(counts):
        if count < 0 or not count.is_integer():
            raise InputError(
                f"tokens must be one whole number, 0 or more, but micro-batch {number} "
                f"gives {count:g}"
            )
    return [int(count) for count in counts]


def _mean(rows: Tensor, weights: Sequence[int]) -> Tensor:
    total = torch.zeros(rows.shape[1:], dtype=torch.float64)
    for row, weight in zip(rows, weights, strict=True):
        if weight > 0:  # the other rows may be NaN, and zero times NaN is NaN
            total += row * weight
    return total / max(sum(weights), 1)
