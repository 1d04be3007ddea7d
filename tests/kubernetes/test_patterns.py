"""Resources and namespaces by pattern, and resources that must be polled."""

import pytest

import cachewatch
from cachewatch import kubernetes
from cachewatch.cli._errors import ExitCode
from cachewatch.kubernetes import _source
from cachewatch.reading import engine_of
from cachewatch.server import open_server
from tests.support.commands import cli
from tests.support.kubernetes.lab import DEFINITIONS
from tests.support.kubernetes.scripted import reply, status
from tests.support.kubernetes.watching import config_map, kube_source, synced, take
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def quick_surveys(monkeypatch):
    monkeypatch.setattr(_source, "_SURVEY_INTERVAL", 0.05)


def feeds(cache):
    return {feed.name: feed for feed in engine_of(cache).state.feeds()}


async def all_live(cache):
    await until(lambda: all(feed.status == "live" for feed in feeds(cache).values()), cache.health)


def kinds(cache):
    return set(engine_of(cache).state.sources["cluster"].tables)


async def test_a_star_is_all_that_can_be_listed_once_each(kube_lab):
    async with synced(kube_lab, "*", "!secret", "!*.rbac.authorization.k8s.io", "!*.example.com", "deploy") as cache:
        await all_live(cache)
        assert {"pods", "events", "deployments.apps", "customresourcedefinitions.apiextensions.k8s.io"} < kinds(cache)
        assert not {"secrets", "events.events.k8s.io", "roles.rbac.authorization.k8s.io", "bindings"} & kinds(cache)
        assert "deployments.apps" not in feeds(cache)
        assert cache.get("ns", "default").kind == "Namespace"
        assert feeds(cache)["componentstatuses"].polled
        assert cache.list("cs", fresh=True)


async def test_all_is_kubectls_category(kube_lab):
    async with synced(kube_lab, "all", "!svc") as cache:
        await all_live(cache)
        assert {"pods", "deployments.apps", "jobs.batch"} < kinds(cache)
        assert not {"services", "configmaps"} & kinds(cache)


async def test_a_pattern_follows_definitions_as_they_come_and_go(kube_lab, kube_namespace):
    group = f"{kube_namespace}.example.com"
    widget = {"apiVersion": f"{group}/v1", "kind": "Widget", "metadata": {"name": "w"}}
    async with (
        synced(kube_lab, f"*.{group}") as cache,
        open_server(cache, listen="127.0.0.1:0") as server,
        cachewatch.open_cache(cachewatch.UpstreamSource(server.url)) as replica,
    ):
        await replica.ready(timeout=60)
        for _ in range(2):
            await kube_lab.aio.define("widgets", group, "Widget")
            await kube_lab.aio.create(f"/apis/{group}/v1/namespaces/{kube_namespace}/widgets", widget)
            await until(lambda: kinds(replica) and len(engine_of(replica).state.table("cluster", f"widgets.{group}")))
            await kube_lab.aio.delete(f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.{group}")
            await until(lambda: not kinds(cache) and not kinds(replica), replica.health)
            with pytest.raises(cachewatch.BadQuery, match="unknown kind"):
                cache.list("widgets")


async def test_namespaces_are_followed_by_name_and_label_across_a_warm_start(kube_lab, tmp_path):
    one, two, excluded = (kube_lab.namespace() for _ in range(3))

    def label(name, value):
        kube_lab.patch(f"/api/v1/namespaces/{name}", {"metadata": {"labels": {one: value}}})

    def opened():
        source = kube_source(kube_lab, "cm", namespaces=[f"!{excluded}"], namespace_selector=f"{one}=yes")
        return cachewatch.open_cache(source, state_dir=tmp_path)

    for name in (one, two, excluded):
        kube_lab.create(f"/api/v1/namespaces/{name}/configmaps", config_map(name))
    label(one, "yes")
    label(excluded, "yes")
    async with opened() as cache:
        await cache.ready(timeout=60)
        async with cache.watch("cm") as watch:
            assert await take(watch, 1) == [f"Added {one}"]
            label(two, "yes")
            assert await take(watch, 1) == [f"Added {two}"]
            label(one, "no")
            assert await take(watch, 1) == [f"Forgotten {one}"]
        assert f'"{one}" is not watched' in cache.list("cm", scope=one).incomplete[0]
    label(one, "yes")
    label(two, "no")
    async with opened() as cache:
        assert [each.name for each in cache.list("cm")] == [two]
        async with cache.watch("cm") as watch:
            assert set(await take(watch, 3)) == {f"Added {two}", f"Forgotten {two}", f"Added {one}"}


async def test_what_a_deleted_namespace_held_is_removed_not_forgotten(kube_lab):
    name = kube_lab.namespace()
    kube_lab.create(f"/api/v1/namespaces/{name}/configmaps", config_map("a"))
    async with synced(kube_lab, "cm", namespaces=[f"{name}*"]) as cache, cache.watch("cm") as watch:
        assert await take(watch, 1) == ["Added a"]
        kube_lab.delete(f"/api/v1/namespaces/{name}")
        # No controller runs here, so the namespace goes while its objects stay.
        emptied = kube_lab.get(f"/api/v1/namespaces/{name}") | {"spec": {"finalizers": []}}
        kube_lab.request("PUT", f"/api/v1/namespaces/{name}/finalize", emptied)
        assert await take(watch, 1) == ["Removed a"]


async def test_a_forbidden_resource_or_a_silent_group_fails_alone(api):
    api.other_paths["/apis"] = {"groups": [{"name": "a.test", "versions": [{"version": "v1"}]}]}
    api.other_paths["/apis/a.test/v1"] = {"resources": [{"name": "pods", "kind": "PodMetrics", "namespaced": True}]}
    api.script["list", "secrets"].append(reply(403, status(403, "Forbidden")))
    api.put("a")
    async with synced(api, "*") as cache:
        assert "cannot list secrets: 403" in feeds(cache)["secrets"].error
        assert [key.kind for key, _ in cache.items("pods")] == ["pods"]
        with pytest.raises(cachewatch.NotReady, match="403"):
            cache.list("secrets")
        del api.other_paths["/apis/a.test/v1"]
        await until(lambda: feeds(cache)["discovery"].warning == "no answer from a.test")
        async with cache.watch("pods.a.test") as watch:
            api.other_paths["/apis"] = {"groups": []}
            assert await take(watch, 2) == ["Added a", "Forgotten a"]


@pytest.mark.parametrize("lack", ["version", "verb", "method"])
async def test_what_cannot_be_watched_is_polled(api, lack):
    api.put("a", "secrets")
    listed = {"name": "secrets", "kind": "Safe", "verbs": ["list"] if lack == "verb" else ["list", "watch"]}
    api.other_paths["/apis"] = {"groups": [{"name": "a.test", "versions": [{"version": "v1"}]}]}
    api.other_paths["/apis/a.test/v1"] = {"resources": [listed]}
    api.other_paths[f"{DEFINITIONS}/secrets.a.test"] = {"spec": {"versions": [{"name": "v1"}]}}
    if lack == "version":
        api.script["list", "secrets"].append(reply(200, {"metadata": {}, "items": [api.objects["secrets"]["a"]]}))
    api.script["watch", "secrets"].append(reply(405, status(405, "MethodNotAllowed")))
    async with synced(api, "safe", poll_interval=0.01) as cache, cache.watch("safe") as watch:
        api.delete("a", "secrets", tell=False)
        assert await take(watch, 2) == ["Added a", "Removed a"]
        await until(lambda: feeds(cache)["safe"].polled)
        assert feeds(cache)["safe"].restarts == 0
    assert len(api.seen("watch", "secrets")) == (lack == "method")


async def test_throttling_is_counted(api):
    api.script["list", "pods"].extend([reply(429, b"slow down"), reply(500, b"")])
    async with synced(api) as cache:
        assert engine_of(cache).state.sources["cluster"].counters["throttled"] == 1


def test_exclusions_alone_are_refused():
    with pytest.raises(cachewatch.ConfigError, match="something to exclude from"):
        kubernetes.Source(resources=["!secrets"])


async def test_flags_choose_the_cluster_and_take_patterns(kube_lab, kube_namespace, maps):
    kube_lab.create(maps, config_map("a"))
    get = ["get", "cm", "-n", kube_namespace, "-o", "name", "--kubeconfig", str(kube_lab.kubeconfig)]
    assert (await cli(*get, "--kube", "c*maps,*.apps,!ds")).stdout.split() == ["a"]
    assert "403 Forbidden" in (await cli(*get, "--context", "nobody", code=ExitCode.UNREACHABLE)).stderr
    assert (
        "give that too" in (await cli("get", "unit", "--demo", "--context", "nobody", code=ExitCode.BAD_USAGE)).stderr
    )
