import copy

import attrs
import msgspec
import pytest
from hypothesis import given, settings, strategies as st

from cachewatch import Kind
from cachewatch.cache import SourceState, State, differences, parse_path, values_at
from cachewatch.cli._changes import change_lines
from cachewatch.juju._kinds import make_kinds
from cachewatch.juju.model import Application
from cachewatch.kubernetes import ObjectKind
from cachewatch.replication._describe import Redactor, kind_frame, with_fingerprints
from cachewatch.replication._follower import Catalog


def table_of(kind, reveal=()):
    state, source = State(lambda: 0.0), SourceState("one", required=True, reveal=reveal)
    state.add_source(source)
    state.declare(source, kind)
    return source.tables[kind.name]


PLAIN = table_of(Kind("thing", dict))
PODS, SECRETS = table_of(ObjectKind("pods")), table_of(ObjectKind("secrets"))


def told(old, new, table=PLAIN, **options):
    return [(each.path, each.how, each.old, each.new) for each in differences(table, old, new, **options)]


def kube(table, metadata=(), **fields):
    return table.kind.decode({"metadata": {"name": "a", **dict(metadata)}, **fields})


def excerpt(old, new):
    [only] = differences(PLAIN, {"text": old}, {"text": new})
    return [(line.sign, line.number, line.text) for line in only.excerpt]


def test_items_are_matched_by_name_and_their_order_is_told_apart():
    a, b, c = ({"name": name, "value": 1} for name in "abc")
    assert told({"env": [a, b, c]}, {"env": [{"name": "d"}, c, b | {"value": 2}]}) == [
        ('env[?(@.name=="a")]', "removed", a, None),
        ('env[?(@.name=="d")]', "added", None, {"name": "d"}),
        ('env[?(@.name=="b")].value', "changed", 1, 2),
        ("env", "reordered", ["b", "c"], ["c", "b"]),
    ]


@pytest.mark.parametrize("shared", [{"name": "same"}, {}])
def test_an_item_among_namesakes_displaces_none(shared):
    a, b, c = (shared | {"value": value} for value in "abc")
    assert told({"env": [a, b]}, {"env": [c, a, b]}) == [("env[0]", "added", None, c)]
    assert told({"env": [a, b]}, {"env": [a, c]}) == [("env[1].value", "changed", "b", "c")]


def test_a_key_that_tells_items_apart_is_preferred():
    mounts = [{"name": "data", "mountPath": path} for path in ("/a", "/b")]
    [(path, *_)] = told(kube(PODS, mounts=mounts), kube(PODS, mounts=mounts[1:]), PODS)
    assert path == 'mounts[?(@.mountPath=="/a")]'


def test_null_is_not_absent_and_plain_lists_are_whole():
    assert told({"a": None, "args": ["x"]}, {"b": None, "args": ["y", "x"]}) == [
        ("a", "removed", None, None),
        ("args", "changed", ["x"], ["y", "x"]),
        ("b", "added", None, None),
    ]


def test_a_long_text_shows_the_part_that_differs():
    lines = [f"line {number}" for number in range(1, 5001)]
    edited = [*lines[:9], *lines[10:4000], *["new"] * 1000, *lines[4000:-1], "end"]
    found = excerpt("\n".join(lines), "\n".join(edited))
    assert found[:4] == [(" ", 9, "line 9"), ("-", 10, "line 10"), (" ", 3999, "line 4000"), ("+", 4000, "new")]
    assert found[-4:] == [
        ("...", 0, "and 982 more"),
        (" ", 5998, "line 4999"),
        ("-", 5000, "line 5000"),
        ("+", 5999, "end"),
    ]
    [(_, _, old), (_, _, new)] = excerpt("x" * 9000 + "old" + "y" * 9000, "x" * 9000 + "new" + "y" * 9000)
    assert "xoldy" in old
    assert "xnewy" in new
    assert excerpt([*lines], [*lines, "one more"])[1:] == [("+", 5001, '"one more"')]


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: "a\nb\n" * 100_000 if seed else "b\nb\na\n" * 100_000,
        lambda seed: {f"key{number}": seed for number in range(20_000)},
        lambda seed: [{"name": "same", "value": number * seed} for number in range(5000)],
        lambda seed: {"big": ["x" * 100] * 10_000} if seed else {},
    ],
)
@pytest.mark.slow
def test_huge_values_give_a_small_answer(make):
    found = differences(PLAIN, {"it": make(0)}, {"it": make(1)})
    assert len(msgspec.json.encode(found)) < 20_000
    assert found[-1].cut or found[-1].how == "more"
    assert not any(
        each.cut or each.how == "more" for each in differences(PLAIN, {"it": make(0)}, {"it": make(1)}, whole=True)
    )


def test_noise_is_told_only_when_there_is_nothing_else():
    def pod(version, phase, order=1, **metadata):
        conditions = [{"type": name, "lastHeartbeatTime": version} for name in "AB"[::order]]
        return kube(PODS, {"resourceVersion": version, **metadata}, status={"phase": phase, "conditions": conditions})

    applied = {"kubectl.kubernetes.io/last-applied-configuration": "{}"}
    assert told(pod("1", "Pending"), pod("2", "Running", -1, annotations=applied), PODS) == [
        ("status.phase", "changed", "Pending", "Running")
    ]
    assert told(pod("1", ""), pod("2", "", annotations=applied | {"a": "b"}), PODS) == [
        ("metadata.annotations", "added", None, {"a": "b"})
    ]
    found = differences(PODS, pod("1", ""), pod("2", ""))
    assert [each.noise for each in found] == [True] * 3
    [line] = change_lines("", "updated", {"source": "", "kind": "pods", "scope_name": "", "name": "a"}, found)
    assert "only bookkeeping: metadata.resourceVersion" in line[-1].text


def relayed(table, value, redactor):
    return with_fingerprints(table.kind, *redactor.redact(table, value))


def test_a_secret_is_told_by_key_or_as_in_doubt_and_never_shown():
    old = kube(SECRETS, data={"same": "hunter1", "turned": "hunter2"})
    new = kube(
        SECRETS, {"annotations": {"note": "hunter5"}}, data={"same": "hunter1", "turned": "hunter3", "new": "hunter4"}
    )
    one, other = Redactor(), Redactor()

    def secrets(old, new):
        found = differences(SECRETS, old, new)
        assert b"hunter" not in msgspec.json.encode(found)
        assert [each.new for each in found if not each.secret] == [{"note": "<redacted>"}, "<redacted>"]
        return {each.path: bool(each.doubt) for each in found if each.secret}

    assert secrets(old, new) == {"data.turned": False}
    assert secrets(*(relayed(SECRETS, relayed(SECRETS, each, one), Redactor()) for each in (old, new))) == {
        "data.turned": False
    }
    in_doubt = {"data.same": True, "data.turned": True}
    assert secrets(relayed(SECRETS, old, one), relayed(SECRETS, new, other)) == in_doubt
    assert secrets(*(relayed(SECRETS, SECRETS.redacted(each), one) for each in (old, new))) == in_doubt
    assert relayed(SECRETS, old, one) == relayed(SECRETS, old, other) == SECRETS.redacted(old)
    assert ("data.turned", "changed", "hunter2", "hunter3") in told(old, new, table_of(SECRETS.kind, ("turned",)))


def test_a_setting_that_changes_on_a_replica_does_not_take_its_default_along():
    table, redactor = table_of(next(kind for kind in make_kinds() if kind.cls is Application)), Redactor()
    old = Application(model_uuid="u", name="web", config={"port": 1}, charm_defaults={"port": 0})
    values = (relayed(table, each, redactor) for each in (old, attrs.evolve(old, config={"port": 2})))
    assert [each.path for each in differences(table, *values)] == ["config.port"]


NAMES = st.sampled_from(["a", "name", "b.c/d", "$", "", "0", 'q"\\', "x y", "*", "é\n", "\x1b", "[1]"])
VALUES = st.recursive(
    st.none() | st.integers(2, 4) | NAMES,
    lambda inner: (
        st.dictionaries(NAMES, inner, max_size=3)
        | st.lists(st.fixed_dictionaries({"name": NAMES | st.integers(2, 3), "v": inner}), max_size=3)
        | st.lists(inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(NAMES, VALUES, VALUES)
def test_paths_lead_a_filter_to_what_is_told(name, old, new):
    old, new = {name: old}, {name: copy.deepcopy(new)}
    found = differences(PLAIN, old, new)
    assert bool(found) == (old != new)
    for each in found:
        value, shown = (old, each.old) if each.how == "removed" else (new, each.new)
        assert each.how == "reordered" or values_at(value, parse_path(each.path)) == [shown]


def test_a_path_is_never_deeper_than_a_filter_may_be():
    old, new = 1, 2
    for _ in range(60):
        old, new = ({"a.b.c.d.e.f": [{"name": "x", "v": each}]} for each in (old, new))
    [only] = differences(PLAIN, old, new)
    assert values_at(new, parse_path(only.path))


def test_a_change_that_is_out_of_sight_is_not_called_noise():
    table = table_of(ObjectKind("pods", metadata_only=True))
    [only] = differences(table, *(kube(table, {"generation": number}) for number in (1, 2)))
    assert not only.noise


def test_a_replica_without_the_class_knows_its_noise_and_its_items():
    class Probe(Kind):
        noise, item_keys = ("checked",), ("host",)

    table = table_of(Catalog({}).find(kind_frame(table_of(Probe("probe", dict)), packed=False)))
    old, new = ({"checked": up, "targets": [{"host": "a", "up": up}]} for up in (False, True))
    assert told(old, new, table) == [('targets[?(@.host=="a")].up', "changed", False, True)]
