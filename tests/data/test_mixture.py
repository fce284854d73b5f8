"""The streams of mixtures, and the split of a corpus. Each token here is its own index."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import data
from data.sequences import Sequences

BLOCK = 4
FIRST_ID = {"a": 0, "b": 1000, "c": 2000, "d": 3000}
TOKENS = {"a": 90, "b": 50, "c": 210, "d": 37}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    config = data.DataConfig("mix", cache_dir=str(folder), val_fraction=0.2, val_split="spread")
    for name, first in FIRST_ID.items():
        np.save(folder / f"{name}.npy", np.arange(first, first + TOKENS[name], dtype=np.uint16))
        config.mix[name] = data.SourceConfig(1, "tokens", str(folder / f"{name}.npy"))
    return data.prepare_mixture(config)


def source_of(token):
    return "abcd"[token // 1000]


WEIGHTS = st.dictionaries(st.sampled_from("abcd"), st.floats(0, 5)).filter(
    lambda weights: any(weights.values())
)
# Each launch has its weights, skips some positions at its start, and then trains on some.
LAUNCHES = st.lists(
    st.tuples(WEIGHTS, st.integers(0, 9), st.integers(1, 40)), min_size=1, max_size=7
)


@given(LAUNCHES, st.integers(0, 3))
def test_no_reweighting_repeats_or_misses_a_sequence(mixture, launches, seed):
    state, skips, trained = None, [], {}
    for weights, skipped, length in launches:
        stream = data.MixtureStream(mixture, BLOCK, seed)
        if state:
            stream.load_state_dict(json.loads(state))
        skips.append((stream.position, stream.position + skipped))
        stream.leave_out(skips)
        stream.set_weights(stream.taken, weights)
        stream.set_weights(stream.taken + length, {"d": 1})  # the next launch changes its mind
        for _ in range(length):
            position = stream.after(stream.position, 0)
            trained[position] = int(stream.batch(position, 1)[0][0, 0])
            assert weights[source_of(trained[position])] > 0
            stream.position = stream.after(position, 1)
        state = json.dumps(stream.state_dict())

    tokens = stream.metrics(step=1, last_step=1)
    for name in FIRST_ID:
        count = sum(source_of(token) == name for token in trained.values())
        assert tokens.get(f"tokens/{name}", 0) == count * BLOCK

    # With the skipped positions put back, each source goes through whole epochs.
    stream.leave_out([])
    everything = stream.batch(0, stream.position)[0][:, 0].tolist()
    assert all(everything[position] == token for position, token in trained.items())
    for name in FIRST_ID:
        source = Sequences(mixture.corpora[name], mixture.configs[name], BLOCK, seed)
        held_out = {int(source.held_out(index)[0]) for index in range(source.held_out_size)}
        starts = range(FIRST_ID[name], FIRST_ID[name] + TOKENS[name] - BLOCK, BLOCK)
        own = [token for token in everything if source_of(token) == name]
        for first in range(0, len(own), source.epoch_size):
            epoch = own[first : first + source.epoch_size]
            assert len(set(epoch)) == len(epoch)
            assert set(epoch) <= set(starts) - held_out
            if len(epoch) == source.epoch_size:
                assert set(epoch) | held_out == set(starts)


def test_skipped_positions_keep_the_weights_from_before_the_change(mixture):
    stream = data.MixtureStream(mixture, BLOCK, seed=0)
    stream.leave_out([(6, 10)])
    stream.set_weights(0, {"a": 1})
    stream.set_weights(6, {"b": 1})
    assert stream.text(5, 2).count("[source b]") == 1
    stream.leave_out([])
    sources = [source_of(token) for token in stream.batch(0, 12)[0][:, 0].tolist()]
    assert "".join(sources) == "aaaaaaaaaabb"


def test_small_changes_of_the_weights_add_up_to_a_shift(mixture):
    stream = data.MixtureStream(mixture, BLOCK, seed=0)
    for number in range(8):
        stream.set_weights(10 * number, {"a": 100 - 4 * number, "b": 4 * number})
    shifts = []
    for stream.position in range(0, 80, 5):
        if stream.shifts_within(5):
            shifts.append(stream.position)
    assert shifts == [0, 30, 60]


def test_validation_has_every_source_and_the_last_steps_weights(mixture):
    stream = data.MixtureStream(mixture, BLOCK, seed=0)
    stream.set_weights(0, {"a": 3, "b": 1})
    stream.set_weights(8, {"c": 1})
    stream.position = 8
    held_out = stream.validation(sequences=3, batch_size=2)
    batches = [held_out.batch(number)[0] for number in range(len(held_out))]
    losses = [float(inputs[0, 0] // 1000) for inputs in batches]
    assert held_out.metrics(losses) == {
        "val_loss": 0.25,
        **{f"val_loss/{name}": first / 1000 for name, first in FIRST_ID.items()},
    }


class Counting:
    """A corpus of any size, without its files."""

    held_out = 0
    is_packed = False

    def __init__(self, tokens):
        self.tokens = tokens

    def read(self, start, count):
        assert 0 <= start < start + count <= self.tokens
        return np.arange(start, start + count)


@given(st.integers(200, 20_000), st.floats(0.05, 0.9))
def test_a_spread_split_holds_out_its_share_of_each_half(tokens, fraction):
    config = data.DataConfig(val_fraction=fraction, val_split="spread", shuffle=False)
    source = Sequences(Counting(tokens), config, BLOCK, seed=0)
    training = [source.training(number)[0] for number in range(source.epoch_size)]
    held_out = [source.held_out(index)[0] for index in range(source.held_out_size)]
    assert sorted(training + held_out) == list(range(0, tokens - BLOCK, BLOCK))
    for half in range(tokens // 2), range(tokens // 2, tokens):
        count = sum(int(start) in half for start in held_out)
        assert count == pytest.approx(fraction * len(half) / BLOCK, rel=0.04, abs=2)
