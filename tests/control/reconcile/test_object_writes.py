"""The write helpers, on a real API server."""

import dataclasses
import functools
import itertools

import pytest
import trio

from cachewatch import ConfigError
from cachewatch.control import Condition, Control, changed, open_control
from cachewatch.kubernetes.api._client import Client
from cachewatch.pipeline import Sink
from cachewatch.store import AlreadyExists, Conflict, InvalidRecord
from tests.support.control.reconcilers import metric, one_pass, recording
from tests.support.kubernetes.watching import kube_source
from tests.support.waiting import until

GROUP = "reconcile.example.com"


@functools.cache
def define_widgets(lab):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for plural, kind, more in [("widgets", "Widget", {"subresources": {"status": {}}}), ("plains", "Plain", {})]:
        version = {"name": "v1", "served": True, "storage": True, "schema": schema, **more}
        spec = {"group": GROUP, "scope": "Namespaced", "names": {"plural": plural, "kind": kind}, "versions": [version]}
        definition = {"metadata": {"name": f"{plural}.{GROUP}"}, "spec": spec}
        lab.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        lab.wait_for(f"/apis/{GROUP}/v1/{plural}")


class Place:
    def __init__(self, lab, namespace):
        define_widgets(lab)
        self.lab, self.namespace = lab, namespace
        self.core, self.custom = f"/api/v1/namespaces/{namespace}", f"/apis/{GROUP}/v1/namespaces/{namespace}"

    def source(self, *resources, **options):
        resources = resources or (f"widgets.{GROUP}", "configmaps")
        return kube_source(self.lab, *resources, namespaces=[self.namespace], **options)

    def manifest(self, kind, name, **fields):
        version = f"{GROUP}/v1" if kind in ("Widget", "Plain") else "v1"
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": self.namespace}, **fields}

    def add_widget(self, name="w"):
        return self.lab.create(f"{self.custom}/widgets", self.manifest("Widget", name, spec={"size": 1}))


@pytest.fixture
def place(kube_lab, kube_namespace):
    return Place(kube_lab, kube_namespace)


@pytest.fixture
def sent(monkeypatch):
    """The verbs of the requests that write."""
    verbs, call = [], Client.call

    async def spy(self, verb, *arguments, **options):
        verbs.extend([verb] if verb != "get" else [])
        return await call(self, verb, *arguments, **options)

    monkeypatch.setattr(Client, "call", spy)
    return verbs


@pytest.mark.parametrize("options", [{}, {"metadata_only": True}])
async def test_every_helper_writes_once_and_a_second_process_sends_nothing(place, sent, options):
    async def bring_up(context):
        widget = context.get("widgets", "w")
        await context.add_finalizer(widget, "x.io/drain")
        await context.apply(place.manifest("ConfigMap", "cached", data={"a": "1"}), owner=widget)
        await context.apply(place.manifest("ServiceAccount", "uncached", secrets=[]))
        await context.set_status(widget, {"n": {"a": 1, "b": None}}, conditions=[Condition("Ready", True, "Built")])

    uid = place.add_widget()["metadata"]["uid"]
    await one_pass(bring_up, place.source(**options))
    assert sent == ["patch", "apply", "apply", "patch"]
    await one_pass(bring_up, place.source(**options))
    assert len(sent) == 4
    widget, child = place.lab.get(f"{place.custom}/widgets/w"), place.lab.get(f"{place.core}/configmaps/cached")
    assert (widget["metadata"]["finalizers"], widget["status"]["n"]) == (["x.io/drain"], {"a": 1})
    assert widget["status"]["conditions"][0]["observedGeneration"] == 1
    assert [(each["uid"], each["controller"]) for each in child["metadata"]["ownerReferences"]] == [(uid, True)]


async def test_apply_removes_what_is_dropped_mends_drift_and_leaves_what_others_set(place):
    def apply(**data):
        return one_pass(lambda context: context.apply(place.manifest("ConfigMap", "c", data=data)), place.source())

    await apply(a="1", b="2")
    assert (await apply(a="1"))["data"] == {"a": "1"}
    place.lab.patch(f"{place.core}/configmaps/c", {"data": {"a": "drift", "theirs": "3"}})
    assert (await apply(a="1"))["data"] == {"a": "1", "theirs": "3"}


async def test_a_manifest_that_the_server_respells_is_sent_once_and_leaves_no_trace_of_a_secret(place, sent):
    async def write(context):
        first = await context.apply(place.manifest("Secret", "s", stringData={"password": "one"}))
        await context.apply(place.manifest("Secret", "s", stringData={"password": "one"}))
        assert sent == ["apply"]
        second = await context.apply(place.manifest("Secret", "s", stringData={"password": "two"}))
        assert first["data"] != second["data"] and first.metadata.annotations == second.metadata.annotations

    await one_pass(write, place.source("secrets"))


@pytest.mark.parametrize("kind", ["Widget", "Plain"])
async def test_a_status_is_set_with_or_without_the_subresource(place, kind):
    async def write(context):
        made = await context.apply(place.manifest(kind, "x", spec={}))
        await context.set_status(made, {"map": {"a": 1, "b": 2}, "old": 1, "kept": 1})
        newest = await context.set_status(made, {"map": {"a": 1}, "old": None})
        assert newest["status"] == {"map": {"a": 1}, "kept": 1}
        place.lab.patch(f"{place.custom}/{kind.lower()}s/x", {"spec": {"moved": True}})
        with pytest.raises(Conflict):
            await context.set_status(newest, {"late": 1})

    await one_pass(write, place.source())


async def test_deletion_waits_for_finalizers_and_spares_a_successor(place, sent):
    async def write(context):
        widget = await context.add_finalizer(context.get("widgets", "w"), "x.io/hold")
        await context.delete(widget)
        await context.delete(widget)
        assert context.get("widgets", "w").metadata.deletion_timestamp
        await context.remove_finalizer(widget, "x.io/hold")
        assert (context.get("widgets", "w"), sent) == (None, ["patch", "delete", "patch"])
        place.add_widget()
        await until(lambda: context.get("widgets", "w"))
        return widget

    place.add_widget()
    old = await one_pass(write, place.source())
    with pytest.raises(Conflict):
        await one_pass(lambda context: context.delete(old), place.source())


async def test_events_name_their_object_and_count_repeats(place):
    async def write(context):
        for reason in ("Up", "Up", "Down", "Up"):
            await context.record_event(context.get("widgets", "w"), reason, "it moved", warning=reason == "Down")

    uid = place.add_widget()["metadata"]["uid"]
    await one_pass(write, place.source())
    events = place.lab.get(f"{place.core}/events?fieldSelector=involvedObject.uid={uid}")["items"]
    assert sorted((each["reason"], each["type"], each["count"]) for each in events) == [
        ("Down", "Warning", 1),
        ("Up", "Normal", 2),
    ]


async def test_bad_writes_are_refused_with_their_cause(place):
    async def write(context):
        ours, theirs = context.list("widgets")
        child = place.manifest("ConfigMap", "c")
        await context.apply(child, owner=theirs)
        with pytest.raises(AlreadyExists, match='belongs to Widget "theirs"'):
            await context.apply(child, owner=ours)
        with pytest.raises(InvalidRecord, match="namespace"):
            await context.apply({**child, "metadata": {"name": "c", "namespace": "default"}}, owner=ours)
        with pytest.raises(InvalidRecord, match=r"manifest\.metadata\.name"):
            await context.apply({**child, "metadata": {}})
        with pytest.raises(InvalidRecord, match="Not A Key"):
            await context.apply({**child, "data": {"Not A Key": ""}}, source="cluster")
        with pytest.raises(ConfigError, match="which cluster"):
            await context.apply(child)
        await context.apply(place.manifest("Secret", "s"), source="second")

    place.add_widget("ours")
    place.add_widget("theirs")
    await one_pass(write, place.source(), place.source("secrets", name="second"))


async def test_an_owned_object_wakes_its_owner_and_a_status_does_not(place, tmp_path):
    control, uid = Control(), place.add_widget()["metadata"]["uid"]
    reconciler, calls = recording(control, "widgets", when=changed("generation"))
    reconciler.owns("configmaps")
    async with open_control(control, place.source(), store=tmp_path / "store.db") as cache:
        await until(lambda: calls)
        place.lab.patch(f"{place.custom}/widgets/w/status", {"status": {"n": 1}})
        place.add_widget("later")
        await until(lambda: "later" in calls)
        assert calls == ["w", "later"] and "status" in cache.get("widgets", "w")
        owner = {"apiVersion": f"{GROUP}/v1", "kind": "Widget", "name": "w", "uid": uid, "controller": True}
        place.lab.create(f"{place.core}/configmaps", {"metadata": {"name": "c", "ownerReferences": [owner]}})
        await until(lambda: calls == ["w", "later", "w"], lambda: calls)


async def test_with_events_two_seconds_late_a_missing_child_is_created_once(place, tmp_path, monkeypatch):
    control, numbers, send = Control(), itertools.count(), Sink.send

    async def send_late(sink, deltas, *, version=None):
        await trio.sleep(2 if version else 0)
        await send(sink, deltas, version=version)

    @control.reconciler("widgets")
    async def keep_child(key, context):
        widget = context.get(key)
        if not context.list("configmaps", index={"owner": widget.uid}):
            await context.apply(place.manifest("ConfigMap", f"child-{next(numbers)}"), owner=widget)
        context.requeue(after=0.02)

    place.add_widget()
    monkeypatch.setattr(Sink, "send", send_late)
    async with open_control(control, place.source(), store=tmp_path / "store.db") as cache:
        await cache.ready()
        await until(lambda: cache.list("configmaps"))
        assert metric(cache, "passes_total", result="requeue") > 1
    assert [each["metadata"]["name"] for each in place.lab.get(f"{place.core}/configmaps")["items"]] == ["child-0"]


async def test_helpers_take_and_give_instances_of_a_class_that_lacks_most_fields(place):
    metadata = dataclasses.make_dataclass("Metadata", [("name", str), ("namespace", str), ("resourceVersion", str)])
    widget = dataclasses.make_dataclass("Widget", [("apiVersion", str), ("kind", str), ("metadata", metadata)])

    async def write(context):
        ours, theirs = (each.decode(widget) for each in context.list("widgets"))
        await context.add_finalizer(ours, "a.b/one")
        await context.add_finalizer(ours, "a.b/two")
        assert type(await context.set_status(ours, {"ready": True})) is widget
        child = await context.apply(place.manifest("ConfigMap", "c"), owner=ours)
        await context.record_event(ours, "Done")
        place.lab.patch(f"{place.custom}/widgets/theirs", {"spec": {"size": 2}})
        with pytest.raises(Conflict):
            await context.set_status(theirs, {"ready": True})
        await context.delete(theirs)
        return child.metadata.owner_references[0].uid

    place.add_widget("ours")
    place.add_widget("theirs")
    owner = await one_pass(write, place.source())
    [left] = place.lab.get(f"{place.custom}/widgets")["items"]
    [event] = place.lab.get(f"{place.core}/events")["items"]
    assert (left["metadata"]["finalizers"], left["status"]) == (["a.b/one", "a.b/two"], {"ready": True})
    assert owner == event["involvedObject"]["uid"] == left["metadata"]["uid"]
