import itertools

import pytest
from hypothesis import given, settings, strategies as st

from cachewatch.control import Resource
from cachewatch.control.pools._tree import EPSILON, ROOT, Node, Tree, add_up, entitlements, root_resources

PARENTS = {"P1": ROOT, "P2": ROOT, "P3": ROOT, "P11": "P1", "P12": "P1", "P21": "P2", "P22": "P2"}


def entitled(capacity, terms, demand, parents=None):
    nodes = [Node(id=ROOT, name=ROOT, parent=None, resources=root_resources({"cpu": capacity}))]
    for id, each in terms.items():
        nodes.append(Node(id=id, name=id, parent=(parents or {}).get(id, ROOT), resources={"cpu": each}))
    tree = Tree(nodes)
    result = entitlements(tree, add_up(tree, {id: {"cpu": amount} for id, amount in demand.items()}))
    return {id: amounts["cpu"] for id, amounts in result.items()}


@pytest.mark.parametrize(
    ("demand", "static", "expected"),
    [
        ({"P11": 20}, (), {"P1": 46.67, "P11": 33.33, "P12": 13.33}),
        ({"P11": 20, "P21": 20}, (), {"P11": 30, "P12": 10, "P21": 30}),
        (
            {"P11": 20, "P21": 20, "P22": 20},
            (),
            {"P11": 26.67, "P21": 26.67, "P22": 26.67, "P1": 33.33, "P2": 53.33, "P3": 13.33},
        ),
        (
            dict.fromkeys(["P11", "P12", "P21", "P22", "P3"], 40),
            (),
            dict.fromkeys(["P1", "P2", "P3"], 33.33) | dict.fromkeys(["P11", "P12", "P21", "P22"], 16.67),
        ),
        ({"P11": 20}, ("P11", "P12"), {"P11": 28.33}),
    ],
)
def test_pelotons_examples_hold(demand, static, expected):
    terms = {id: Resource(reservation=10, limit=1000, static=id in static) for id in PARENTS}
    result = entitled(100, terms, demand, PARENTS)
    assert {id: result[id] for id in expected} == pytest.approx(expected, abs=0.01)


def test_demand_beyond_the_limit_is_not_met():
    result = entitled(6000, dict.fromkeys(PARENTS, Resource(reservation=1000, limit=1000)), {"P11": 2000}, PARENTS)
    assert (result["P11"], result["P12"]) == (1000, 0)


def test_a_pool_without_a_share_gets_only_what_no_other_wants():
    terms = {"a": Resource(share=0), "b": Resource()}
    assert entitled(10, terms, {"a": 50, "b": 4}) == {ROOT: 10, "a": 6, "b": 4}
    assert entitled(10, terms, {"a": 50, "b": 50})["a"] == 0
    assert entitled(10, {"a": Resource(share=0)}, {"a": 4})["a"] == 4


def test_shares_that_differ_widely_take_no_longer():
    terms = {"a": Resource(share=1e-12), "b": Resource(share=1e12)}
    assert entitled(100, terms, {"a": 500, "b": 1})["a"] == pytest.approx(99)


def test_reservations_shrink_with_their_parent():
    terms = {"a": Resource(reservation=30, static=True), "b": Resource(reservation=10, static=True)}
    assert entitled(20, terms, {}) == {ROOT: 20, "a": 15, "b": 5}


def in_rounds(left, terms, demand):
    """Peloton's own procedure, for one level."""
    want = {id: min(demand[id], each.limit) for id, each in terms.items()}
    given = {id: each.reservation if each.static else min(want[id], each.reservation) for id, each in terms.items()}
    unmet = {id: max(0, want[id] - each.reservation) for id, each in terms.items()}
    left, shares = left - sum(given.values()), sum(each.share for id, each in terms.items() if unmet[id])
    while left > EPSILON and max(unmet.values()) > EPSILON:
        budget = left
        for id, each in terms.items():
            extra = min(budget * each.share / shares, unmet[id], left)
            given[id], unmet[id], left = given[id] + extra, unmet[id] - extra, left - extra
    shares = sum(each.share for each in terms.values())
    return {id: min(given[id] + left * each.share / shares, each.limit) for id, each in terms.items()}


TERMS = st.builds(
    Resource, reservation=st.integers(0, 20), limit=st.integers(20, 100), share=st.integers(1, 9), static=st.booleans()
)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(TERMS, st.integers(0, 150)), min_size=1, max_size=5))
def test_the_result_is_that_of_handing_out_in_rounds(pools):
    terms, demand = (dict(zip(map(str, itertools.count()), each, strict=False)) for each in zip(*pools, strict=True))
    assert entitled(100, terms, demand) == pytest.approx({ROOT: 100, **in_rounds(100, terms, demand)}, abs=0.02)
