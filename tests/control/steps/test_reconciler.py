import itertools

import msgspec
import pytest
import trio

from cachewatch import kubernetes
from cachewatch.control import Control, Plan, Step, TerminalError, open_control
from tests.support.control.reconcilers import metric, running
from tests.support.waiting import until

FINALIZER = "example.com/site"


def controlling(*steps, suspended=None, **options):
    control = Control()
    control.record_kind("site")
    control.steps("site", Plan(steps, suspended=suspended), **options)
    return control


def ready(cache):
    [condition] = cache.get("site", "shop").status["conditions"]
    return condition["status"], condition["reason"]


async def events(control):
    [log] = await control.store.list("event-log")
    return [(event["reason"], event["message"]) for event in log.status["events"]]


async def test_a_parent_comes_up_with_its_status_and_events(autojump_clock):
    world, seen = set(), []

    def make(site, context):
        stored = context.get("site", "shop")
        seen.append((stored.finalizers, stored.status["conditions"][0]["reason"]))
        return None if "made" in world else world.add("made") or "made it"

    steps = Step("volume", make, ready=lambda *_: "up" in world), Step("server", requires=["volume"])
    async with running(control := controlling(*steps, finalizer=FINALIZER)) as cache:
        await control.store.create("site", "shop")
        await trio.sleep(1)
        assert seen == [((FINALIZER,), "Pending")] and ready(cache) == ("False", "Waiting")
        assert cache.get("site", "shop").status["steps"] == {
            "volume": {"state": "waiting"},
            "server": {"state": "skipped"},
        }
        assert await events(control) == [("Ensured", "volume: made it")]
        world.add("up")
        await trio.sleep(4.1)
        assert ready(cache) == ("True", "Ready")
        assert not metric(cache, "passes_total", result="error")


async def test_the_status_is_written_after_a_failure_and_does_not_defeat_the_backoff(autojump_clock):
    attempts = itertools.count(1)

    def fail(site, context):
        raise OSError(f"attempt {next(attempts)}")

    async with running(control := controlling(Step("a", fail), Step("b", lambda *_: 1 / 0))) as cache:
        await control.store.create("site", "shop")
        await trio.sleep(60)
        steps = cache.get("site", "shop").status["steps"]
        assert ready(cache) == ("False", "StepFailed") and 10 < next(attempts) < 20
        assert "OSError: attempt" in steps["a"]["message"] and "ZeroDivisionError" in steps["b"]["message"]


async def test_a_failed_branch_does_not_starve_one_that_is_waiting(autojump_clock):
    def refuse(site, context):
        raise TerminalError("never")

    steps = Step("a", refuse), Step("b", ready=lambda *_: trio.current_time() > 20)
    async with running(control := controlling(*steps)) as cache:
        await control.store.create("site", "shop")
        await trio.sleep(100)
        assert cache.get("site", "shop").status["steps"]["b"] == {"state": "done"}
        assert metric(cache, "passes_total", result="terminal") == 1


async def test_defaults_are_seen_but_never_stored_and_an_invalid_parent_runs_no_step(autojump_clock):
    sizes = []

    def validate(site):
        if site.spec["size"] < 1:
            raise ValueError("size must be 1 or more")

    async def note(site, context):
        sizes.append(site.spec["size"])
        await context.set_status(site, {"noted": len(sizes)})

    control = controlling(
        Step("a", note),
        default=lambda site: msgspec.structs.replace(site, spec={"size": 3, **site.spec}),
        validate=validate,
        finalizer=FINALIZER,
    )
    async with running(control) as cache:
        await control.store.create("site", "shop")
        await trio.sleep(1)
        assert (sizes, cache.get("site", "shop").spec) == ([3], {})
        await control.store.update(cache.get("site", "shop"), spec={"size": 0})
        await trio.sleep(100)
        assert (sizes, ready(cache)) == ([3], ("False", "Invalid"))
        await control.store.delete(cache.get("site", "shop"))
        await trio.sleep(1)
        assert cache.get("site", "shop") is None


@pytest.mark.parametrize("obstacle", ["error", "requeue", "lingering", "suspended"])
async def test_the_finalizer_stays_until_the_clean_up_is_complete(obstacle, autojump_clock):
    def delete(site, context):
        if site.labels.get("obstacle") == "error":
            raise OSError("busy")
        return "removed one more" if site.labels.get("obstacle") == "requeue" else None

    control = controlling(
        Step("a", delete=delete, gone=lambda site, _: site.labels.get("obstacle") != "lingering", requeue="always"),
        suspended=lambda site, _: site.labels.get("obstacle") == "suspended",
        finalizer=FINALIZER,
    )
    async with running(control) as cache:
        await control.store.create("site", "shop", labels={"obstacle": obstacle})
        await trio.sleep(1)
        await control.store.delete(cache.get("site", "shop"))
        await trio.sleep(61)
        assert cache.get("site", "shop").finalizers == (FINALIZER,) and ready(cache)[0] != "True"
        await control.store.update(cache.get("site", "shop"), labels={})
        await trio.sleep(1)
        assert cache.get("site", "shop") is None


async def test_without_a_finalizer_what_it_owns_is_collected(autojump_clock):
    async def route(site, context):
        await context.apply_record("route", site.name, spec={}, owner=site)

    deleted = []
    async with running(control := controlling(Step("a", route, delete=lambda *_: deleted.append(1)))) as cache:
        await control.store.create("site", "shop")
        await trio.sleep(1)
        assert await control.store.list("route")
        assert (await control.store.delete(cache.get("site", "shop"))).gone
        await trio.sleep(1)
        assert (await control.store.list("route"), deleted) == ([], [])


async def test_a_kubernetes_object_can_be_the_parent(kube_lab, kube_namespace, tmp_path):
    world, base = set(), f"/api/v1/namespaces/{kube_namespace}"

    def make(parent, context):
        return None if parent.name in world else world.add(parent.name) or "made it"

    control, plan = Control(), Plan([Step("a", make, delete=lambda parent, _: world.discard(parent.name))])
    control.steps("configmaps", plan, finalizer=FINALIZER, status=False)
    source = kubernetes.Source(
        "k", resources=["configmaps"], kubeconfig=kube_lab.kubeconfig, namespaces=[kube_namespace]
    )
    async with open_control(control, source, store=tmp_path / "store.db") as cache:
        await kube_lab.aio.create(f"{base}/configmaps", {"metadata": {"name": "shop"}})
        [event] = await until(lambda: kube_lab.get(f"{base}/events")["items"])
        assert (event["involvedObject"]["name"], event["message"], world) == ("shop", "a: made it", {"shop"})
        await kube_lab.aio.delete(f"{base}/configmaps/shop")
        await until(lambda: not kube_lab.get(f"{base}/configmaps")["items"], cache.health)
        assert world == set()


async def test_a_status_that_raises_the_generation_is_written_only_once(kube_lab, kube_namespace, tmp_path):
    await kube_lab.aio.define("gardens", "steps.example.com", "Garden")
    path, control = f"/apis/steps.example.com/v1/namespaces/{kube_namespace}/gardens", Control()
    reconciler = control.steps("gardens", Plan([Step("water")]))
    source = kubernetes.Source("k", resources=["gardens"], kubeconfig=kube_lab.kubeconfig, namespaces=[kube_namespace])
    async with open_control(control, source, store=tmp_path / "store.db") as cache:
        await kube_lab.aio.create(
            path, {"apiVersion": "steps.example.com/v1", "kind": "Garden", "metadata": {"name": "a"}}
        )
        await until(lambda: "steps" in kube_lab.get(f"{path}/a").get("status", {}))
        await until(lambda: metric(cache, "passes_total", result="success"))
        status = kube_lab.get(f"{path}/a")["status"]
        assert (status["steps"], status["conditions"][0]["status"]) == ({"water": {"state": "done"}}, "True")
        assert status["conditions"][0]["observedGeneration"] == kube_lab.get(f"{path}/a")["metadata"]["generation"]
        passes = metric(cache, "passes_total", result="success")
        reconciler.wake("a")
        await until(lambda: metric(cache, "passes_total", result="success") > passes)
        assert metric(cache, "writes_total") == 2
