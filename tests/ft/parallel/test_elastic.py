import pytest
from hypothesis import given
from hypothesis import strategies as st

from ft.session.elastic import BatchSchedule, ElasticConfig


def plan(sizes, steps=100, global_batch=8, micro_batch=2, **config):
    """`sizes` has the number of ranks by the step from which it holds."""
    rows = [{"step": step, "world_size": n, "base": 2} for step, n in sizes.items()]
    return BatchSchedule(
        ElasticConfig("per_rank", **config), rows, steps, global_batch, micro_batch
    )


@pytest.mark.parametrize(
    ("scaling", "sizes", "step", "factor"),
    [
        ("linear", {1: 2, 11: 6}, 11, 1.5),
        ("linear", {1: 2, 11: 6}, 14, 3),
        ("linear", {1: 2, 11: 6}, 99, 3),
        ("sqrt", {1: 2, 11: 8}, 12, 1.5),
        ("none", {1: 2, 11: 8}, 20, 1),
        ("linear", {1: 2, 11: 1}, 11, 0.5),  # it falls at once
        ("linear", {1: 6}, 1, 3),  # the warm-up is ramp enough
        ("linear", {1: 2, 11: 10, 13: 8}, 13, 3.25),  # from 3, where the first ramp had got to
    ],
)
def test_the_rate_follows_the_batch(scaling, sizes, step, factor):
    assert plan(sizes, lr_scaling=scaling, ramp_steps=4).lr_factor(step) == factor


def test_a_share_is_rounded_to_whole_micro_batches():
    counts = [plan({1: n}, global_batch=2).micro_batches(0) for n in (1, 2, 3, 4, 5)]
    assert counts == [1, 1, 2, 2, 3]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=30), st.integers(1, 20), st.integers(1, 5))
def test_any_resizes_end_on_the_last_sequence_at_the_step_foretold(sizes, steps, count):
    step = done = 0
    while done < steps * count * 2:
        now = plan({1: sizes[min(step, len(sizes) - 1)]}, steps, count * 2)
        if step < len(sizes):
            foretold = now.last_step(step, done)
        step, done = step + 1, done + 2 * now.micro_batches(done)
    assert (step, done, now.progress(step, done)) == (foretold, steps * count * 2, steps)
