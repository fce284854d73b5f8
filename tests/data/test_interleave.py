"""Which source lies at each position of a mixture."""

import collections
import math
import random
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.interleave import Interleaving

WEIGHT = st.sampled_from([0, 0, 1e-9, 0.001, 0.1, 1, 1, 3, 1000]) | st.floats(0, 10)
WEIGHTS = st.dictionaries(st.sampled_from("abcdefghi"), WEIGHT).filter(lambda w: any(w.values()))
PHASES = st.lists(st.tuples(st.integers(0, 60), WEIGHTS), min_size=1, max_size=8)


def interleave(phases):
    """From (length, weights) pairs, the order and each phase's start."""
    order, starts = Interleaving(), [0]
    for length, weights in phases:
        order.add_phase(starts[-1], weights)
        starts.append(starts[-1] + length)
    return order, starts


def exact_shares(phases, position):
    shares = collections.Counter()
    for length, weights in phases:
        covered = min(length, position)
        position -= covered
        total = sum(map(Fraction, weights.values()))
        for name, weight in weights.items():
            shares[name] += covered * Fraction(weight) / total
    return shares


def worst_error(order, phases, position):
    counts, shares = order.counts(position), exact_shares(phases, position)
    assert sum(counts.values()) == position
    return max(abs(counts.get(name, 0) - share) for name, share in shares.items())


@given(PHASES)
def test_each_source_gives_its_sequences_in_turn_and_keeps_to_its_share(phases):
    order, starts = interleave(phases)
    sources = {name for _, weights in phases for name in weights if weights[name]}
    seen = collections.Counter()
    for (length, weights), start in zip(phases, starts, strict=False):
        for position in range(start, start + length):
            name, number = order.locate(position)
            assert weights[name] > 0
            assert number == seen[name]
            seen[name] += 1
            assert collections.Counter(order.counts(position + 1)) == seen
            assert worst_error(order, phases, position + 1) <= 1 + math.log2(len(sources))


def test_a_thousand_sources_keep_their_shares_over_a_trillion_positions():
    rng = random.Random(0)
    names = [f"s{number}" for number in range(1000)]
    phases = [(10**11, {name: 10 ** rng.uniform(-9, 0) for name in names}) for _ in range(10)]
    order, starts = interleave(phases)
    just_after_changes = [start + offset for start in starts[:-1:3] for offset in (1, 5, 700)]
    for position in *just_after_changes, *(rng.randrange(10**12) for _ in range(5)):
        assert worst_error(order, phases, position) <= 1 + math.log2(1000)
        name, number = order.locate(position)
        assert number == order.counts(position)[name] == order.counts(position + 1)[name] - 1


def test_a_tiny_weight_is_not_lost_in_phases_that_are_too_short_for_it():
    phases = [
        (10, {"rare": 0.001, "a": 1 + number % 2, "b": 2 - number % 2}) for number in range(900)
    ]
    order, starts = interleave(phases)
    assert order.counts(starts[-1])["rare"] == 3  # its exact share is 2.999


@pytest.mark.parametrize("weights", [{"a": 5, "b": 3, "c": 2}, {"c": 0.4, "b": 0.6, "a": 1.0}])
def test_the_order_that_stored_runs_rely_on(weights):
    order, _ = interleave([(10, weights), (10, {"a": 1, "d": 2})])
    assert "".join(order.locate(position)[0] for position in range(20)) == "abacabacabdaddaddadd"
