import subprocess
import sys

import pytest
import trio
from hypothesis import given, settings, strategies as st

from cachewatch import ConfigError
from cachewatch.control import Plan, Step

GRAPH = {"A": "", "B": "", "C": "B", "D": "AC", "E": "D", "F": "C"}


class Script:
    """Steps that note their calls. What a call does is given as `A_ensure=`: a result, an error or seconds to take."""

    def __init__(self, **behaviour):
        self.behaviour, self.calls, self.started = behaviour, [], {}

    def plan(self, graph=GRAPH, always="", **options):
        steps = [
            Step(
                name,
                requires=list(requires),
                requeue="always" if name in always else "on-error",
                **{call: self._function(name, call) for call in ("ensure", "ready", "post_ready", "delete", "gone")},
            )
            for name, requires in graph.items()
        ]
        return Plan(steps, **options)

    def called(self, wanted):
        return "".join(name for name, call in self.calls if call == wanted)

    def _function(self, name, call):
        async def function(parent, context):
            self.calls.append((name, call))
            self.started.setdefault(name, trio.current_time())
            usual = True if call in ("ready", "gone") else None
            result = self.behaviour.get(f"{name}_{call}", usual)
            if isinstance(result, Exception):
                raise result
            if isinstance(result, float):
                return await trio.sleep(result) or usual
            return result

        return function


def states(outcome):
    return {name: step.state for name, step in outcome.steps.items() if step.state != "done"}


def test_steps_fall_into_levels():
    assert Script().plan().levels == [["A", "B"], ["C"], ["D", "F"], ["E"]]


def test_a_step_never_shares_a_level_with_its_requirement():
    assert Script().plan({"C": "AB", "B": "A", "A": ""}).levels == [["A"], ["B"], ["C"]]


def test_a_level_keeps_the_given_order():
    assert Script().plan(dict.fromkeys("QAZWSX", "")).levels == [list("QAZWSX")]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Script().plan({"X": "A", "A": "B", "B": "A", "C": ""}), "cycle: A -> B -> A"),
        (lambda: Script().plan({"A": "A"}), "cycle: A -> A"),
        (lambda: Plan([Step("volume"), Step("b", requires=["volumes"])]), 'step "volumes"; did you mean "volume"'),
        (lambda: Plan([Step("a"), Step("a")]), 'two are named "a"'),
        (lambda: Plan([], strategy="eager"), "strategy .* parallel, serial, levels"),
        (lambda: Plan([], concurrency=0), "concurrency"),
        (lambda: Plan(["a"]), "expected Step objects"),
        (lambda: Step("a", requires="volume"), "requires .* a list"),
        (lambda: Step("a", requeue="never"), "requeue"),
        (lambda: Step("a", "create"), "ensure .* a function"),
        (lambda: Step("a", timeout="soon"), "timeout"),
    ],
)
def test_a_bad_plan_is_refused_when_it_is_built(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


async def test_every_pass_calls_ensure_then_ready_then_post_ready():
    script = Script()
    plan = script.plan({"A": "", "B": "A"})
    assert (await plan.ensure(None)).done and (await plan.ensure(None)).done
    assert script.calls == [(name, call) for name in "AB" for call in ("ensure", "ready", "post_ready")] * 2


async def test_no_steps_is_success():
    assert (await Plan([]).ensure(None)).done and (await Plan([]).clean_up(None)).done


@pytest.mark.parametrize(("options", "delay"), [({}, 5), ({"check_interval": "1m"}, 60)])
async def test_a_false_check_asks_for_a_later_pass_and_keeps_its_change(options, delay):
    script = Script(D_ready=False, D_ensure="made it")
    outcome = await script.plan(**options).ensure(None)
    assert (outcome.done, outcome.requeue_after, outcome.errors) == (False, delay, {})
    assert states(outcome) == {"D": "waiting", "E": "skipped"}
    assert outcome.steps["D"].change == "made it"
    assert "D" not in script.called("post_ready")


async def test_a_waiting_step_does_not_hide_a_siblings_error():
    error = OSError("disk full")
    outcome = await Script(A_ready=False, B_ensure=error).plan().ensure(None)
    assert (outcome.errors, outcome.requeue_after) == ({"B": error}, 0)


async def test_all_errors_of_a_level_are_kept_and_no_sibling_is_cancelled(autojump_clock):
    first, second = KeyError("a"), ZeroDivisionError()
    script = Script(A_ensure=first, B_ensure=3.0, C_ensure=1.0, C_post_ready=second)
    outcome = await script.plan({"A": "", "B": "", "C": "", "D": "B"}).ensure(None)
    assert states(outcome) == {"A": "failed", "C": "failed", "D": "skipped"}
    with pytest.raises(ExceptionGroup, match="steps failed: A, C") as raised:
        outcome.raise_errors()
    assert raised.value.exceptions == (first, second)


async def test_an_error_does_not_stop_the_rest_of_its_level_from_starting():
    outcome = await Script(A_ensure=OSError()).plan(concurrency=1).ensure(None)
    assert states(outcome) == {"A": "failed", **dict.fromkeys("CDFE", "skipped")}


async def test_serial_runs_in_order_and_stops_at_the_first_error():
    script = Script(D_ensure=OSError())
    outcome = await script.plan(strategy="serial").ensure(None)
    assert script.called("ensure") == "ABCD"
    assert states(outcome) == {"D": "failed", "F": "skipped", "E": "skipped"}


async def test_parallelism_is_bounded(autojump_clock):
    script = Script(**{f"{name}_ensure": 1.0 for name in "ABCDE"})
    await script.plan(dict.fromkeys("ABCDE", ""), concurrency=2).ensure(None)
    assert script.started == {"A": 0, "B": 0, "C": 1, "D": 1, "E": 2}


async def test_a_slow_step_holds_back_only_its_own_branch(autojump_clock):
    script = Script(A_ensure=30.0, B_ensure=1.0)
    assert (await script.plan().ensure(None)).done
    assert script.started == {"A": 0, "B": 0, "C": 1, "F": 1, "D": 30, "E": 30}


async def test_a_waiting_step_holds_back_only_its_own_branch():
    outcome = await Script(A_ready=False).plan().ensure(None)
    assert states(outcome) == {"A": "waiting", "D": "skipped", "E": "skipped"}


async def test_a_step_that_hangs_fails_alone(autojump_clock):
    outcome = await Script(A_ensure="made it", A_ready=1e9).plan({"A": "", "B": ""}).ensure(None)
    assert states(outcome) == {"A": "failed"} and trio.current_time() == 60
    assert isinstance(outcome.errors["A"], TimeoutError) and outcome.steps["A"].change == "made it"


@pytest.mark.parametrize("strategy", ["parallel", "serial"])
async def test_after_a_change_by_an_always_step_later_levels_wait(strategy, autojump_clock):
    outcome = await Script(A_ensure="made it", B_ensure=1.0).plan(always="A", strategy=strategy).ensure(None)
    assert (outcome.requeue_after, outcome.errors) == (0, {})
    assert states(outcome) == {"A": "requeued", **dict.fromkeys("CDFE", "skipped")}


async def test_one_steps_change_does_not_trigger_a_siblings_always():
    assert (await Script(B_ensure="made it").plan(always="A").ensure(None)).done


async def test_a_result_that_is_no_message_is_an_error():
    outcome = await Plan([Step("a", lambda parent, context: True)]).ensure(None)
    assert "a message or None" in str(outcome.errors["a"])


@pytest.mark.parametrize("names", ["A", "AB", "ABC"])
async def test_clean_up_deletes_every_level_in_reverse_without_ready_checks(names):
    script = Script()
    assert (await script.plan({name: names[:n] for n, name in enumerate(names)}).clean_up(None)).done
    assert script.calls == [(name, call) for name in names[::-1] for call in ("delete", "gone")]


@pytest.mark.parametrize(
    ("behaviour", "state"),
    [({"B_gone": False}, "waiting"), ({"B_delete": OSError()}, "failed"), ({"B_delete": "removed it"}, "requeued")],
)
async def test_clean_up_keeps_what_a_remaining_step_requires(behaviour, state):
    outcome = await Script(**behaviour).plan({"A": "", "B": "A"}, always="B").clean_up(None)
    assert not outcome.done and states(outcome) == {"B": state, "A": "skipped"}


async def test_a_suspended_plan_does_nothing_and_is_not_done():
    script = Script()
    plan = script.plan(suspended=lambda parent, context: parent == "paused")
    for outcome in (await plan.ensure("paused"), await plan.clean_up("paused")):
        assert (outcome.suspended, outcome.done, outcome.requeue_after, outcome.errors) == (True, False, None, {})
    assert script.calls == []
    assert (await plan.ensure("active")).done


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.sets(st.integers(0, 7)), max_size=8), st.integers(1, 4), st.booleans())
def test_any_plan_runs_each_step_once_and_in_order(edges, concurrency, cleaning):
    graph = {str(n): "".join(str(each) for each in required if each < n) for n, required in enumerate(edges)}
    script = Script(**{f"{name}_{call}": 0.0 for name in graph for call in ("ensure", "delete")})
    plan = script.plan(dict(reversed(graph.items())), concurrency=concurrency)
    assert trio.run(plan.clean_up if cleaning else plan.ensure, None).done
    assert sorted(script.called("delete" if cleaning else "ensure")) == sorted(graph)
    at = script.calls.index
    for name, requires in graph.items():
        for each in requires:
            assert at((name, "gone")) < at((each, "delete")) if cleaning else at((each, "ready")) < at((name, "ensure"))


async def test_the_run_and_each_step_have_a_span(monkeypatch):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)

    def query(parent, context):
        trace.get_tracer("user").start_span("query").end()

    await Plan([Step("a", query), Step("b", lambda *_: 1 / 0, requires=["a"])], name="site").ensure(None)
    spans = {span.name: span for span in exporter.get_finished_spans()}
    names = {span.context.span_id: name for name, span in spans.items()}
    parents = {name: span.parent and names[span.parent.span_id] for name, span in spans.items()}
    assert parents == {"ensure site": None, "step a": "ensure site", "step b": "ensure site", "query": "step a"}
    assert [name for name, span in spans.items() if not span.status.is_ok] == ["step b", "ensure site"]
    assert spans["step a"].attributes["cachewatch.state"] == "done"


def test_plans_run_without_opentelemetry():
    program = (
        "import sys, trio; sys.modules['opentelemetry'] = None; from cachewatch.control import Plan, Step;"
        "print(trio.run(Plan([Step('a')]).ensure, None).done)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "True\n"


async def test_levels_are_barriers_in_both_directions(autojump_clock):
    script = Script(A_ensure=10.0)
    assert (await script.plan(strategy="levels").ensure(None)).done
    assert script.started["C"] - script.started["B"] == 10  # though it needs only B
    script = Script(F_delete=10.0, D_delete=20.0)
    assert (await script.plan({"A": "", "B": "", "D": "A", "F": "B"}, strategy="levels").clean_up(None)).done
    assert script.started["B"] - script.started["F"] == 20


@pytest.mark.parametrize(
    ("behaviour", "always", "ran", "after"),
    [
        ({"A_ensure": "made"}, "B", "AB", 0),
        ({"A_ensure": "made"}, "C", "ABCDEF", None),
        ({}, "B", "ABCDEF", None),
        ({"A_ready": False}, "", "AB", 5),
        ({"A_ensure": ValueError()}, "", "AB", 0),
    ],
)
async def test_what_holds_later_levels_back(behaviour, always, ran, after):
    script = Script(**behaviour)
    outcome = await script.plan(always=always, strategy="levels").ensure(None)
    assert ("".join(sorted(script.called("ensure"))), outcome.requeue_after) == (ran, after)
