"""History of real sources: a restart finds only what happened, however their feeds come and go."""

import base64
import contextlib

import pytest

import cachewatch
from cachewatch._files import file_source
from cachewatch.reading import engine_of
from cachewatch.testing import FakeJuju
from tests.support.history_file import changes, extent, is_live, news, state
from tests.support.juju.fake import source_for
from tests.support.kubernetes.watching import kube_source
from tests.support.served import put, served
from tests.support.waiting import until


@contextlib.asynccontextmanager
async def recording(directory, source, warm=False):
    history = cachewatch.History(directory=directory)
    async with cachewatch.open_cache(source, history=history, state_dir=directory if warm else None) as cache:
        await cache.ready(timeout=60)
        await until(lambda: not engine_of(cache).state.not_live)
        yield cache


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("version", "options"), [("3.6", {}), ("3.6", {"status_interval": "off"}), ("3.6", {"models": ["*"]}), ("4.0", {})]
)
async def test_a_restart_finds_only_what_happened_in_juju(tmp_path, version, options, warm):
    async def run():
        async with recording(tmp_path, source_for(fake, **options), warm) as cache:
            if version == "3.6" and "status_interval" not in options:
                await until(lambda: len(engine_of(cache).state.sources["prod"].readings) == len(fake.models))

    async with FakeJuju(version) as fake:
        for model in (shop := fake.add_model("shop"), old := fake.add_model("old")):
            model.add_application("web", config={"password": "hunter2"}, units=2)
            model.set_status("web", "active")
        shop.set_leader("web/0")
        await run()
        before = len(changes(tmp_path))
        await run()
        assert changes(tmp_path)[before:] == []
        stopped = extent(tmp_path)[1]
        shop.remove("unit", "web/1")
        fake.remove_model(old)
        await run()
    found = changes(tmp_path)[before:]
    gone = {(change.scope, change.name) for change in found if change.type == "removed" and change.kind == "unit"}
    assert gone == {(shop.uuid, "web/1"), (old.uuid, "web/0"), (old.uuid, "web/1")}
    assert {change.after for change in found if change.type != "updated"} == {stopped}
    assert "forgotten" not in {change.type for change in found}
    assert "hunter2" not in repr(changes(tmp_path))


@pytest.mark.parametrize("warm", [False, True])
async def test_a_replica_keeps_history(tmp_path, warm):
    async with served([put("a"), put("b")]) as primary:
        async with recording(tmp_path, cachewatch.UpstreamSource(primary.url), warm) as replica:
            await primary.source.push([put("c")])
            await until(lambda: replica.get("item", "c", scope="top"))
            await primary.source.fail("the shelf fell")
            await until(lambda: replica.list("item").stale)
            outage = engine_of(replica).history.now()
            await primary.source.snapshot([put("a"), put("b"), put("c")])
            await until(lambda: not replica.list("item").stale)
        assert not is_live(tmp_path, outage)
        stopped = extent(tmp_path)[1]
        await primary.source.push([cachewatch.Remove("item", "a", "top")])
        await until(lambda: not primary.cache.get("item", "a", scope="top"))
        async with recording(tmp_path, cachewatch.UpstreamSource(primary.url), warm):
            pass
    assert news(tmp_path) == [("added", "c"), ("removed", "a")]
    assert [change.after for change in changes(tmp_path)[-2:]] == [None, stopped]
    assert is_live(tmp_path, extent(tmp_path)[1])
    assert state(tmp_path, extent(tmp_path)[1], "item").keys() == {"b", "c"}


@pytest.mark.parametrize("version", ["3.6", "4.0"])
async def test_a_replica_of_juju_records_all_that_it_holds(tmp_path, version):
    async with FakeJuju(version) as fake:
        fake.add_model("shop").add_application("web", units=2)
        async with served([], others=[source_for(fake)]) as primary:
            await until(lambda: primary.cache.readiness().ready and not engine_of(primary.cache).state.not_live)
            async with recording(tmp_path, cachewatch.UpstreamSource(primary.url)) as replica:
                held = {key[1:] for kind in ("controller", "model", "unit") for key, _ in replica.items(kind)}
    assert {kind for kind, _, _ in held} == {"controller", "model", "unit"}
    assert held <= {(change.kind, change.scope, change.name) for change in changes(tmp_path)}


async def test_a_list_after_a_watch_finds_only_what_happened_in_kubernetes(tmp_path, kube_lab, kube_namespace):
    def run():
        return recording(tmp_path, kube_source(kube_lab, "secrets", namespaces=[kube_namespace]))

    def create(name):
        kube_lab.create(secrets, {"metadata": {"name": name}, "stringData": {"password": "hunter2", "user": "root"}})

    secrets = f"/api/v1/namespaces/{kube_namespace}/secrets"
    async with run() as cache:
        for name in ("same", "edited", "replaced", "deleted"):
            create(name)
        await until(lambda: len(cache.list("secrets")) == 4)
    kube_lab.patch(f"{secrets}/edited", {"stringData": {"password": "hunter3"}})
    kube_lab.delete(f"{secrets}/deleted")
    kube_lab.delete(f"{secrets}/replaced")
    create("replaced")
    async with run():
        pass
    expected = [("added", "replaced"), ("removed", "deleted"), ("removed", "replaced"), ("updated", "edited")]
    assert sorted(news(tmp_path)[4:]) == expected
    old, new = (change.fingerprints for change in changes(tmp_path) if change.name == "edited")
    assert [name for name in old if old[name] != new[name]] == ["password"]
    assert base64.b64encode(b"hunter").decode() not in repr(changes(tmp_path))


async def test_a_namespace_of_a_saved_file_has_a_history(tmp_path):
    (path := tmp_path / "pod.yaml").write_text("apiVersion: v1\nkind: Pod\nmetadata: {name: web, namespace: shop}")
    async with recording(tmp_path, file_source(path, "saved")) as cache:
        assert [change.key.name for change in cache.history("pods", scope="shop")] == ["web"]
        assert cache.history("pods").narrowed == cache.list("pods").narrowed == ("saved has pods only in shop",)
