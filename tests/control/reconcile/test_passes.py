"""When a key runs, and what each way of ending a pass leads to."""

import itertools

import pytest
import trio

from cachewatch import ConfigError
from cachewatch.control import Control, TerminalError
from tests.support.control.reconcilers import metric, recording, running
from tests.support.hosts import Host, settle, upstream


async def gaps_between_passes(*endings, seconds=100):
    """Each ending is a function of the context, for one pass. Later passes succeed."""
    control, times, script = Control(), [], list(endings)

    @control.reconciler("host")
    async def scripted(key, context):
        times.append(trio.current_time())
        if script:
            script.pop(0)(context)

    async with running(control, upstream(hosts=["a"])):
        await trio.sleep(seconds)
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def about(*seconds):
    return pytest.approx([0.9 * each for each in seconds], rel=0.112)


def fail(context):
    raise RuntimeError("boom")


async def test_errors_and_requeues_back_off_and_a_timed_requeue_resets_that(autojump_clock):
    gaps = await gaps_between_passes(fail, fail, lambda c: c.requeue(), lambda c: c.requeue(after="7s"), fail)
    assert gaps[:3] + gaps[4:] == about(0.005, 0.01, 0.02, 0.005)
    assert gaps[3] == pytest.approx(7)


async def test_an_error_overrides_a_requeue(autojump_clock):
    assert await gaps_between_passes(lambda c: (c.requeue(after=7), fail(c))) == about(0.005)


async def test_of_two_requeues_the_earlier_wins(autojump_clock):
    assert await gaps_between_passes(lambda c: (c.requeue(after=3), c.requeue(after=9))) == pytest.approx([3])


async def test_success_resets_the_backoff_and_a_terminal_error_waits_for_a_change(autojump_clock, caplog):
    control, lab, times = Control(), upstream(hosts=["a"]), []
    errors = [OSError()] * 10 + [None, OSError(), TerminalError("hopeless"), None]

    @control.reconciler("host")
    async def scripted(key, context):
        times.append(trio.current_time())
        if error := errors.pop(0):
            raise error

    async with running(control, lab) as cache:
        await trio.sleep(100)
        lab.put("host", "a", Host(load=1))
        await trio.sleep(100)
        assert len(times) == 13 and times[12] - times[11] <= 0.0051
        assert "scripted on lab:host::a failed: hopeless" in caplog.text
        lab.put("host", "a", Host(load=2))
        await settle()
        counts = [metric(cache, "passes_total", result=result) for result in ("error", "terminal", "success")]
        assert counts == [11, 1, 2]


async def test_an_exception_or_a_time_out_costs_that_key_alone(autojump_clock):
    control, done = Control(), []

    @control.reconciler("host", timeout=5)
    async def fragile(key, context):
        if key.name == "a-hangs":
            await trio.sleep_forever()
        done.append(1 / (key.name != "b-raises") and key.name)

    async with running(control, upstream(hosts=["a-hangs", "b-raises", "c"])) as cache:
        assert (metric(cache, "queue_depth"), metric(cache, "running_keys")) == (2, 1)
        await trio.sleep(18)
        assert done == ["c"]
        assert metric(cache, "passes_total", result="timeout") == 3
        assert metric(cache, "pass_seconds_sum") == pytest.approx(15)
        assert metric(cache, "queue_seconds_sum") >= 10


async def test_workers_run_keys_side_by_side_but_never_one_key_twice(autojump_clock):
    control, lab, busy, widest, loads = Control(), upstream(hosts="abcdef"), set(), [0], []

    @control.reconciler("host", workers=4)
    async def slow(key, context):
        assert key not in busy
        busy.add(key)
        widest[0] = max(widest[0], len(busy))
        loads.append((key.name, context.get(key).load))
        await trio.sleep(1)
        busy.remove(key)

    async with running(control, lab) as cache:
        for load in range(1, 50):
            lab.put("host", "a", Host(load=load))
            await trio.sleep(0.01)
        await trio.sleep(10)
        assert metric(cache, "passes_total", result="error") == 0
    assert (widest[0], [load for name, load in loads if name == "a"]) == (4, [0, 49])


async def test_neither_a_backlog_nor_busy_keys_starve_a_change(autojump_clock):
    control, lab, calls = Control(), upstream(hosts=[f"{number:03}" for number in range(500)]), []

    @control.reconciler("host")
    async def slow(key, context):
        calls.append(key.name)
        await trio.sleep(1)
        if key.name in ("000", "001"):
            context.requeue(after=0)

    async with running(control, lab):
        await trio.sleep(10.5)
        lab.put("host", "urgent", Host())
        await trio.sleep(7)
        assert "urgent" in calls
        await trio.sleep(1100)
        assert len(set(calls)) == 501


async def test_everything_is_passed_over_again_every_ten_hours(autojump_clock):
    control = Control(lease="1d")
    _, calls = recording(control)
    async with running(control, upstream(hosts="ab", idle_timeout="1d")):
        await trio.sleep(7.9 * 3600)
        assert await calls.taken() == ["a", "b"]
        await trio.sleep(2.1 * 3600)
        assert await calls.taken() == ["a", "b"]


@pytest.mark.parametrize(("takes", "ends_after", "finished"), [(10, 10, ["a"]), (100, 30, [])])
async def test_shutdown_gives_passes_under_way_30_s_and_starts_no_more(autojump_clock, takes, ends_after, finished):
    control, done = Control(), []

    @control.reconciler("host")
    async def slow(key, context):
        await trio.sleep(takes)
        done.append((await context.store.create("note", key.name)).name)

    async with running(control, upstream(hosts="ab")):
        stopped_at = trio.current_time()
    assert (trio.current_time() - stopped_at, done) == (pytest.approx(ends_after), finished)


async def nothing(key, context):
    pass


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({"workers": 0}, "workers"),
        ({"timeout": "soon"}, "timeout"),
        ({"labels": "a=(b"}, "labels"),
        ({"when": "generation"}, "when"),
        ({"name": "two words"}, "name"),
        ({"name": "taken"}, "name"),
        ({"retry_rate": 0}, "retry_rate"),
    ],
)
async def test_a_bad_option_is_named_on_registering(autojump_clock, options, setting):
    control = Control()
    control.reconciler("host", name="taken")(nothing)
    with pytest.raises(ConfigError) as raised:
        control.reconciler("host", **options)(nothing)
    assert raised.value.setting == setting


async def test_a_function_of_the_wrong_form_is_refused(autojump_clock):
    async def one_argument(key):
        pass

    for function in (lambda key: None, one_argument):
        with pytest.raises(ConfigError, match=r"\(key, context\)"):
            Control().reconciler("host")(function)
    with pytest.raises(ConfigError, match="kind"):
        Control().reconciler(nothing)


async def test_a_misspelt_kind_ends_the_run_with_a_suggestion(autojump_clock):
    control = Control()
    control.reconciler("hots")(nothing)
    with pytest.raises(ConfigError, match=r'reconciler nothing.*did you mean "hosts?"'):
        async with running(control, upstream()):
            await trio.sleep(1)


async def test_a_reconciler_that_calls_exit_fails_its_key_alone(autojump_clock):
    control = Control()

    @control.reconciler("host")
    async def quits(key, context):
        if key.name == "a":
            raise SystemExit(1)

    async with running(control, upstream(hosts="ab")) as cache:
        await trio.sleep(1)
        assert metric(cache, "passes_total", result="error") > 1
        assert metric(cache, "passes_total", result="success") == 1


async def test_a_task_that_fails_while_its_pass_times_out_fails_its_key_alone(autojump_clock):
    control = Control()

    async def untidy():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("cannot clean up")

    @control.reconciler("host", timeout=1)
    async def slow(key, context):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(untidy)
            await trio.sleep_forever()

    async with running(control, upstream(hosts="a")) as cache:
        await trio.sleep(2.5)
        assert metric(cache, "passes_total", result="timeout") == 2
