import math

import pytest

from cachewatch.control.collections._decision import child_name, end_of, parse_index

NOON = "2030-01-01T12:00:00Z"
NOW = 1893499200.0


def site(key, **fields):
    return {"key": key, "kind": "site", **fields}


def test_live_entries_are_of_this_kind_and_not_yet_expired():
    entries = [
        site("z", note="ours"),
        {"key": "other", "kind": "volume"},
        site("now", expires_at=NOON),
        site("soon", expires_at="2030-01-01 13:00:01+01:00"),
        site("z", expires_at="2030-01-01T12:00:00.5Z"),
    ]
    index = parse_index({"entries": entries}, "site", NOW)
    assert (index.live, index.next_expiry, index.problems) == (("z", "soon"), NOW + 1, ())


@pytest.mark.parametrize(
    ("entry", "problem"),
    [(site(key), "a key of 1 to 512") for key in ("", ".", "..", "a/b", "a b", "é", "a\n", "k" * 513)]
    + [(site("a", expires_at=when), "time with its zone") for when in ("soon", "2031-01-01", "2031-01-01T00:00", 5)]
    + [
        (site("self"), "that of the index"),
        (site("list"), "that of the index"),
        (site(7), "needs quotes"),
        ({"key": "a"}, '"kind"'),
        (site("a", kind="Site"), "lower-case"),
        (site("a", kind="site "), "lower-case"),
        ("a", "a mapping"),
        (site("a", expiresAt=NOON), 'did you mean "expires_at"'),
    ],
)
def test_a_malformed_entry_is_dropped_alone(entry, problem):
    index = parse_index({"entries": [entry, site("A.z_0:~-"), site("k" * 512)]}, "site", NOW, "list")
    assert index.live == ("A.z_0:~-", "k" * 512)
    assert len(index.problems) == 1 and index.problems[0].startswith("entry 1: ") and problem in index.problems[0]


@pytest.mark.parametrize("data", [{}, {"entries": None}, {"entries": {"a": 1}}, {"entrys": []}])
def test_an_index_without_a_list_is_invalid_and_not_empty(data):
    with pytest.raises(ValueError, match="expected a list"):
        parse_index(data, "site", NOW)


def test_an_index_holds_256_live_entries():
    entries = [site(f"s{n}") for n in range(256)] + [site("old", expires_at=NOON)]
    assert len(parse_index({"entries": entries}, "site", NOW).live) == 256
    with pytest.raises(ValueError, match="at most 256"):
        parse_index({"entries": entries}, "site", NOW - 1)


@pytest.mark.parametrize(
    ("record", "durable", "ephemeral"),
    [
        ({"reserved": False, "ended_at": None}, math.inf, math.inf),
        ({"reserved": True}, -math.inf, -math.inf),
        ({"ended_at": "2040-01-01T00:00:00Z"}, -math.inf, -math.inf),
        ({"created_at": NOON, "ttl": 60}, math.inf, NOW + 60),
        ({"created_at": NOON, "ttl": "1h30m"}, math.inf, NOW + 5400),
        *[({"created_at": NOON, "ttl": ttl}, math.inf, math.inf) for ttl in (0, -1, "0s")],
    ],
)
def test_a_record_ends_by_its_marks_or_if_ephemeral_by_its_age(record, durable, ephemeral):
    assert (end_of(record, ephemeral=False), end_of(record, ephemeral=True)) == (durable, ephemeral)


@pytest.mark.parametrize(
    "record", [{"reserved": "no"}, {"ttl": 5}, *[{"ttl": ttl, "created_at": NOON} for ttl in ("a while", [], 10**400)]]
)
def test_a_record_whose_end_is_unclear_is_invalid(record):
    with pytest.raises(ValueError, match=r"reserved|ttl"):
        end_of(record, ephemeral=True)


def test_a_child_is_named_by_its_key_or_else_by_its_hash():
    for key in ("shop", "0.a-b.c", "a" * 253):
        assert child_name(key) == key
    assert child_name("ABC") == "r-b5d4045c3f46"
    for key in ("a_b", "a:b", "-a", "a-", "a..b", "a.-b", "a" * 254):
        assert child_name(key).startswith("r-") and len(child_name(key)) == 14
