"""The order in which a restore tries the checkpoints."""

from hypothesis import given
from hypothesis import strategies as st

from ft.checkpoint import catalog
from ft.checkpoint.catalog import Candidate, Copy, SlotLine

STEPS = st.integers(1, 4)
LINES = st.tuples(
    st.integers(0, 2),
    st.builds(
        SlotLine,
        STEPS,
        st.integers(1, 2),
        st.integers(0, 1),
        st.just(2),
        st.sampled_from(["own-a", "replica-b"]),
    ),
)


@given(st.lists(LINES, max_size=20), st.sets(STEPS), STEPS)
def test_the_newest_comes_first_and_only_snapshots_with_every_shard_count(lines, stored, at_most):
    candidates = [*map(Candidate, stored), *catalog.snapshots_in(lines)]
    order = catalog.choose(candidates, at_most)

    held = {(line.step, line.generation, line.shard) for _, line in lines}
    whole = {(step, made) for step, made, _ in held if {(step, made, 0), (step, made, 1)} <= held}
    expected = [(step, "RAM") for step, _ in whole] + [(step, "storage") for step in stored]
    expected = sorted(
        (pair for pair in expected if pair[0] <= at_most), key=lambda p: (-p[0], p[1])
    )
    assert [(each.step, "RAM" if each.copies else "storage") for each in order] == expected


def test_each_node_reads_its_own_copy_and_a_peers_is_the_last_choice():
    slots = (1, "replica-a"), (0, "own-b"), (0, "own-c"), (2, "own-d")
    (snapshot,) = catalog.snapshots_in([(node, SlotLine(5, 1, 0, 1, name)) for node, name in slots])
    (untried,) = snapshot.copies
    assert catalog.take_copies(untried) == [Copy(0, "own-c"), Copy(2, "own-d")]
    assert catalog.take_copies(untried) == [Copy(0, "own-b")]
    assert catalog.take_copies(untried) == [Copy(1, "replica-a")]
    assert not untried


def test_storage_is_left_alone_if_ram_is_as_new():
    assert not catalog.needs_storage([Candidate(5)], last_stored=5)
    assert catalog.needs_storage([Candidate(4)], last_stored=5)
    assert catalog.needs_storage([], last_stored=0)
