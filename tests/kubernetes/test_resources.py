"""What is watched, and what is kept of it, on a real server."""

import base64
import contextlib
import json

import msgspec
import pytest

import cachewatch
from cachewatch import kubernetes
from cachewatch.reading import engine_of
from tests.support.hosts import feed_of, names
from tests.support.kubernetes.lab import DEFINITIONS, make_pod
from tests.support.kubernetes.watching import config_map, kube_source, listed, synced, take, until_equal
from tests.support.waiting import until


async def test_the_cache_equals_the_server_through_pages_and_changes(kube_lab, kube_namespace, maps):
    for number in range(7):
        kube_lab.create(maps, config_map(f"m{number}", "<é&>"))
    async with synced(kube_lab, "configmaps", namespaces=[kube_namespace], page_size=3) as cache:
        assert [each.decode() for each in cache.list("configmaps")] == listed(kube_lab, maps)
        kube_lab.patch(f"{maps}/m1", {"data": {"value": "2"}})
        kube_lab.delete(f"{maps}/m2")
        kube_lab.create(maps, config_map("new"))
        await until_equal(cache, kubernetes.Object, kube_lab, maps)


@pytest.mark.parametrize("name", ["deploy", "deployment", "Deployment", "deployments.apps", "deployments.v1.apps"])
async def test_a_resource_goes_by_any_of_kubectls_names(kube_lab, kube_namespace, name):
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
    body = {"metadata": {"name": "web"}, "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}}
    kube_lab.create(f"/apis/apps/v1/namespaces/{kube_namespace}/deployments", body)
    async with synced(kube_lab, name, namespaces=[kube_namespace]) as cache:
        for spelling in (name, "deployments", "deploy.apps"):
            [(key, value)] = cache.items(spelling)
            assert key == ("cluster", "deployments.apps", kube_namespace, "web")
        assert (value.api_version, value.kind) == ("apps/v1", "Deployment")


async def test_namespaces_get_a_feed_each_and_do_not_bind_cluster_wide_resources(kube_lab):
    one, two, other = spaces = [kube_lab.namespace() for _ in range(3)]
    for space in spaces:
        kube_lab.create(f"/api/v1/namespaces/{space}/configmaps", config_map("a"))
    async with synced(kube_lab, "cm", "ns", namespaces=[one, two]) as cache:
        assert cache.count("cm", by="namespace") == {one: 1, two: 1}
        assert {f"cm/{one}", f"cm/{two}"} <= {feed.name for feed in cache.health()[0].feeds}
        assert cache.get("namespaces", other).namespace == ""


async def test_two_names_for_one_resource_are_reported(kube_lab, kube_namespace):
    async with cachewatch.open_cache(kube_source(kube_lab, "po", "pods", namespaces=[kube_namespace])) as cache:
        await until(lambda: any("both stand for pods" in (feed.error or "") for feed in cache.health()[0].feeds))


async def test_selectors_are_applied_by_the_server_and_leaving_one_is_a_removal(kube_lab, kube_namespace, maps):
    for name, size in ("a", "7"), ("b", "3"), ("c", "9"):
        kube_lab.create(maps, config_map(name, labels={"size": size}))
    selectors = {"label_selector": "size>5,!hidden", "field_selector": "metadata.name!=c"}
    async with synced(kube_lab, "cm", namespaces=[kube_namespace], **selectors) as cache, cache.watch("cm") as watch:
        assert await take(watch, 1) == ["Added a"]
        kube_lab.patch(f"{maps}/a", {"metadata": {"labels": {"hidden": "yes"}}})
        assert await take(watch, 1) == ["Removed a"]
        assert names(cache, "cm") == []


async def test_a_field_that_the_server_cannot_select_on_is_named(kube_lab):
    async with cachewatch.open_cache(kube_source(kube_lab, field_selector="spec.colour=red")) as cache:
        error = await until(lambda: feed_of(cache).error)
    assert "cannot list pods: 400" in error
    assert "spec.colour" in error


@pytest.mark.parametrize(
    ("options", "fields", "managed"),
    [
        ({}, {"data"}, False),
        ({"keep_managed_fields": True}, {"data"}, True),
        ({"metadata_only": True}, set(), False),
        ({"transform": lambda body: {"size": len(body["data"])}}, {"size"}, False),
    ],
)
async def test_lists_and_watches_keep_the_same_parts(kube_lab, kube_namespace, maps, options, fields, managed):
    kube_lab.create(maps, config_map("listed"))
    async with synced(kube_lab, "cm", namespaces=[kube_namespace], **options) as cache:
        kube_lab.create(maps, config_map("watched"))
        await until(lambda: len(cache.list("cm")) == 2)
        for value in cache.list("cm"):
            assert set(value.decode()) == {"apiVersion", "kind", "metadata", *fields}
            assert ("managedFields" in value["metadata"]) == managed
            assert (value.kind, value.metadata.uid) == ("ConfigMap", value.uid)


async def test_objects_are_typed_indexed_and_filtered(kube_lab, kube_namespace):
    class Spec(msgspec.Struct, rename="camel"):
        node_name: str

    class Pod(msgspec.Struct):
        spec: Spec

    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "u-1", "controller": True}
    pods = [make_pod(number) for number in range(3)]
    pods[1]["metadata"]["ownerReferences"] = [owner]
    for name, pod in zip("abc", pods, strict=True):
        pod["metadata"] |= {"name": name, "namespace": kube_namespace}
        kube_lab.create(f"/api/v1/namespaces/{kube_namespace}/pods", pod)
    async with synced(kube_lab, namespaces=[kube_namespace]) as cache:
        pod = cache.get(kubernetes.Object, "b", scope=kube_namespace)
        assert pod.decode(Pod).spec.node_name == "node-001"
        assert pod.metadata.owner_references[0].controller
        assert pod.metadata.creation_timestamp.tzinfo is not None
        assert names(cache, "pods", index={"owner": "u-1"}) == ["b"]
        assert names(cache, "pods", labels="tier in (web,worker),shard>1") == ["c"]
        for clause, expected in {
            "spec.nodeName=node-002": "c",
            "spec.containers.image=registry.example/app-001:1.1.0": "b",
            "spec.containers.1.name=metrics": "abc",
            "metadata.annotations.prometheus.io/port=9090": "abc",
            "metadata.labels.tier!=web": "bc",
            "metadata.name=a": "a",
            "metadata.ownerReferences=null": "ac",
            "kind.x=null": "abc",
            'spec["\\""]=null': "abc",
        }.items():
            assert names(cache, "pods", where=clause) == list(expected), clause
        with pytest.raises(cachewatch.BadQuery, match=r'did you mean "metadata\.labels\.app"'):
            cache.list("pods", where="labels.app=x")
        with pytest.raises(TypeError):
            pod.labels["app"] = "changed"


@pytest.mark.parametrize("metadata_only", [False, True])
async def test_a_secrets_annotations_are_redacted_unless_harmless_or_revealed(kube_lab, kube_namespace, metadata_only):
    applied = json.dumps({"kind": "Secret", "stringData": {"password": "hunter2", "ca.crt": "public"}})
    annotations = {"kubectl.kubernetes.io/last-applied-configuration": applied, "kapp.k14s.io/original": "{hunter2"}
    annotations |= {"kubernetes.io/change-cause": "--from-literal=password=hunter2", "a.test/copy": applied}
    annotations |= {"meta.helm.sh/release-name": "shop", "a.test/team": "blue"}
    secret = {"metadata": {"name": "db", "annotations": annotations}, "stringData": json.loads(applied)["stringData"]}
    kube_lab.create(f"/api/v1/namespaces/{kube_namespace}/secrets", secret)
    encoded = base64.b64encode(b"hunter2").decode()
    options = {
        "namespaces": [kube_namespace],
        "reveal": ["*.crt", "*config*", "*/team"],
        "metadata_only": metadata_only,
    }
    async with synced(kube_lab, "secret", **options) as cache:
        [real] = cache.list("secrets")
        table = engine_of(cache).state.table("cluster", "secrets")
        shown = table.redacted(real)
        everything = f"{table.kind.to_json(shown)} {table.kind.pack(shown)} {real!r} {real.metadata!r}"
        assert "hunter2" not in everything
        assert encoded not in everything
        assert "public" in everything
        assert {"shop", "blue"} < set(shown.metadata.annotations.values())
        assert metadata_only or real["data"]["password"] == encoded
        with contextlib.nullcontext() if metadata_only else pytest.raises(cachewatch.BadQuery, match="redacted"):
            assert cache.list("secrets", where=f"data.password={encoded}") == []


async def test_a_custom_resource_may_come_late_go_and_come_back(kube_lab, kube_namespace):
    group = f"{kube_namespace}.example.com"
    path = f"/apis/{group}/v1/namespaces/{kube_namespace}/widgets"
    widget = {"apiVersion": f"{group}/v1", "kind": "Widget", "metadata": {"name": "w"}, "colour": "red"}
    late = {"name": f"widgets.{group}", "required": False}
    async with synced(kube_lab, "pods", late, namespaces=[kube_namespace]) as cache:

        def error():
            return feed_of(cache, feed=f"widgets.{group}/{kube_namespace}").error or ""

        for _ in range(2):
            await until(lambda: f'the server has no resource "widgets.{group}"' in error(), cache.health)
            await kube_lab.aio.define("widgets", group, "Widget", short_names=["wg"])
            await kube_lab.aio.create(path, widget)
            await until_equal(cache, f"widgets.{group}", kube_lab, path)
            assert cache.get("wg", "w")["colour"] == "red"
            kube_lab.delete(f"{DEFINITIONS}/widgets.{group}")
            await until(lambda: cache.list("wg") == [] and cache.list("wg").stale)


@pytest.mark.parametrize(
    ("name", "message"), [("deploymets", 'did you mean "deployments"'), ("bindings", "cannot be listed")]
)
async def test_a_resource_that_cannot_be_had_says_why(kube_lab, name, message):
    async with cachewatch.open_cache(kube_source(kube_lab, name)) as cache:
        assert message in await until(lambda: feed_of(cache).error)
        with pytest.raises(cachewatch.NotReady):
            cache.list(name)
