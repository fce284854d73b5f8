"""The row that each step adds to metrics.jsonl."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor

from ft.base.cursor import Cursor
from ft.base.errors import InputError
from ft.parallel import device
from ft.parallel.group import Group
from ft.records import jsonl
from ft.session.step_means import StepMeans

_RESERVED_NAMES = ("time", "generation", "event", "eval_s")  # besides those in every row
_MOST_LOGGED_VALUES = 64  # a metric with more values is logged as its minimum, mean and maximum


class StepMetrics:
    """Times each step, and joins the standard metrics with those that the loop gives."""

    def __init__(
        self, group: Group, stream: Cursor, last_step: int, flops_per_token: int | None
    ) -> None:
        self._group = group
        self._stream = stream
        self._last_step = last_step
        self._flops_per_token = flops_per_token
        self._peak_flops = device.peak_flops(device.processor(group.device.type))
        self._began = 0.0
        self._eval_s = 0.0  # since the last row

    def begin_step(self) -> None:
        self._began = time.perf_counter()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Count this block as `eval_s`, and leave it out of the step's speed."""
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        self._eval_s += seconds
        self._began += seconds

    def row(
        self,
        step: int,
        means: StepMeans,
        grad_norm: float,
        samples: int,
        stall_s: float,
        own: Mapping[str, Any],
    ) -> jsonl.Row:
        """The row of a step that has trained on `samples` samples. `own` has the loop's metrics."""
        row = {
            "step": step,
            "loss": means.loss,
            "grad_norm": grad_norm,
            **self._progress_and_speed(samples, time.perf_counter() - self._began),
            "last_step": self._last_step,
            "world_size": self._group.size,
            "stall_s": stall_s,
            "peak_memory_mb": device.peak_memory_mb(self._group.device),
        }
        if means.tokens is not None:
            row["counted_tokens"] = means.tokens
        for name, value in [*_as_numbers(means.metrics), *own.items()]:
            if name in row or name in _RESERVED_NAMES:
                raise InputError(f"step.log() writes {name} itself; give your metric another name")
            row[name] = _plain_value(name, value)
        if self._eval_s:
            row["eval_s"] = self._eval_s
            self._eval_s = 0.0
        return row

    def _progress_and_speed(self, samples: int, seconds: float) -> dict[str, float]:
        tokens_per_sample = self._stream.tokens_per_sample
        if tokens_per_sample is None:
            return {"samples": self._stream.taken}
        rate = samples * tokens_per_sample / seconds
        metrics = {"tokens": self._stream.taken * tokens_per_sample, "tokens_per_s": rate}
        if self._flops_per_token and self._peak_flops:
            metrics["mfu"] = rate * self._flops_per_token / (self._peak_flops * self._group.size)
        return metrics


def _as_numbers(metrics: Mapping[str, Tensor]) -> Iterator[tuple[str, float]]:
    """Give each value a name of its own, such as `load/3`, so that any reader can plot it."""
    for name, tensor in metrics.items():
        values = tensor.numpy()
        if values.size > _MOST_LOGGED_VALUES:
            yield f"{name}/min", float(values.min())
            yield f"{name}/mean", float(values.mean())
            yield f"{name}/max", float(values.max())
        else:
            for index, value in np.ndenumerate(values):
                yield "/".join([name, *map(str, index)]), float(value)


def _plain_value(name: str, value: Any) -> Any:
    if isinstance(value, DTensor):
        value = value.full_tensor()
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if value is not None and not isinstance(value, int | float | str):
        raise InputError(f"the metric {name} must be one number, not a {type(value).__name__}")
    return value
