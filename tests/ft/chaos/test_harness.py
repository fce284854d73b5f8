"""Which metrics count when two runs are compared."""

import math

import pytest

from ft import RunDir
from ft.harness import first_missing_metric, metric_difference

ROW = {"step": 3, "ema": 0.5, "loss": 2.0, "grad_norm": 1.0, "lr": 0.1, "tokens": 64}


def test_the_standard_metrics_come_first_and_may_not_be_missing():
    assert metric_difference(ROW, ROW) is None
    assert metric_difference(ROW, ROW | {"ema": 0.6, "lr": 0.2}) == "lr is 0.2, not 0.1"
    assert metric_difference(ROW, {}) == "loss is None, not 2.0"


def test_any_other_metric_is_compared_where_both_rows_have_it():
    assert metric_difference(ROW, ROW | {"ema": 0.6}) == "ema is 0.6, not 0.5"
    assert metric_difference(ROW, ROW | {"val_loss": 3.0}) is None
    assert metric_difference(ROW | {"val_loss": 3.0}, ROW) is None


def test_a_metric_that_only_one_run_logs_can_be_found(tmp_path):
    runs = {"plain": {}, "timed": {"eval_s": 0.1}, "evaluated": {"val_loss": 3.0}}
    for name, extra in runs.items():
        (tmp_path / name).mkdir()
        RunDir(tmp_path / name).log_metrics(**ROW, **extra)
    assert first_missing_metric(tmp_path / "plain", tmp_path / "timed") is None
    missing = first_missing_metric(tmp_path / "plain", tmp_path / "evaluated")
    assert missing == "step 3: val_loss is logged by only one of them"


def test_a_source_whose_name_ends_like_a_unit_is_compared():
    assert metric_difference({"tokens/prime_time": 1}, {"tokens/prime_time": 2})


def test_a_metric_that_is_nan_in_both_rows_is_equal():
    assert metric_difference(ROW | {"ema": math.nan}, ROW | {"ema": float("nan")}) is None
    assert metric_difference(ROW, ROW | {"ema": math.nan}) == "ema is nan, not 0.5"


@pytest.mark.parametrize(
    "name",
    [
        *("time", "generation", "world_size", "last_step", "mfu"),
        *("stall_s", "step_ms", "data_seconds", "load_time", "tokens_per_s"),
        *("peak_memory_mb", "reserved_gb", "sent_bytes"),
    ],
)
def test_timings_memory_and_the_group_are_ignored(name):
    assert metric_difference(ROW | {name: 1}, ROW | {name: 2}) is None
