"""Which rows of the metrics count, when a run goes back and then restores a later snapshot."""

import pytest

from ft import RunDir
from ft.report.steps import Steps


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([[1, 2, 3, 4], [3], [5, 6]], [1, 2, 3, 4, 5, 6]),
        ([[1, 2, 3, 4, 5], [2], [5]], [1, 2, 3, 4, 5]),
        ([[1, 2, 3, 4], [3], [2], [5]], [1, 2, 3, 4, 5]),
        ([[1, 2, 3, 4], [2]], [1, 2]),  # a rollback
        ([[1, 2], [6, 7]], [1, 2, 6, 7]),  # lost rows
        ([[10, 20, 30], [15, 25, 35]], [10, 15, 25, 35]),  # a loop that logs only some steps
    ],
)
def test_both_readers_keep_the_steps_that_led_to_the_end(tmp_path, groups, expected):
    run = RunDir(tmp_path)
    for generation, steps in enumerate(groups, start=1):
        run.generation = generation
        for step in steps:
            run.log_metrics(step=step)
    assert list(run.steps()) == expected
    assert [row["step"] for row in Steps.read(run).kept_rows(run)] == expected
    assert list(run.iter_steps()) == list(run.steps().values())
