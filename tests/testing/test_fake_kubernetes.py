"""What only the fake cluster does: faults, refusing what it doesn't model, and running in memory under any test."""

import asyncio
import contextlib
import socket
import threading
from pathlib import Path

import pytest
import trio
import trio.testing
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import ConfigMap

import cachewatch
from cachewatch import Stale, open_cache
from cachewatch.base import FeedError
from cachewatch.control import Control
from cachewatch.kubernetes import Client, api
from cachewatch.store import KubernetesStore
from cachewatch.testing import FakeKubernetes, NotModelled
from tests.support.control.reconcilers import running
from tests.support.docs import define, examples
from tests.support.kubernetes.watching import kube_source, synced, take

DEFINITIONS = Path(__file__).with_name("widgets.yaml")
CONFIG_MAPS = api.Resource("", "v1", "configmaps", "ConfigMap")


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def widget(name, **spec):
    return {"apiVersion": "contract.example.com/v1", "kind": "Widget", "metadata": {"name": name}, "spec": spec}


def definition(**fields):
    schema = {"type": "object", "properties": fields}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    spec = {"group": "a.io", "scope": "Cluster", "names": {"plural": "things", "kind": "Thing"}, "versions": [version]}
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return head | {"metadata": {"name": "things.a.io"}, "spec": spec}


def count(fake, verb):
    return sum(each.verb == verb for each in fake.requests)


@pytest.fixture
async def fake():
    async with FakeKubernetes(DEFINITIONS) as opened:
        yield opened


@pytest.fixture
def write(fake):
    client = api.Client(fake.kubeconfig)
    return lambda name: client.call("create", CONFIG_MAPS, "default", body=config_map(name))


async def test_the_example_in_the_manual_passes(autojump_clock):
    [program] = [each for each in examples("testing.md") if "faults.expire" in each]
    [example] = [value for name, value in define(program).items() if name.startswith("test_")]
    await example(autojump_clock)


async def test_a_reconciler_runs_through_faults_with_no_socket_or_thread(fake, autojump_clock, monkeypatch):
    control = Control()

    @control.reconciler("widgets")
    async def mirror(key, context):
        if value := context.get(key):
            await context.apply(config_map(key.name, colour=value.decode()["spec"]["colour"]), owner=value)

    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a socket"))
    monkeypatch.setattr(trio.to_thread, "run_sync", lambda *_, **__: pytest.fail("a thread"))
    failure = fake.faults.fail("apply", "cm", 503, times=2)
    fake.create(widget("w", colour="red"))
    async with running(control, kube_source(fake, "widgets", "configmaps")) as cache:
        await trio.sleep(3600)
        assert (fake.get("cm", "w")["data"], failure.hits) == ({"colour": "red"}, 2)
        assert [each.code for each in fake.requests if each.verb == "apply"] == [503, 503, 201]
        fake.delete("widget", "w")
        await trio.testing.wait_all_tasks_blocked()
        assert cache.list("configmaps", fresh=True) == []


async def test_the_store_runs_on_it(fake, autojump_clock):
    fake.load(Path(__file__).parents[2] / "config/crds.yaml")
    async with KubernetesStore(kubeconfig=fake.kubeconfig) as store:
        await store.update(await store.create("note", "a", spec={"text": "first"}), spec={"text": "kept"})
        assert (await store.get("note", "a")).spec == {"text": "kept"}


@pytest.mark.parametrize("fault", ["drop_watches", "silence_watches", "expire"])
async def test_a_source_recovers_from_what_befalls_its_watch(fake, autojump_clock, fault):
    async with synced(fake, "cm") as cache, cache.watch("cm") as watch:
        await trio.testing.wait_all_tasks_blocked()
        getattr(fake.faults, fault)()
        fake.create(config_map("a"))
        await anext(watch)
        await trio.sleep(5)
        assert count(fake, "list") == 2  # to start again, or to learn where the server is
        assert [each.name for each in cache.list("cm", fresh=True)] == ["a"]


async def test_an_outage_makes_the_cache_stale_and_spares_the_tests_own_calls(fake, autojump_clock):
    async with synced(fake, "cm") as cache, cache.watch("cm") as watch:
        with fake.faults.outage() as outage:
            fake.create(config_map("a"))
            await outage.wait_for_hits(2)
            with pytest.raises(cachewatch.Stale):
                cache.list("cm", fresh=True)
        assert await take(watch, 1) == ["Added a"]


async def test_a_lost_answer_leaves_the_write_done(fake, autojump_clock, write):
    fake.faults.lose_answers("create", "cm")
    with pytest.raises(FeedError, match="cut the connection"):
        await write("a")
    with pytest.raises(api.AlreadyExists):
        await write("a")


async def test_a_stalled_write_is_done_when_the_stall_ends(fake, autojump_clock, write):
    async with trio.open_nursery() as nursery:
        with fake.faults.stall("write") as stall:
            nursery.start_soon(write, "a")
            await stall.wait_for_hits()
            await trio.sleep(10)
            assert fake.get("cm", "a") is None
    assert fake.get("cm", "a")


async def test_a_fault_strikes_only_its_verb_and_resource(fake, autojump_clock, write):
    client = api.Client(fake.kubeconfig)
    fake.faults.fail("delete"), fake.faults.fail("create", "secrets"), fake.faults.fail("*", "deploy/status")
    fake.faults.conflict("cm")
    await write("a")
    with pytest.raises(api.Conflict):
        await client.call("patch", CONFIG_MAPS, "default", "a", body={})
    await client.call("patch", CONFIG_MAPS, "default", "a", body={})
    fake.faults.fail(code=429, retry_after=7)
    with pytest.raises(api.APIError) as caught:
        await write("b")
    assert (caught.value.code, caught.value.retry_after) == (429, 7)
    fake.faults.clear()
    await write("b")


async def test_a_fault_that_could_never_strike_is_refused(fake, autojump_clock):
    with pytest.raises(ValueError, match="not one of"):
        fake.faults.fail("put")
    with pytest.raises(LookupError, match="configmaps"):
        fake.faults.fail("get", "confgmaps")
    with pytest.raises(LookupError, match="subresource"):
        fake.faults.fail("patch", "deploy/staus")


async def test_deleting_a_definition_deletes_its_objects(fake, autojump_clock):
    fake.create(widget("w", colour="red"))
    async with synced(fake, "widgets") as cache, cache.watch("widgets") as watch:
        fake.delete("crd", "widgets.contract.example.com")
        assert await take(watch, 2) == ["Added w", "Removed w"]
    with pytest.raises(LookupError):
        fake.list("widgets")


async def test_what_a_feed_would_retry_for_ever_ends_the_test(autojump_clock):
    with pytest.raises(NotModelled, match=r"the resource endpointslices.*in the program's list"):
        async with FakeKubernetes() as fake, cachewatch.open_cache(kube_source(fake, "endpointslices")) as cache:
            await cache.ready()


async def test_what_a_program_swallows_is_raised_by_the_next_call_and_at_the_end():
    with pytest.raises(NotModelled, match="dryRun"), FakeKubernetes() as fake:
        with contextlib.suppress(Exception):
            await api.Client(fake.kubeconfig).call("create", CONFIG_MAPS, "default", body={}, params={"dryRun": "All"})
        with pytest.raises(NotModelled):
            fake.list("cm")


@pytest.mark.parametrize(
    "request_",
    [
        ("PATCH", "/api/v1/namespaces/default", {}, "application/strategic-merge-patch+json"),
        ("GET", "/api/v1/namespaces/default/pods/a/log"),
        ("GET", "/api/v1/nodes?fieldSelector=spec.podCIDR%3Dnone"),
        ("DELETE", "/api/v1/namespaces/default/configmaps"),
        ("GET", "/metrics"),
        ("POST", "/apis/a.io/v1/things", {"address": "10.0.0.1"}),
        ("POST", "/apis/a.io/v1/things", {"link": "x"}),
    ],
)
def test_what_is_not_modelled_raises(request_):
    method, path, *rest = request_
    with FakeKubernetes() as fake:
        link = {"type": "string", "x-kubernetes-validations": [{"rule": "isURL(self)"}]}
        fake.create(definition(address={"type": "string", "format": "ipv4"}, link=link))
        if method == "POST":
            rest = [{"apiVersion": "a.io/v1", "kind": "Thing", "metadata": {"name": "t"}, **rest[0]}]
        with pytest.raises(NotModelled):
            fake.request(method, path, *rest)


def test_a_fake_outside_with_gives_no_kubeconfig():
    with pytest.raises(RuntimeError, match="async with"):
        _ = FakeKubernetes().kubeconfig


def test_a_blocking_test_drives_a_cache_in_its_thread():
    with FakeKubernetes() as fake, cachewatch.start(kube_source(fake, "cm")) as cache:
        cache.ready(timeout=60)
        writers = [threading.Thread(target=fake.create, args=[config_map(f"c{n}")]) for n in range(8)]
        for each in writers:
            each.start()
        fake.faults.drop_watches()
        cache.wait_for(lambda view: len(view.list("cm")) == 8, timeout=60)
        assert [each.name for each in cache.list("cm")] == [f"c{n}" for n in range(8)]


def test_an_asyncio_test_does_too():
    async def test():
        async with FakeKubernetes() as fake, cachewatch.start(kube_source(fake, "cm")) as cache:
            await cache.ready_async(timeout=60)
            fake.create(config_map("a"))
            await cache.wait_for_async(lambda view: view.list("cm"), timeout=60)
            return [each.name for each in cache.list("cm")]

    assert asyncio.run(test()) == ["a"]


def test_manifests_load_as_people_save_them(tmp_path):
    text = DEFINITIONS.read_text() + "---\n# nothing\n---\n"
    (tmp_path / "a.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    (tmp_path / "b.yml").write_text(
        "kind: List\nitems: [{apiVersion: v1, kind: Secret, metadata: {name: s}}]", "utf-16"
    )
    (tmp_path / "notes.txt").write_text("not a manifest")
    fake = FakeKubernetes(tmp_path)
    assert (fake.list("widgets"), fake.get("secret", "s")["type"]) == ([], "Opaque")
    for bad in ("a: [", "just text", "kind: Secret"):
        (tmp_path / "c.yaml").write_text(bad)
        with pytest.raises(ValueError, match=r"c\.yaml"):
            fake.load(tmp_path)


def test_the_test_s_own_calls_take_classes_and_their_instances():
    fake = FakeKubernetes()
    fake.create(ConfigMap(metadata=ObjectMeta(name="a"), data={"k": "v"}))
    assert fake.get(ConfigMap, "a")["data"] == {"k": "v"}


def test_a_field_whose_rules_it_lacks_is_not_let_through():
    spec = {"containers": [{"name": "c", "image": "i"}], "volumes": [{"name": "v", "fc": {}}]}
    with pytest.raises(NotModelled, match=r"spec\.volumes\[0\]\.fc"):
        FakeKubernetes().create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec})


async def test_a_get_is_refused_only_while_it_would_miss_an_own_write(fake, autojump_clock):
    fake.create(config_map("a", k="old"))
    async with open_cache(kube_source(fake, "configmaps")) as cache:
        await cache.ready()
        with fake.faults.fail("watch"), fake.faults.fail("list"):
            fake.faults.drop_watches()
            await Client(cache).patch("cm", "a", merge={"data": {"k": "new"}})
            with pytest.raises(Stale, match="yet to bring"):
                cache.get("configmaps", "a", scope=fake.namespace)
        await trio.sleep(600)
        with fake.faults.outage():
            await trio.sleep(60)
            assert cache.list("configmaps").stale
            assert cache.get("configmaps", "a")["data"] == {"k": "new"}
