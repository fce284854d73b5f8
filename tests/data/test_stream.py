"""The stream's order, its held-out tokens and its skipped positions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data import Corpus, CorpusError, DataConfig, Stream
from data.permutation import permute


class CountingCorpus(Corpus):
    """A corpus of any size in which each token is its own offset."""

    def read(self, start, count):
        assert 0 <= start < start + count <= self.tokens
        return np.arange(start, start + count)


def stream(tokens, seed=0, **settings):
    corpus = CountingCorpus(None, tokens, tokens, vocab_size=0, fingerprint="")
    return Stream(corpus, DataConfig(**settings), block_size=5, seed=seed)


def starts(stream, position, size):
    """Return the offset in the corpus at which each sequence of a batch starts."""
    inputs, _ = stream.batch(position, size)
    return inputs[:, 0].tolist()


@given(st.integers(1, 600), st.integers(0, 2**64 - 1))
def test_the_shuffle_is_a_permutation(size, seed):
    assert sorted(permute(i, size, seed) for i in range(size)) == list(range(size))


def test_the_shuffle_mixes():
    order = [permute(i, 10_000, 1) for i in range(10_000)]
    assert abs(np.corrcoef(order, range(10_000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


def test_the_order_is_pinned_because_stored_runs_resume_by_it():
    assert starts(stream(1000), 186, 6) == [450, 100, 605, 290, 580, 750]


def test_each_epoch_holds_every_sequence_once_in_an_order_of_its_own():
    data = stream(1000, val_fraction=0.1)
    first, second = starts(data, 0, 179), starts(data, 179, 179)
    assert sorted(first) == sorted(second) == list(range(0, 895, 5))
    assert first != second
    assert first != starts(stream(1000, seed=1, val_fraction=0.1), 0, 179)
    assert starts(stream(1000, val_fraction=0.1, shuffle=False), 177, 4) == [885, 890, 0, 5]


@given(st.integers(0, 10**15), st.integers(1, 4), st.integers(1, 4))
def test_a_position_holds_the_same_sequence_in_any_batch(position, a, b):
    data = stream(10**13)
    inputs, targets = data.batch(position, a + b)
    assert inputs[:, 0].tolist() == starts(data, position, a) + starts(data, position + a, b)
    assert (targets == inputs + 1).all()


def test_held_out_sequences_are_fixed_spread_and_never_trained_on():
    data = stream(1000, val_fraction=0.1)
    assert data.batch(0, data.epoch_size)[1].max() < 900
    few = data.validation(3, 2)
    assert [few.batch(n)[0][:, 0].tolist() for n in range(len(few))] == [[900, 930], [960]]
    assert data.validation(1000, 4).sequences == 19


@pytest.mark.parametrize(("tokens", "val_fraction"), [(5, 0), (100, 0.05), (100, 0.99)])
def test_too_small_a_corpus_is_refused(tokens, val_fraction):
    with pytest.raises(CorpusError, match="too small"):
        stream(tokens, val_fraction=val_fraction)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=5), st.integers(0, 60))
def test_skipped_positions_are_left_out(skips, position):
    data = stream(10_000, shuffle=False)
    data.leave_out([(start, start + length) for start, length in skips])
    used = [p for p in range(200) if not any(a <= p < a + length for a, length in skips)]
    ahead = [p for p in used if p >= position]
    assert starts(data, position, 50) == [5 * p for p in ahead[:50]]
    data.position = position
    assert data.taken == len(used) - len(ahead)
