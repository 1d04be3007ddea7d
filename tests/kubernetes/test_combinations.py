"""Kubernetes objects through a replica, a warm start and a reload, with a real server."""

import base64
import json

import cachewatch
from cachewatch import kubernetes
from cachewatch.reading import engine_of
from cachewatch.server import open_server
from tests.support.hosts import feed_of, names
from tests.support.kubernetes.watching import kube_source, synced, take, until_equal
from tests.support.waiting import until

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def secret(password):
    data = {"password": base64.b64encode(password).decode(), "user": "Ym9i"}
    return {"metadata": {"name": "login", "annotations": {APPLIED: json.dumps({"data": data})}}, "data": data}


async def test_a_replica_learns_that_a_secret_changed_and_never_what_to(kube_lab, kube_namespace, tmp_path):
    path = f"/api/v1/namespaces/{kube_namespace}/secrets"
    kube_lab.create(path, secret(b"first"))

    def source():
        return kube_source(kube_lab, "secret", namespaces=[kube_namespace], reveal=["user"])

    for password in (b"second", b"third"):  # cold, then warm at both ends
        async with (
            cachewatch.open_cache(source(), state_dir=tmp_path / "main") as main,
            open_server(main, listen="127.0.0.1:0") as server,
        ):
            await until_equal(main, "secrets", kube_lab, path)
            link = cachewatch.UpstreamSource(server.url)
            async with cachewatch.open_cache(link, state_dir=tmp_path / "replica") as replica:
                await replica.ready(timeout=60)
                async with replica.watch(kubernetes.Object) as watch:
                    kube_lab.patch(f"{path}/login", secret(password))
                    assert await take(watch, 2) == ["Added login", "Updated login"]
                # A wait ends between batches, and only there is a cache saved.
                held = await replica.wait_for(lambda reader: reader.get("secret", "login", scope=kube_namespace))
                assert held["data"] == {"password": "<redacted>", "user": "Ym9i"}
                assert base64.b64encode(password) not in held.json
                assert base64.b64encode(password) in main.get("secrets", "login").json
        saved = b"".join(file.read_bytes() for file in (tmp_path / "replica").iterdir())
        assert b"login" in saved and base64.b64encode(password) not in saved


async def widgets(lab, namespace):
    """Define a resource with one object, and give its name and path."""
    group = f"{namespace}.example.com"
    path = f"/apis/{group}/v1/namespaces/{namespace}/widgets"
    await lab.aio.define("widgets", group, "Widget")
    await lab.aio.create(path, {"apiVersion": f"{group}/v1", "kind": "Widget", "metadata": {"name": "w"}})
    return f"widgets.{group}", path


async def test_objects_whose_definition_went_while_we_were_down_go_too(kube_lab, kube_namespace, tmp_path):
    name, path = await widgets(kube_lab, kube_namespace)
    async with cachewatch.open_cache(kube_source(kube_lab, name), state_dir=tmp_path) as cache:
        await until_equal(cache, name, kube_lab, path)
    kube_lab.delete(f"{DEFINITIONS}/{name}")
    await kube_lab.aio.wait_for(path, 404)
    async with cachewatch.open_cache(kube_source(kube_lab, name), state_dir=tmp_path) as cache:
        assert names(cache, name) == ["w"]
        await until(lambda: "has no resource" in (feed_of(cache).error or ""))
        assert names(cache, name) == []


async def test_a_reload_resumes_and_changes_nothing(api):
    api.put("a")
    async with synced(api) as cache, cache.watch("pods") as watch:
        await engine_of(cache).set_sources([kube_source(api, reveal=["x"])])
        api.put("b")
        assert await take(watch, 2) == ["Added a", "Added b"]
        await until(lambda: not cache.list("pods").stale)
    assert len(api.seen("list")) == 1


async def test_a_resource_without_namespaces_survives_a_warm_start(kube_lab, kube_namespace, tmp_path):
    for _ in range(2):
        source = kube_source(kube_lab, "ns", namespaces=["default", kube_namespace])
        async with cachewatch.open_cache(source, state_dir=tmp_path) as cache:
            await cache.ready(timeout=60)
            late = kube_lab.namespace()
            await cache.wait_for(cachewatch.any_of("ns", name=late), timeout=60)


async def test_a_kubeconfig_that_now_names_another_server_is_pointed_out(api):
    source = kube_source(api)
    api.kubeconfig.write_text(api.kubeconfig.read_text().replace(api.url, f"{api.url}/moved"))
    async with cachewatch.open_cache(source) as cache:
        await cache.ready(timeout=60)
        assert "another server" in (feed_of(cache).warning or "")
