import json

import pytest
from hypothesis import given, settings, strategies as st

from cachewatch.juju.api._socket import ArraySplitter

TRICKY = st.sampled_from(['],["unit"', '"],["', "\\", "]", "{", ",", "é", ""])
VALUES = st.recursive(
    TRICKY | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=2),
    max_leaves=8,
)


def split(text, size):
    splitter, items = ArraySplitter(), []
    for start in range(1, len(text), size):
        items += splitter.feed(text[start : start + size], last=start + size >= len(text))
    return [bytes(item) for item in items], splitter.tail


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(TRICKY, VALUES) | VALUES, max_size=8), st.integers(1, 60), st.sampled_from([None, 1]))
@pytest.mark.slow
def test_the_items_are_the_same_wherever_the_pieces_end(values, size, indent):
    text = json.dumps(values, indent=indent)
    tail = b', "other": [["a"],["b"]]}}'
    items, found_tail = split(text.encode() + tail, size)
    assert [json.loads(item) for item in items] == json.loads(text)
    assert found_tail == tail


@pytest.mark.parametrize("size", [7, 1000])
@pytest.mark.parametrize("bad", [b'["b",nope]', b'["b",{"x":}]', b"[" * 5000 + b"]" * 5000], ids=range(3))
def test_a_malformed_item_is_one_item(bad, size):
    assert split(b'[["a"],%b,["c"]]' % bad, size) == ([b'["a"]', bad, b'["c"]'], b"")


def test_a_cut_array_never_looks_complete():
    text = b'[["a",{"b":[1]}],["c","]"],["d"]]'
    assert all(split(text[:end], 5)[1] is None for end in range(2, len(text)))


def test_items_come_out_while_the_array_is_still_arriving():
    splitter = ArraySplitter()
    assert all(len(splitter.feed(b'["unit","change",{}],' * 100)) in (99, 100) for _ in range(50))
