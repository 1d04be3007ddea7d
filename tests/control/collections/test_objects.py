"""Children in a cluster, on a real API server."""

import contextlib

import pytest
import trio

from cachewatch.control import Control, open_control
from tests.support.control.collections import MemoryRecords, Sites
from tests.support.control.reconcilers import metric, running
from tests.support.kubernetes.watching import kube_source
from tests.support.stores import InlineStore
from tests.support.waiting import until


def records(**documents):
    source = MemoryRecords(poll_interval=0.05, recheck_interval=0.05)
    listing(source, *documents)
    for key, document in documents.items():
        source[key] = document
    return source


def listing(source, *keys):
    source.list(*({"key": key, "kind": "configmaps"} for key in keys))


@pytest.fixture
def maps(kube_namespace):
    return f"/api/v1/namespaces/{kube_namespace}/configmaps"


@pytest.fixture
def collecting(kube_lab, kube_namespace):
    @contextlib.asynccontextmanager
    async def collecting(source, namespace=kube_namespace, **watching):
        """Each has a store of its own."""
        control = Control()
        control.record_source("memory", source)
        place = {"target": "cluster", "namespace": namespace}
        control.collection("sites", source="memory", kind="configmaps", prune=True, **place)
        cluster = kube_source(kube_lab, "configmaps", namespaces=[kube_namespace], **watching)
        async with InlineStore() as store, open_control(control, cluster, store=store):
            sites = Sites(control)
            await until(lambda: sites.record and "conditions" in sites.status, lambda: sites.record)
            yield sites

    return collecting


async def test_objects_are_made_kept_current_mended_and_pruned(kube_lab, maps, collecting):
    def data():
        return {each["metadata"]["name"]: each.get("data") for each in kube_lab.get(maps)["items"]}

    source = records(shop={"data": {"a": "1", "b": "2"}, "ttl": "1h"}, blog={"metadata": {"labels": {"x": "y"}}})
    async with collecting(source) as sites:
        assert data() == {"shop": {"a": "1", "b": "2"}, "blog": None}
        assert kube_lab.get(f"{maps}/blog")["metadata"]["labels"] == {"x": "y", "cachewatch.dev/collection": "sites"}
        assert await sites.store.list("configmaps") == []
        source["shop"] = {"data": {"a": "3"}}
        await until(lambda: data()["shop"] == {"a": "3"})
        kube_lab.patch(f"{maps}/shop", {"data": {"a": "drifted"}})
        kube_lab.delete(f"{maps}/blog")
        await until(lambda: data() == {"shop": {"a": "3"}, "blog": None})
    async with collecting(source) as sites:  # another replica takes over
        assert sites.outcomes == {"shop": "Bound", "blog": "Bound"}
        await until(lambda: metric(sites.cache, "writes_total"))
        assert metric(sites.cache, "writes_total") == 1  # the collection's status
        source.list({"key": "shop", "kind": "configmap"})
        await until(lambda: "blog" not in data())
        assert list(data()) == ["shop"]


@pytest.mark.parametrize("watching", [{}, {"label_selector": "cachewatch.dev/collection"}])
async def test_it_takes_over_nothing_and_a_record_cannot_name_another_object(kube_lab, maps, collecting, watching):
    theirs = kube_lab.create(maps, {"metadata": {"name": "theirs"}, "data": {"a": "1"}})
    source = records(
        theirs={"data": {"a": "2"}},
        secret={"kind": "Secret"},
        elsewhere={"metadata": {"namespace": "kube-system"}},
        held={"metadata": {"finalizers": ["a/b"]}},
        misspelt={"dtaa": {}},
        fine={},
    )
    async with collecting(source, **watching) as sites:
        failed = dict.fromkeys(["secret", "elsewhere", "held", "misspelt"], "CreateFailed")
        assert sites.outcomes == {"theirs": "NameConflict", "fine": "Bound", **failed}
        listing(source)
        await until(lambda: len(kube_lab.get(maps)["items"]) == 1)
    assert kube_lab.get(f"{maps}/theirs") == theirs


async def test_a_namespace_that_is_not_watched_is_named_in_the_status(collecting):
    async with collecting(records(shop={}), "elsewhere") as sites:
        assert sites.indexed == ("False", "RepoRefInvalid")
        assert '"elsewhere" is not watched' in sites.status["message"]


async def test_a_collection_made_at_run_time_cannot_write_to_the_cluster(collecting):
    async with collecting(records()) as sites:
        await sites.store.create("collection", "other", spec=sites.record.spec)
        other = sites.named("other")
        await until(lambda: other.record and other.status)
        assert other.indexed == ("False", "RepoRefInvalid")


@pytest.mark.parametrize(("options", "warns"), [({}, True), ({"target": "store"}, False)])
async def test_store_records_named_like_a_resource_stay_store_records(options, warns, autojump_clock, caplog):
    control = Control()
    control.record_source("memory", records(shop={}))
    control.collection("sites", source="memory", kind="configmaps", **options)
    async with running(control):
        await trio.sleep(1)
        sites = Sites(control)
        assert [each.name for each in await sites.store.list("configmaps")] == ["shop"]
        assert sites.record.spec.keys() == {"source", "kind", "index", "ephemeral", "prune"}  # as release 0.1 reads it
        assert ("set `target`" in sites.status.get("message", "")) is ("set `target`" in caplog.text) is warns


async def test_a_copy_of_a_child_is_neither_written_to_nor_pruned(kube_lab, maps, collecting):
    source = records(shop={"data": {"a": "1"}})
    async with collecting(source) as sites:
        marks = {field: kube_lab.get(f"{maps}/shop")["metadata"][field] for field in ("labels", "annotations")}
        kube_lab.create(maps, {"metadata": {"name": "shop-backup", **marks}, "data": {"a": "1"}})
        await until(lambda: sites.cache.get("configmaps", "shop-backup"))
        source["shop"] = {"data": {"a": "2"}}
        await until(lambda: kube_lab.get(f"{maps}/shop")["data"] == {"a": "2"})
        listing(source)
        await until(lambda: sites.status["live"] == 0 and not sites.cache.get("configmaps", "shop"))
        assert kube_lab.get(f"{maps}/shop-backup")["data"] == {"a": "1"}
