"""Scores a trained model with lm-evaluation-harness, which has the tasks and the metrics.

The harness gets an export, so a score is the one that `lm_eval` itself gives for that export.
"""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ft import InputError
from ft.base import remote
from ft.parallel import device
from ft.records.scores import Score
from ftgpt.trained import TrainedModel


@dataclass
class Options:
    """The harness's `--num_fewshot`, `--limit` and `--apply_chat_template`."""

    fewshot: int | None = None
    limit: int | None = None
    chat: bool = False

    def describe(self, task: str) -> str:
        """Return the name under which a result with these options is kept."""
        notes = [f"{self.fewshot}-shot"] * (self.fewshot is not None) + ["chat"] * self.chat
        notes += [f"first {self.limit}"] * (self.limit is not None)
        return f"{task} ({', '.join(notes)})" if notes else task


def find_tasks(names: Sequence[str], folder: Path | None) -> Any:
    """Return the harness's `TaskManager`, or refuse a name that it does not know."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or local files are reported too
    try:
        from lm_eval.tasks import TaskManager
    except ImportError as error:
        raise InputError(f"--tasks needs pip install 'lm-eval[hf]' ({error})") from error
    if folder and not folder.is_dir():
        raise InputError(f"--task-dir: there is no folder {folder}")
    for with_its_own in (False, True) if folder else (True,):  # its own take a while to list
        manager = TaskManager(include_path=folder, include_defaults=with_its_own)
        if not (unknown := [name for name in names if name not in manager.all_tasks]):
            return manager
    raise InputError(f"there is no task {unknown[0]}. `lm_eval ls tasks` lists the harness's own")


def score(model: TrainedModel, names: Sequence[str], manager: Any, options: Options) -> list[Score]:
    """Return a result for each task, and for each part of a group of tasks."""
    import lm_eval

    if model.tokenizer.to_hub() is None:
        raise InputError(f"{model.run.path} has no tokenizer, so its model cannot read a task")
    if options.chat:
        model.chat_template()  # this refuses a model that has none
    with tempfile.TemporaryDirectory(prefix="ftgpt-eval-") as folder:
        model.export(Path(folder), torch.float32)
        try:
            outcome: Any = lm_eval.simple_evaluate(
                model="hf",
                model_args={"pretrained": folder, "dtype": "float32"},
                tasks=list(names),
                task_manager=manager,
                num_fewshot=options.fewshot,
                limit=options.limit,
                apply_chat_template=options.chat,
                batch_size=model.cfg.train.micro_batch,
                device=device.resolve("auto"),
                log_samples=False,
            )
        except Exception as error:  # its errors share no base class
            remote.raise_if_outage(error, "the data of a task")
            cause = " ".join(str(error).split())
            raise InputError(f"lm_eval has failed: {type(error).__name__}: {cause:.400}") from error
    return [
        Score(model.steps, options.describe(task), numbers, model.decisions)
        for task, results in outcome["results"].items()
        if (numbers := _numbers_in(results))
    ]


def _numbers_in(results: dict[str, Any]) -> dict[str, float]:
    """The harness names a number `METRIC,FILTER`, and most tasks have the one filter `none`."""
    return {
        name.removesuffix(",none"): float(value)
        for name, value in results.items()
        if "," in name and isinstance(value, int | float) and math.isfinite(value)
    }
