from hypothesis import given
from hypothesis import strategies as st

from ft.base.cursor import Cursor

RANGES = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 10)), max_size=5)


@given(RANGES, st.integers(0, 60), st.integers(0, 20))
def test_the_cursor_visits_each_position_that_is_not_skipped(starts_and_lengths, position, count):
    ranges = [(start, start + length) for start, length in starts_and_lengths]
    used = [p for p in range(200) if not any(start <= p < end for start, end in ranges)]
    cursor = Cursor()
    cursor.leave_out(ranges)
    cursor.position = position
    assert cursor.taken == sum(p < position for p in used)
    assert cursor.after(position, count) == [p for p in used if p >= position][count]
