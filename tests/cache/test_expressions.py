import enum
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import attrs
import pytest
import trio
from hypothesis import given, settings, strategies as st

from cachewatch import BadQuery, Expression, Kind, PushSource, Put, WaitTimeout, all_of, gone, open_cache
from cachewatch.cache import Query, Selection
from cachewatch.kubernetes import ObjectKind
from cachewatch.reading import engine_of
from cachewatch.tasks import WALL_CLOCK

pytest.importorskip("cel_expr_python")

PODS = ObjectKind("pods", "v1", "Pod")
TEN = str(list(range(10)))


class Colour(enum.Enum):
    RED = "red"


@attrs.frozen
class Disk:
    size: int | None = 10
    since: datetime | None = None


@attrs.frozen
class Box:
    name: str = "a"
    type: str = "big"
    owner: str | None = None
    note: str | None = None
    colour: Colour = Colour.RED
    lease: timedelta = timedelta(minutes=5)
    root: Disk = Disk(since=datetime(2020, 1, 1, tzinfo=UTC))
    disks: tuple[Disk, ...] = (Disk(), Disk(20))


class BoxKind(Kind):
    def unknown_field(self, value, path):
        return "this mode can't know it" if path in (("owner",), ("root", "size"), ("disks", "since")) else None


async def on_box(expr):
    source = PushSource("shed", [BoxKind("box", Box, indexes={"name": "name"})])
    async with open_cache(source) as cache:
        await source.snapshot([Put("box", "a", Box())])
        selection = Selection(engine_of(cache).state, Query("box", expr=expr))
        return selection.verdict(selection.tables[0], Box())


def on_pod(expr, **fields):
    pod = PODS.decode({"metadata": {"name": "web-0", "namespace": "shop", "labels": {"a.io/b": "c"}}, **fields})
    (test,) = Query(expr=expr).expr
    return test.verdict(PODS.view(pod), {}, time.time())


@pytest.mark.parametrize(
    "expr",
    [
        'name == "a" && self.name == .name',
        'type == "big" && type(name) == string',
        'colour == "red" && lease == duration("5m")',
        'root.since == timestamp("2020-01-01T01:00:00+01:00") && now - timestamp(root.since) > duration("1h")',
        "disks.exists(d, d.size > 15.5) && disks[0].size == 10 && size(disks) == 2",
        "disks.filter(d, d.size > 10).all(name, name.size == 20)",
        "disks.map(d, d.size) == [10, 20]",
        "note == null",
        "!has(self.note) && has(self.name)",
        'owner == "ann" || name == "a"',
        "root.size > 1 || root.since < now",
        ['name == "a"', "true"],
    ],
)
async def test_what_is_true_of_a_typed_value(expr):
    assert await on_box(expr) is True


@pytest.mark.parametrize(
    "expr",
    [
        'owner != "ann"',
        "owner == null",
        "has(self.owner)",
        'self.?owner.orValue("") == "ann"',
        'self["owner"] == "ann"',
        "has(root.size)",
        "root.size == null",
        'root.size == 1 || "size" in root',
        "disks.exists(d, has(d.since))",
        "disks.exists(d, d.since == null)",
        'owner == "ann" && name == "a"',
    ],
)
async def test_no_way_of_asking_makes_an_unknown_field_a_no(expr):
    assert (await on_box(expr)).reason == "this mode can't know it"
    assert (await on_box(f"!({expr})")).reason == "this mode can't know it"


async def test_a_known_no_decides_despite_an_unknown():
    assert await on_box('root.size > 1 && name == "b"') is False
    assert await on_box(['owner == "ann"', 'name == "b"']) is False


@pytest.mark.parametrize(
    ("expr", "cause"),
    [
        ('nme == "a"', 'did you mean "name"'),
        ("self.root.sise > 1", 'did you mean "size"'),
        ("has(root.sise)", 'did you mean "size"'),
        ("disks[0].sise > 1", 'did you mean "size"'),
        ("disks.all(d, disks.exists(e, d.size > e.sise))", 'did you mean "size"'),
        ("disks.filter(d, true).all(d, d.sise > 1)", 'did you mean "size"'),
        ("self.?disks.orValue([]).all(d, d.sise > 1)", 'did you mean "size"'),
        ('root == "big"', "a whole Disk"),
        ('name = "a"', "column 6: Syntax error"),
        ("name.startswith('a')", "undeclared reference to 'startswith'"),
        ("size(name)", "true or false, got one of type int"),
        ("now > 5", "no matching overload"),
        ('lease > duration("1d")', 'such as "90s" or "48h"'),
        ('now > timestamp("2026-01-01")', "expected a timestamp"),
        ('name.matches("(")', "regular expression"),
        ("name.matches(type)", "one text in quotes"),
        (" ", "expected a CEL expression"),
        ('name == "\ud800"', "expected a CEL expression"),
        (5, "expected a CEL expression"),
        (["true"] * 17, "at most 16"),
        pytest.param("true && " * 600 + "true", "at most 4,096", id="long"),
        pytest.param("(" * 2000 + "true" + ")" * 2000, "limit", id="deep"),
        pytest.param("1" + "+1" * 2000 + ">0", "limit", id="chain"),
        pytest.param(f"{TEN}.all(a, " * 6 + "true" + ")" * 6, "costs too much", id="loops"),
        pytest.param("[name]" + ".map(x, x+x+x+x+x+x+x+x)" * 12 + " == []", "costs too much", id="doubling"),
        (r'name.matches("\\pL{400}")', "costs too much"),
        ('name.matches("(.{30}){30}(.{30}){30}")', "costs too much"),
    ],
)
async def test_what_can_never_be_answered_is_refused_with_the_cause(expr, cause):
    with pytest.RaisesGroup(pytest.RaisesExc(BadQuery, match=cause), allow_unwrapped=True):
        await on_box(expr)


def nested(depth):
    return {"x": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("expr", "fields", "reason"),
    [
        ("status.containerStatuses.all(c, c.ready)", {"status": {}}, "status.containerStatuses is absent; to allow"),
        ('status.phase != "Failed"', {}, "has(self.status)"),
        ("spec.a < 3", {"spec": {"a": None}}, "spec.a is null"),
        ("spec.a", {"spec": {"a": "yes"}}, "gives 'yes', not a bool"),
        ("1 / spec.a == 1", {"spec": {"a": 0}}, "divide by zero"),
        ("spec.a > 1", {"spec": {"a": 2**70}}, "out of range"),
        ("spec.exists(c, c.status == true)", {"spec": [{"status": "True"}]}, "another type"),
        ('spec.a != "80"', {"spec": {"a": 80}}, "another type"),
        ("size(spec) > 0", {"spec": nested(300)}, "nested more than 100 deep"),
        ("spec.all(a, spec.all(b, a + b >= 0))", {"spec": list(range(120))}, "more than 10,000 turns"),
        ("size(spec.l.map(a, spec.s + spec.s)) > 0", {"spec": {"l": [0] * 9000, "s": "x" * 10**6}}, "costs too much"),
    ],
)
def test_an_object_that_the_expression_fails_on_is_unknown(expr, fields, reason):
    assert reason in on_pod(expr, **fields).reason


@pytest.mark.parametrize(
    ("expr", "fields"),
    [
        ('metadata.name == "web-0" && metadata.namespace == "shop" && metadata.labels["a.io/b"] == "c"', {}),
        ('metadata.labels.exists(key, metadata.labels[key] == "c") && "a.io/b" in metadata.labels', {}),
        ("!has(status.loadBalancer.ingress) && spec.?replicas.orValue(1) == 1", {}),
        ("has(self.status) && !has(status.a)", {"status": {"a": None}}),
        ("!has(self.status) || has(status.a)", {}),
        ("spec.a == 1", {"spec": {"a": 1, "unread": nested(300)}}),
        ('spec.a == 80 || spec.a == "80"', {"spec": {"a": "80"}}),
        ('size(self) == 2 && spec.all(key, key == "a")', {"spec": {"a": 1}}),
        ('spec.all(c, c.env.all(e, e.name.contains("A")))', {"spec": [{"env": [{"name": "A" * 50}] * 500}] * 3}),
    ],
)
def test_what_is_true_of_an_object(expr, fields):
    assert on_pod(expr, **fields) is True


_KEYS = st.sampled_from("abc")
_VALUES = st.recursive(
    st.integers(0, 2), lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner), max_leaves=8
)
_PATHS = st.lists(st.sampled_from([".a", ".b", '["c"]', "[0]"]), max_size=2).map("".join)
_FORMS = ["spec{} == spec{}", "size(spec{}) > size(spec{})", "spec{}.exists(x, x{} == 1)", "spec{}.all(x, has(x{}.a))"]
_FORMS += ['"a" in spec{} || has(spec{}.b)', "spec{}.filter(x, x != 0).exists_one(y, y{} == 1)"]
_TESTS = st.builds(str.format, st.sampled_from(_FORMS), _PATHS, _PATHS)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(_TESTS, st.sampled_from(["&&", "||", "=="]), _TESTS, st.dictionaries(_KEYS, _VALUES))
def test_passing_only_the_named_fields_changes_no_answer(left, sign, right, spec):
    from cachewatch.cache.fields._cel import CelError, program

    expr = f"({left}) {sign} ({right})"
    try:
        on_the_whole = program(expr, ["spec"])({"spec": spec})
    except CelError:
        return
    assert on_pod(expr, spec=spec) is on_the_whole


async def test_an_expression_is_a_waits_test_and_its_blocker_says_what_was_found(autojump_clock):
    source = PushSource("shed", [BoxKind("box", Box, indexes={"name": "name"})])
    async with open_cache(source) as cache:
        await source.snapshot([Put("box", "a", Box()), Put("box", "b", Box("b", disks=()))])
        assert cache.count(Box, by="name", expr="size(disks) > 0") == {"a": 1}
        assert len(await cache.wait_for(all_of(Box, ["type=big", Expression("disks.all(d, d.size > 5)")]))) == 2
        with pytest.raises(WaitTimeout, match=r"box a: disks\.size is 10,20"):
            await cache.wait_for(all_of(Box, Expression("disks.all(d, d.size > 15)")), timeout=1)
        with pytest.raises(WaitTimeout, match="this mode can't know it"):
            await cache.wait_for(gone(Box, expr='owner == "ann"'), timeout=1)


def test_the_engine_is_loaded_by_the_first_expression_and_its_absence_is_explained():
    program = """
import sys, cachewatch.cli.commands._get, cachewatch.daemon
cachewatch.all_of("unit", "life=alive")
assert "cel_expr_python" not in sys.modules and "google.protobuf" not in sys.modules
sys.modules["cel_expr_python"] = None
cachewatch.Expression("true")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "BadQuery: expr: expressions need the package cel-expr-python" in done.stderr


async def test_a_wait_on_the_time_ends_though_nothing_changes(autojump_clock):
    start = Box().root.since.timestamp()
    WALL_CLOCK.set(lambda: start + trio.current_time())
    source = PushSource("shed", [BoxKind("box", Box)])
    async with open_cache(source) as cache:
        await source.snapshot([Put("box", "a", Box())])
        await cache.wait_for(all_of(Box, Expression("now - root.since > lease")), timeout=600)
    assert 300 < trio.current_time() < 310
