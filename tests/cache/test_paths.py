"""How paths and clauses are read, and what they find."""

import attrs
import pytest

from cachewatch import BadQuery
from cachewatch.cache import Query, Template, parse_goal, parse_path, values_at
from cachewatch.juju import Application, Constraints, Unit
from cachewatch.juju._kinds import make_kinds

CONDITIONS = [{"type": "Ready", "status": "False"}, {"type": "Scheduled", "status": "True"}]
VALUE = {
    "a": {"k.x/y": "v", "my key": "a=b", "q": '"x"'},
    "list": [{"n": 1}, {"n": 2}],
    "status": {"conditions": CONDITIONS},
}
KINDS = {kind.name: kind for kind in make_kinds()}


def holds(*clauses, value=VALUE):
    return all(test.passes(value) for test in Query(where=parse_goal(clauses)).tests)


@pytest.mark.parametrize(
    ("paths", "found"),
    [
        (
            ["a.k.x/y", r".a.k\.x/y", 'a["k.x/y"]', "$['a']['k.x/y']", '.a."k.x/y"?', r"{ .a.k\.x/y }", '.["a"].k.x/y'],
            ["v"],
        ),
        (["list.n", "list[*].n", ".list[].n", "list[:].n", "list[0,1].n", "..n", "list.*.n"], [1, 2]),
        (["list.1.n", "list[1].n", "list[-1].n", ".list.[1].n", "list[?(@.n>1)].n", "list[?(@.n != 1)].n"], [2]),
        (["list[2].n", "list[-3].n", "a[0]", "absent.b"], []),
        (["a.my key"], ["a=b"]),
    ],
)
def test_spellings_of_a_path(paths, found):
    assert [values_at(VALUE, parse_path(path)) for path in paths] == [found] * len(paths)


@pytest.mark.parametrize(
    ("clause", "message"),
    [
        ("a[0=1", 'expected "]" at character 4'),
        ("a[k]=1", "a key in quotes"),
        ("a[?(@.type==Ready)].b=1", "text in quotes"),
        ("{.a=1", 'expected "}"'),
        ("a.=1", "a field's name"),
        ("a>1", "--expr"),
        (".a | length=1", "--expr"),
        ("a" + "[?(@" * 500, "at most 32 parts"),
    ],
)
def test_what_cannot_be_read_is_refused(clause, message):
    with pytest.raises(BadQuery) as caught:
        holds(clause)
    assert message in str(caught.value)


def test_values_may_be_quoted():
    assert holds('a.k.x/y="v"', "a.k.x/y == 'v'", "a.my key=a=b", 'a.q="x"', "jsonpath='{.a.k.x/y}'=v")


def test_a_field_named_condition_keeps_its_meaning():
    assert holds("condition=good", value={"condition": "good"})
    assert not holds("condition=Scheduled", value={**VALUE, "condition": "good"})
    assert holds("condition=Scheduled", "condition=ready=false")


def test_clauses_that_hold_of_different_items_give_no_verdict():
    with pytest.raises(ValueError, match="write condition=Ready=True"):
        holds("status.conditions.type=Ready", "status.conditions.status=True")
    with pytest.raises(ValueError, match="different items"):
        holds("status.conditions[*].type=Ready", ".status.conditions[].status=True")
    with pytest.raises(ValueError, match="write condition=Ready=True"):
        holds("status.conditions.type=Scheduled", "status.conditions.type=Ready", "status.conditions.status=True")
    with pytest.raises(ValueError, match="takes one value"):
        holds("jsonpath={.list[*].n}=1")
    assert holds("status.conditions.type=Ready", "status.conditions.status=False")
    assert holds("list.n=1", "list.n=2")


def test_a_wait_for_a_difference_needs_something_to_differ():
    for clause in ("list[2].n!=1", "status.containers.ready!=false", 'status.conditions[?(@.type=="X")].status!=False'):
        assert not holds(clause)
    assert holds("list[1].n!=1", "list[1].absent!=1", "status.reason!=Evicted", "metadata.finalizers!=x")


@pytest.mark.parametrize("template", ["{.a", "{end}", "{range}", "{.a b[}"])
def test_a_broken_template_is_refused(template):
    with pytest.raises(BadQuery, match="expected"):
        Template(template)


def test_each_juju_status_has_its_own_words():
    check = KINDS["unit"].check_path
    assert 'did you mean "error"' in check(("workload_status", "current"), "eror")
    assert "it is active, blocked" in check(("workload_status", "current"), "idle")
    assert 'did you mean "dying"' in check(("life",), "dieing")
    assert check(("agent_status", "current"), "idle") is None


def test_juju_tells_what_is_not_known_from_what_is_not_there():
    unknown = KINDS["application"].unknown_field
    watched = Application(model_uuid="m", name="db", constraints=Constraints())
    assert "charm_name is not known" in unknown(watched, ("charm_name",))
    assert "config is not known" in unknown(watched, ("config", "port"))
    assert unknown(watched, ("constraints", "mem")) is None
    assert unknown(attrs.evolve(watched, charm_name="mysql"), ("charm_name",)) is None
    assert (
        KINDS["unit"].unknown_field(Unit(model_uuid="m", name="a/0", application="a", leader=False), ("leader",))
        is None
    )
