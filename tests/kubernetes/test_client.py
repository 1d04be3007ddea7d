"""The client, on a real API server."""

import asyncio
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import ConfigMap

import cachewatch
from cachewatch import Closed, ConfigError, Key, Stale
from cachewatch.control import Control, on_asyncio
from cachewatch.kubernetes import BlockingClient, Client, EvictionRefused
from cachewatch.pipeline import Sink
from cachewatch.store import AlreadyExists, Conflict, InvalidRecord, NotFound, StoreError, Unavailable
from tests.support.control.reconcilers import one_pass, running
from tests.support.kubernetes.watching import kube_source, open_link, synced
from tests.support.waiting import until

CONTAINERS = [{"name": "a", "image": "a:1", "args": ["x"]}, {"name": "b", "image": "b:1", "args": ["y"]}]


@pytest.fixture
def make(kube_namespace):
    def manifest(name, kind="ConfigMap", version="v1", *, metadata=(), **fields):
        metadata = {"name" if name[-1] != "-" else "generateName": name, "namespace": kube_namespace, **dict(metadata)}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    return manifest


@pytest.fixture
def watching(kube_lab, kube_namespace):
    return lambda *resources, server=kube_lab, **options: synced(
        server, *(resources or ["configmaps"]), namespaces=[kube_namespace], **options
    )


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A write that waits for what never comes then fails its test, and a loaded machine doesn't."""
    monkeypatch.setattr("cachewatch.kubernetes._catching_up.PATIENCE", 600)


@pytest.fixture
def lagging(monkeypatch):
    """Events reach the cache well after the answer to their write."""
    send = Sink.send

    async def late(self, *arguments, **options):
        await trio.sleep(0.03)
        await send(self, *arguments, **options)

    monkeypatch.setattr(Sink, "send", late)


def deployment(make):
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": CONTAINERS}}
    return make("web", "Deployment", "apps/v1", spec={"selector": {"matchLabels": {"a": "b"}}, "template": template})


async def test_every_kind_of_read_has_each_write_once_it_returns(watching, make, kube_namespace, lagging):
    async with watching() as cache:
        client = Client(cache)
        cache.add_index("configmaps", "n", "data.n")

        def check(n):
            assert cache.get("configmaps", note.name, fresh=True)["data"] == {"n": n}
            assert [each.name for each in cache.list("configmaps", where=f"data.n={n}")] == [note.name]
            assert cache.count("configmaps", by="n") == {n: 1}

        note = await client.create(make("note-", data={"n": "a"}))
        check("a")
        await client.patch(note, merge={"data": {"n": "b"}})
        check("b")
        steps = [{"op": "replace", "path": "/data/n", "value": "c"}]
        note = await client.patch("cm", note.name, namespace=kube_namespace, json=steps)
        check("c")
        await client.update({**note.decode(), "data": {"n": "d"}})
        check("d")
        first, again = [await client.apply(make(note.name, data={"n": "e"})) for _ in range(2)]
        check("e")
        key = Key("cluster", "configmaps", kube_namespace, note.name)
        assert first == again == await client.get(key)
        await client.delete(key)
        assert (cache.list("configmaps", fresh=True), await client.get(note)) == ([], None)


async def test_finalizers_hold_an_object_and_the_last_takes_it_along(watching, make, lagging):
    async with watching() as cache:
        client = Client(cache)
        await client.delete(held := await client.create(make("held", metadata={"finalizers": ["a.b/c"]})))
        assert cache.get("configmaps", "held").metadata.deletion_timestamp
        await client.patch(held, merge={"metadata": {"finalizers": None}})
        assert cache.get("configmaps", "held") is None


@pytest.mark.parametrize("leave", ["delete", "unlabel"])
async def test_what_leaves_before_the_cache_has_seen_it_does_not_appear_later(
    watching, make, kube_lab, maps, lagging, leave
):
    async with watching(label_selector="on") as cache:
        client = Client(cache)
        theirs = kube_lab.create(maps, make("theirs", metadata={"labels": {"on": ""}}))
        await (
            client.delete(theirs) if leave == "delete" else client.patch(theirs, merge={"metadata": {"labels": None}})
        )
        assert (cache.list("configmaps"), cache.revision) == ([], 2)  # it has come and gone


async def test_writes_enter_leave_and_miss_a_selector_or_are_not_watched(watching, make, lagging):
    async with watching(label_selector="on", field_selector="metadata.name!=never") as cache:
        client, on = Client(cache), {"labels": {"on": ""}}
        note = await client.create(make("note"))
        await client.create(make("never", metadata=on))
        await client.patch(note, merge={"metadata": on})
        assert [each.name for each in cache.list("configmaps")] == ["note"]
        await client.patch(note, merge={"metadata": {"labels": None}})
        assert cache.list("configmaps") == []
        await client.delete(note)
        await client.delete(await client.create(make("s", "Secret")))
        await client.delete(await client.create(make("note-", metadata={"namespace": "default", **on})))
        assert cache.health()[0].feeds[0].restarts == 0


async def test_a_feed_that_is_silent_or_down_is_stale_until_it_has_the_write(watching, make, monkeypatch):
    monkeypatch.setattr("cachewatch.kubernetes._catching_up.PATIENCE", 0.2)
    send, flowing = Sink.send, trio.Event()

    async def held(self, *arguments, **options):
        await flowing.wait()
        await send(self, *arguments, **options)

    async with watching() as cache:
        monkeypatch.setattr(Sink, "send", held)
        for name in "ab":
            await Client(cache).create(make(name))
            assert cache.list("configmaps").stale
            with pytest.raises(Stale):
                cache.get("configmaps", name)
            assert cache.get("configmaps", "other") is None
        flowing.set()
        first_live = await cache.wait_for(lambda reader: [len(reader.list("configmaps"))], timeout=30)
        assert first_live == [2]
        assert cache.get("configmaps", "b")


async def test_status_scale_and_eviction(watching, make, lagging):
    async with watching("deployments.apps", "pods") as cache:
        client = Client(cache)
        web = await client.create(deployment(make))
        await client.scale(web, replicas=3)
        assert cache.get("deployments.apps", "web")["spec"]["replicas"] == 3

        spec = {"containers": CONTAINERS, "nodeName": "n"}
        pod = await client.create(make("p", "Pod", metadata={"labels": {"a": "b"}}, spec=spec))
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        await client.patch(pod, merge={"status": status}, subresource="status")
        assert cache.get("pods", "p")["status"]["phase"] == "Running"
        spec = {"minAvailable": 1, "selector": {"matchLabels": {"a": "b"}}}
        budget = await client.create(make("b", "PodDisruptionBudget", "policy/v1", spec=spec))
        with pytest.raises(EvictionRefused, match="disruption budget"):
            await client.evict(pod)
        await client.delete(budget)
        await client.evict(pod)
        assert cache.get("pods", "p").metadata.deletion_timestamp
        await client.delete(pod, grace_period=0)
        assert cache.get("pods", "p") is None


async def test_an_update_through_a_class_keeps_the_fields_that_it_lacks(watching, make):
    def shape(**fields):
        return dataclasses.make_dataclass("Shape", fields.items())

    pod = shape(containers=list[shape(name=str, image=str)])
    metadata = shape(name=str, namespace=str, resourceVersion=str)
    cls = shape(apiVersion=str, kind=str, metadata=metadata, spec=shape(template=shape(spec=pod)))
    async with watching() as cache:
        client = Client(cache)
        web = (await client.create(deployment(make))).decode(cls)
        del web.spec.template.spec.containers[0]
        web.spec.template.spec.containers[0].image = "b:2"
        assert type(await client.update(web)) is cls
        [container] = (await client.get(deployment(make)))["spec"]["template"]["spec"]["containers"]
        assert (container["image"], container["args"]) == ("b:2", ["y"])
        with pytest.raises(Conflict):
            await client.update(web)


async def test_refusals_are_typed_and_say_why(watching, make, kube_namespace):
    async with watching("configmaps", {"name": "secrets", "metadata_only": True}) as cache:
        client = Client(cache)
        old = await client.create(make("a"))
        await client.delete(old)
        note, secret = await client.create(make("a", data={"k": "1"})), await client.create(make("s", "Secret"))
        role = make("r", "ClusterRole", "rbac.authorization.k8s.io/v1")
        for error, words, attempt in [
            (AlreadyExists, "already exists", client.create(make("a"))),
            (NotFound, "not found", client.patch(make("absent"), merge={})),
            (NotFound, "not found", client.delete(make("absent"))),
            (Conflict, "UID", client.delete(old)),
            (Conflict, "conflict", client.apply(make("a", data={"k": "2"}), manager="other", force=False)),
            (Conflict, "modified", client.update(make("a", metadata={"resourceVersion": old.resource_version}))),
            (InvalidRecord, "resourceVersion", client.update(make("a"))),
            (InvalidRecord, "only part of secrets", client.update(secret)),
            (InvalidRecord, 'unknown field "dtaa"', client.create(make("b", dtaa={}))),
            (InvalidRecord, "not declared in schema", client.apply(make("b", dtaa={}))),
            (InvalidRecord, '^[^{]*unknown field "dtaa"$', client.patch(secret, merge={"dtaa": 1})),  # never quoted
            (InvalidRecord, "JSON", client.create(make("b", data={"k": object()}))),
            (InvalidRecord, "either merge=", client.patch(note, merge=[])),
            (InvalidRecord, "never be deleted", client.create(role, owner=note)),
            (InvalidRecord, "its uid", client.create(make("b"), owner=make("a"))),
            (InvalidRecord, "expected a Pod", client.evict(note)),
            (InvalidRecord, "name", client.delete("configmaps", "", namespace=kube_namespace)),
            (InvalidRecord, "cannot name", client.delete("configmaps", "../secrets/s", namespace=kube_namespace)),
            (InvalidRecord, "cannot name", client.get("configmaps", "a", namespace="..")),
            (NotFound, "not found", client.delete("configmaps", "a?x=1,#", namespace=kube_namespace)),
            (StoreError, 'did you mean "configmaps"', client.get("confgmaps", "a")),
        ]:
            with pytest.raises(error, match=words):
                await attempt
        assert await client.get(note) == note
        [owner] = (await client.create(make("b"), owner=note)).metadata.owner_references
        assert (owner.uid, owner.controller) == (note.uid, True)
        with pytest.raises(ConfigError, match='did you mean "cluster"'):
            Client(cache, "clustr")
    with pytest.raises(Closed):
        await client.get(note)


async def test_a_create_whose_answer_is_lost_is_not_sent_again(watching, make, kube_lab, maps, tmp_path):
    async with open_link(kube_lab, tmp_path) as link, watching("secrets", server=link) as cache:
        client = Client(cache)
        await client.get(make("warm"))  # so that there is a connection to silence
        link.silence()

        async def cut_once_created():
            await until(lambda: kube_lab.get(maps)["items"])
            link.cut()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(cut_once_created)
            with pytest.raises(Unavailable):
                await client.create(make("note-"))
        assert len(kube_lab.get(maps)["items"]) == 1


async def test_a_reconciler_reads_and_counts_the_writes_of_its_client(kube_lab, kube_namespace, make, lagging):
    async def write(context):
        client = Client(context)
        note = await context.apply(make("note"))
        for _ in range(2):
            await client.patch(note, merge={"data": {"k": "v"}})
        assert (context.get("configmaps", "note")["data"], context.writes) == ({"k": "v"}, 2)
        await context.add_finalizer(note, "a.b/c")
        with pytest.raises(InvalidRecord, match="never be deleted"):
            await context.apply(make("r", "ClusterRole", "rbac.authorization.k8s.io/v1"), owner=note)
        return context.writes

    assert await one_pass(write, kube_source(kube_lab, "configmaps", namespaces=[kube_namespace])) == 3


@pytest.fixture
def handle(kube_lab, kube_namespace):
    with cachewatch.start(kube_source(kube_lab, "configmaps", namespaces=[kube_namespace])) as running:
        running.ready(timeout=30)
        yield running


def test_an_asyncio_web_app_reads_its_own_writes(handle, make, lagging):
    client = Client(handle)

    async def answer(reader, writer):
        method, path, _ = (await reader.readuntil(b"\r\n\r\n")).decode().split(maxsplit=2)
        if method != "GET":
            await (client.create if method == "PUT" else client.delete)(make(path[1:]))
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(len(handle.list("configmaps", name=path[1:]))).encode())
        writer.close()

    async def visit(port, name):
        found = []
        for method in ("PUT", "GET", "DELETE", "GET"):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(f"{method} /{name} HTTP/1.0\r\n\r\n".encode())
            found.append(json.loads((await reader.read()).partition(b"\r\n\r\n")[2]))
            writer.close()
        return found

    async def main():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            return await asyncio.gather(*(visit(server.sockets[0].getsockname()[1], f"n{n}") for n in range(30)))

    assert asyncio.run(main()) == [[1, 1, 0, 0]] * 30


def test_threads_and_another_trio_loop_read_their_own_writes(handle, make, lagging):
    client = BlockingClient(handle)

    def count_up(name):
        for n in "123":
            client.apply(make(name, data={"n": n}))
            assert handle.get("configmaps", name)["data"] == {"n": n}
        client.delete(make(name))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count_up, "abcd"))
    trio.run(Client(handle).create, make("e"))
    assert [each.name for each in handle.list("configmaps")] == ["e"]
    handle.close()
    with pytest.raises(Closed):
        client.delete(make("e"))


async def test_handlers_write_from_asyncio_and_from_plain_functions(kube_lab, kube_namespace, make, lagging):
    control, seen = Control(), []

    @control.handler("async")
    @on_asyncio
    async def with_asyncio(job, context):
        await asyncio.sleep(0)
        await Client(context).create(make("a"))
        seen.append(context.cache.get("configmaps", "a").name)

    @control.handler("plain")
    def plainly(job, context):
        BlockingClient(context).create(make("b"))
        seen.append(context.cache.get("configmaps", "b").name)

    async with running(control, kube_source(kube_lab, "configmaps", namespaces=[kube_namespace])) as cache:
        await cache.ready()
        for name in ("async", "plain"):
            await control.jobs.submit(name, "s")
        await until(lambda: len(seen) == 2)
    assert sorted(seen) == ["a", "b"]


async def test_lightkubes_models_go_in_and_come_out(watching, kube_namespace):
    async with watching() as cache:
        client = Client(cache)
        note = await client.create(ConfigMap(metadata=ObjectMeta(generateName="note-", namespace=kube_namespace)))
        note.data = {"k": "1"}
        note = await client.patch(await client.update(note), merge={"data": {"l": "2"}})
        assert (type(note), note.data) == (ConfigMap, {"k": "1", "l": "2"})
        assert cache.list(ConfigMap) == [await client.get(ConfigMap, note.metadata.name, namespace=kube_namespace)]
        await client.delete(note)
        assert cache.list(ConfigMap) == []


async def test_a_key_that_is_left_out_of_a_secret_s_string_data_is_removed(watching, make):
    async with watching("secrets") as cache:
        await Client(cache).apply(make("s", "Secret", stringData={"kept": "é", "revoked": "b"}))
        await Client(cache).apply(make("s", "Secret", stringData={"kept": "é"}))
        assert cache.get("secrets", "s")["data"] == {"kept": "w6k="}
