import collections
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ft.checkpoint.format.values import decode, encode

KEYS = st.integers() | st.sampled_from(["a", "ft.type", "items"]) | st.tuples(st.integers())
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | KEYS | st.sets(st.integers(), max_size=1),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner)
        | st.lists(KEYS).map(collections.Counter)
    ),
    max_leaves=8,
)


@given(VALUES)
def test_a_value_comes_back_from_json_with_its_types(value):
    assert repr(decode(json.loads(json.dumps(encode(value))))) == repr(value)


def test_what_json_can_hold_is_saved_as_it_is_and_an_object_is_refused():
    assert encode({"a": [1, 2.5, None, {"b": "c"}]}) == {"a": [1, 2.5, None, {"b": "c"}]}
    with pytest.raises(TypeError, match="deque"):
        encode([collections.deque()])
