"""`Harness` and the pytest fixtures, as an operator's author meets them."""

import asyncio
import itertools
import signal
import socket
import threading
import time
import traceback
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import trio

import cachewatch
from cachewatch import ConfigError, juju, kubernetes
from cachewatch._pytest import cachewatch_harness, cachewatch_juju, cachewatch_kubernetes  # noqa: F401
from cachewatch.control import Condition, Control, Plan, Step, TerminalError, on_asyncio
from cachewatch.store import KubernetesStore, SQLiteStore, Unavailable
from cachewatch.testing import FakeJuju, Harness
from tests.support.control.collections import MemoryRecords
from tests.support.docs import define, examples, run_pytest
from tests.support.hosts import upstream
from tests.support.stores import CRDS
from tests.support.waiting import PATIENCE


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": "default"}, "data": data}


@pytest.fixture
def cluster(request):
    fake = request.getfixturevalue("cachewatch_kubernetes")
    fake.create(config_map("a", text="one"))
    return fake


@pytest.fixture
def harness(request):
    return request.getfixturevalue("cachewatch_harness")


@pytest.fixture
def run(cluster, harness):
    """Give a harness for a reconciler of the ConfigMap "a"."""

    def run(function, also=lambda control, reconciler: None, **options):
        def setup(control):
            also(control, control.reconciler("configmaps", where="metadata.name=a", name="it")(function))

        return harness(setup, kubernetes.Source(resources=["configmaps"], kubeconfig=cluster.kubeconfig), **options)

    return run


async def copy(key, context):
    await context.apply(config_map("copy", **context.get(key)["data"]))


@on_asyncio
async def copy_on_asyncio(key, context):
    await asyncio.sleep(0.02)
    await context.apply(config_map("copy", **context.get(key)["data"]))


def copy_in_a_thread(key, context):
    time.sleep(0.02)
    context.apply(config_map("copy", **context.get(key)["data"]))


async def copy_after_a_thread_and_a_socket(key, context):
    await trio.to_thread.run_sync(time.sleep, 0.01)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        threading.Timer(0.01, theirs.send, [b"x"]).start()
        await trio.lowlevel.wait_readable(ours)
    await copy(key, context)


@pytest.mark.parametrize("function", [copy, copy_on_asyncio, copy_in_a_thread, copy_after_a_thread_and_a_socket])
def test_it_runs_only_when_asked_and_real_work_takes_no_virtual_time(cluster, run, function):
    operator = run(function)
    operator.run_until_idle()
    cluster.patch("cm", "a", {"data": {"text": "two"}})
    assert cluster.get("cm", "copy")["data"] == {"text": "one"}
    operator.run_until_idle()
    assert (cluster.get("cm", "copy")["data"], operator.passes, operator.now) == ({"text": "two"}, {"it": 2}, 0)


async def divide(key, context):
    return 1 / 0


def divide_in_a_thread(key, context):
    return 1 / 0


@on_asyncio
async def divide_on_asyncio(key, context):
    return 1 / 0


@pytest.mark.parametrize("function", [divide, divide_in_a_thread, divide_on_asyncio])
def test_an_error_fails_the_test_with_its_traceback_and_key(run, function):
    with pytest.raises(ZeroDivisionError) as caught:
        run(function).run_until_idle()
    assert traceback.extract_tb(caught.tb)[-1].name == function.__name__
    assert "in the reconciler it, on " in caught.value.__notes__[0]


def test_so_does_one_in_a_mapping(run):
    with pytest.raises(ZeroDivisionError, match="in what wakes the reconciler it"):
        run(copy, lambda control, it: it.watches("configmaps")(lambda key, value, cache: 1 / 0)).run_until_idle()


def test_so_does_one_in_a_step(run):
    plan = Plan([Step("divide", divide)], name="plan")
    with pytest.RaisesGroup(ZeroDivisionError):
        run(copy, lambda control, it: control.steps("configmaps", plan, status=False)).run_until_idle()


def test_allowed_errors_and_conflicts_are_retried_with_backoff(cluster, run):
    operator = run(copy)
    cluster.faults.fail("apply", "configmaps", 503, times=12)
    with pytest.raises(Unavailable):
        operator.run_until_idle()
    operator.run_until_idle(allow=Unavailable)
    assert cluster.get("cm", "copy") and operator.now > 10


def test_a_terminal_error_that_is_allowed_leaves_it_idle(run):
    async def refuse(key, context):
        raise TerminalError("no")

    (operator := run(refuse)).run_until_idle(allow=TerminalError)
    assert (operator.passes["it"], operator.now) == (1, 0)


def test_a_key_that_never_stops_failing_is_named(run):
    with pytest.raises(AssertionError, match=r"not idle after 10m .*\n  it has failed \d+ times on .*a: ZeroDivision"):
        run(divide).run_until_idle(allow=ZeroDivisionError)


def test_so_is_a_resource_that_never_syncs(cluster, harness):
    def setup(control):
        control.reconciler("widgets")(copy)

    with pytest.raises(AssertionError, match=r"(?s)not idle .*widgets"):
        harness(setup, kubernetes.Source(resources=["widgets"], kubeconfig=cluster.kubeconfig)).run_until_idle(
            within=10
        )


def test_a_pass_that_waits_for_ever_times_out(run):
    async def wait(key, context):
        await trio.sleep_forever()

    with pytest.raises(TimeoutError, match="the pass took over 5m"):
        run(wait).run_until_idle()


COUNTER = itertools.count()


async def rewrite(key, context):
    await context.apply(config_map("a", count=str(next(COUNTER))))


async def requeue_at_once(key, context):
    context.requeue(after=0)


@pytest.mark.parametrize("function", [rewrite, requeue_at_once])
def test_a_hot_loop_fails_the_test(run, function):
    with pytest.raises(AssertionError, match="it is in a hot loop: over 20 passes"):
        run(function, max_passes=20).run_until_idle()


def test_a_pass_that_never_rests_fails_in_real_time(run):
    spins = []

    async def spin(key, context):
        while spins:
            await trio.lowlevel.checkpoint()
        context.requeue(after=1)

    (operator := run(spin)).run_until_idle()
    spins.append(True)
    operator._run._patience = 0.2
    with pytest.raises(AssertionError, match="of real time"):
        operator.advance(1)
    operator._run._patience = PATIENCE


def test_requeues_wait_for_time_to_pass_and_conditions_see_it(harness):
    def setup(control):
        control.record_kind("lamp")

        @control.reconciler("lamp", when=lambda change: isinstance(change, cachewatch.Added))
        async def blink(key, context):
            is_on = operator.passes["blink"] % 2 == 0
            await context.set_status(context.get(key), conditions=[Condition("On", is_on, "Blinked")])
            context.requeue(after="10m")

    def changed_at():
        [condition] = operator.control.cache.get("lamp", "a").status["conditions"]
        return datetime.fromisoformat(condition["lastTransitionTime"])

    operator = harness(setup)
    operator.call(lambda control: control.store.create("lamp", "a"))
    operator.run_until_idle()
    first = changed_at()
    operator.advance("59m")
    assert (operator.passes["blink"], operator.now) == (6, 3540)
    assert (changed_at() - first).total_seconds() == 3000
    with pytest.raises(cachewatch.store.AlreadyExists):
        operator.call(lambda control: control.store.create("lamp", "a"))


def test_a_record_s_times_are_virtual(harness):
    operator = harness(Control())
    made = operator.call(lambda control: control.store.create("lamp", "a"))
    operator.advance("10m")
    later = operator.call(lambda control: control.store.create("lamp", "b"))
    deleted = operator.call(lambda control: control.store.delete(made))
    assert later.created_at == deleted.deleted_at == made.created_at + 600


def test_finished_jobs_are_kept_for_a_virtual_retention(harness):
    (control := Control(retention="10m")).handler("work")(lambda job, context: None)
    operator = harness(control)
    operator.call(lambda control: control.jobs.submit("work", "a"))
    for duration, kept in [("9m", 1), ("2m", 0)]:
        operator.advance(duration)
        assert len(operator.call(lambda control: control.jobs.history())) == kept


def test_a_cooldown_goes_on_through_a_restart_in_virtual_time(harness):
    control, source, pages = Control(), upstream(hosts="a"), []
    control.handler("page")(lambda job, context: pages.append(job.subject))
    control.trigger("host", action="page", cooldown="5m")
    (operator := harness(control, source)).advance("1m")
    host = control.cache.get("host", "a")
    source.remove("host", "a")
    operator.advance("2m")
    operator.restart()
    source.put("host", "a", host)
    for duration, count in [("110s", 1), ("20s", 2)]:
        operator.advance(duration)
        assert len(pages) == count


@pytest.mark.parametrize("upstream_type", ["kubernetes", "juju"])
def test_an_expression_and_the_fakes_tell_the_same_virtual_time(harness, cluster, upstream_type):
    control, fake, pages = Control(), FakeJuju(), []
    control.handler("page")(lambda job, context: pages.append(job.subject))
    if upstream_type == "juju":
        kind, field, source, model = "unit", "workload_status.since", fake, fake.add_model("shop")
        add = partial(model.add_application, units=1)
    else:
        kind, field = "cm", "timestamp(metadata.creationTimestamp)"
        source = kubernetes.Source(resources=["configmaps"], kubeconfig=cluster.kubeconfig)
        cluster.delete("cm", "a")

        def add(name):
            cluster.create(config_map(name))

    control.trigger(kind, action="page", expr=f"now - {field} > duration('10m')")
    operator = harness(control, source)
    for name, count in [("early", 1), ("late", 2)]:
        add(name)
        operator.advance("9m")
        assert len(pages) == count - 1
        operator.advance("2m")
        assert len(pages) == count


def test_a_collection_s_entries_expire_in_virtual_time(harness):
    control, records = Control(), MemoryRecords("shop")
    control.record_source("memory", records)
    control.collection("sites", source="memory", kind="site", prune=True)
    records.list({"key": "shop", "kind": "site", "expires_at": (datetime.now(UTC) + timedelta(minutes=10)).isoformat()})
    operator = harness(control)
    for duration, children in [("5m", 1), ("10m", 0)]:
        operator.advance(duration)
        assert len(control.cache.list("site")) == children


def test_a_restart_sets_up_afresh_keeps_the_store_and_misses_what_happens_meanwhile(cluster, run):
    gone, controls = [], []

    def also(control, it):
        controls.append(control)
        it.on_gone(lambda key, last, context: gone.append(key))

    operator = run(copy, also)
    operator.call(lambda control: control.store.create("note", "kept"))
    operator.restart()
    cluster.delete("cm", "a")
    operator.run_until_idle()
    assert (len(controls), gone) == (2, [])
    assert operator.call(lambda control: control.store.get("note", "kept"))


@pytest.mark.parametrize("fault", ["drop_watches", "expire"])
def test_idle_means_that_the_cache_has_caught_up(cluster, run, fault):
    (operator := run(copy)).run_until_idle()
    for text in "xyz":
        getattr(cluster.faults, fault)()
        cluster.patch("cm", "a", {"data": {"text": text}})
        operator.run_until_idle()
        assert cluster.get("cm", "copy")["data"] == {"text": text}


def test_it_waits_out_a_rival_s_lease_and_keeps_its_own(cluster, run):
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "it"}}
    cluster.create(lease | {"spec": {"holderIdentity": "rival", "leaseDurationSeconds": 40}})
    operator = run(copy, lambda control, it: control.elect_leader("it", source="kubernetes"))
    for passes in (1, 2):
        operator.run_until_idle()
        assert operator.now >= 40
        operator.advance(30)
        assert operator.passes["it"] == passes
        operator.restart()


def test_the_store_may_be_in_the_fake_cluster(cluster, run):
    cluster.load(CRDS)
    store = KubernetesStore(kubeconfig=cluster.kubeconfig, namespace="default")
    run(copy, store=store).call(lambda control: control.store.create("note", "a", spec={"text": "kept"}))
    assert "kept" in str(cluster.list("records"))


def test_a_thread_that_never_returns_fails_the_test_and_is_left_behind():
    control, release = Control(), threading.Event()
    control.reconciler("host", name="it")(lambda key, context: key.name == "b" and release.wait())
    with Harness(control, source := upstream(hosts="a")) as operator:
        operator.run_until_idle()
        source.put("host", "b", operator.control.cache.get("host", "a"))
        operator._run._patience = 0.2
        with pytest.raises(AssertionError, match="of real time"):
            operator.run_until_idle()
        operator._run._patience = PATIENCE
    release.set()


def test_ctrl_c_interrupts_a_call_and_the_test_s_own_code(request):
    control, handler = Control(), signal.default_int_handler
    before = signal.signal(signal.SIGINT, handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    @control.reconciler("host")
    async def interrupt(key, context):
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), Harness(control, upstream(hosts="a")) as operator:
        assert signal.getsignal(signal.SIGINT) is handler
        operator.run_until_idle()
    assert signal.getsignal(signal.SIGINT) is handler


def test_it_takes_a_control_and_a_scripted_source(harness):
    control, source, seen = Control(), upstream(hosts="ab"), []
    control.reconciler("host", name="it")(lambda key, context: seen.append((key.name, context.get(key) is None)))
    (operator := harness(control, source)).run_until_idle()
    source.remove("host", "a")
    operator.run_until_idle()
    assert seen[2:] == [("a", True)]


@pytest.mark.parametrize("version", ["3.6", "4.0"])
def test_it_follows_a_fake_juju_by_watching_or_polling(harness, version):
    fake, seen = FakeJuju(version), set()
    model = fake.add_model("shop")
    operator = harness(lambda control: control.reconciler("unit", name="it")(lambda key, _: seen.add(key.name)), fake)
    for name in ("db", "web", "cache"):
        model.add_application(name, units=1)
        operator.run_until_idle()
        assert f"{name}/0" in seen


def test_what_cannot_keep_virtual_time_is_refused(request, tmp_path):
    request.getfixturevalue("cachewatch_juju")
    with (
        pytest.raises(ConfigError, match="reads a socket"),
        Harness(Control(), juju.Source.from_client_files("fake")) as it,
    ):
        it.run_until_idle()
    with pytest.raises(ConfigError, match="leave it out"):
        Harness(Control(), store=SQLiteStore(tmp_path / "store.db"))


async def test_an_async_test_is_refused():
    with pytest.raises(RuntimeError, match="plain `def` test"), Harness(Control()):
        pass


def test_the_example_in_the_manual_passes(request, harness):
    names = define(next(each for each in examples("testing.md") if "cachewatch_harness" in each))
    [test] = [value for name, value in names.items() if name.startswith("test_")]
    test(harness, request.getfixturevalue("cachewatch_kubernetes"))


PLAIN_TESTS = """
import sys

def test_a_suite_that_does_not_use_them_pays_for_nothing():
    assert "cachewatch._pytest" in sys.modules
    assert not {"trio", "attrs", "msgspec", "yaml", "pytest_trio", "cachewatch.testing"} & set(sys.modules)

def test_a_blocking_program_reads_the_controller(cachewatch_juju):
    import cachewatch
    from cachewatch import juju

    shop = cachewatch_juju.add_model("shop")
    shop.add_application("mysql", units=2)
    with cachewatch.start(juju.Source.from_client_files("fake")) as cache:
        cachewatch_juju.wait_for_watchers()
        with cachewatch_juju.faults.outage():
            shop.remove("unit", "mysql/1")
        cache.wait_for(lambda cache: [unit.name for unit in cache.list("unit")] == ["mysql/0"])
    assert shop in cachewatch_juju.models
    cachewatch_juju.remove_model(shop)

def test_a_harness_takes_the_controller(cachewatch_juju, cachewatch_harness):
    cachewatch_juju.add_model("shop").add_application("mysql", units=2)
    operator = cachewatch_harness(lambda control: None, cachewatch_juju)
    operator.run_until_idle()
    assert len(operator.control.cache.list("unit")) == 2
"""


@pytest.mark.slow
def test_the_fixtures_need_no_other_plugin(tmp_path):
    (tmp_path / "test_plain.py").write_text(PLAIN_TESTS)
    assert "3 passed" in run_pytest(tmp_path)
