"""What the detector takes for a spike, with and without restarts."""

import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ft import SpikeConfig
from ft.guard.detector import Detector


def curve(seed=0, steps=400):
    """A healthy run: a steep fall, then a noisy plateau."""
    rng = random.Random(seed)
    losses = [(2 + 3.5 * math.exp(-n / 30)) * rng.gauss(1, 0.04) for n in range(steps)]
    return [[loss, rng.lognormvariate(0, 0.3)] for loss in losses]


def first_alarm(values, restarts=False):
    """Return the first step that is a spike. `restarts` saves and restores before each step."""
    detector = Detector(SpikeConfig())
    for step, (loss, norm) in enumerate(values):
        if restarts:
            saved = json.dumps(detector.state_dict())
            detector = Detector(SpikeConfig())
            detector.load_state_dict(json.loads(saved))
        if detector.observe(loss, norm):
            return step
    return None


@given(st.integers(0, 10_000))
def test_a_healthy_run_raises_no_alarm(seed):
    assert first_alarm(curve(seed, 200)) is None


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("steps", "column", "value", "alarm"),
    [
        ([200], 0, 9, None),
        ([200, 201, 203, 204], 0, 9, None),
        ([200, 201, 202], 0, 4, 202),
        ([200, 201, 202], 1, 30, 202),
        ([40, 41, 42], 0, 6, 42),
        ([5, 6, 7, 8], 0, 9, None),
        ([5, 6, 7, 8], 1, 1000, None),
        ([0], 0, math.nan, 0),
        ([3], 1, math.inf, 3),
        ([1], 0, 1e30, 1),
    ],
)
def test_what_is_a_spike(steps, column, value, alarm, restarts):
    values = curve()
    for step in steps:
        values[step][column] = value
    assert first_alarm(values, restarts) == alarm


@pytest.mark.parametrize("restarts", [False, True])
def test_a_slow_divergence_does_not_slip_through(restarts):
    values = [
        [loss + max(n - 300, 0) / 1000, norm] for n, (loss, norm) in enumerate(curve(0, 2000))
    ]
    assert first_alarm(values, restarts) in range(1250, 1400)  # where the loss has got from 2 to 3
