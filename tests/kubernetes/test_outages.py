"""Dead links and crashes, with a real server."""

import contextlib
import shutil

import trio

import cachewatch
from cachewatch.reading import engine_of
from cachewatch.testing import FakeJuju
from tests.support.daemon import Daemon
from tests.support.hosts import feed_of, names
from tests.support.kubernetes.watching import config_map, kube_source, listed, open_link, synced, take, until_equal
from tests.support.waiting import until


async def test_a_silent_link_is_found_by_the_deadline(kube_lab, kube_namespace, maps, tmp_path):
    async with (
        open_link(kube_lab, tmp_path) as link,
        synced(link, "cm", namespaces=[kube_namespace], idle_timeout=2) as cache,
    ):
        link.allowance = 0  # so the next attempt hangs in the handshake
        link.silence()
        kube_lab.create(maps, config_map("unseen"))
        await until(lambda: feed_of(cache).restarts >= 2)
        assert "idle_timeout" in feed_of(cache).error
        assert cache.list("cm").stale
        link.allowance = float("inf")
        link.cut()
        await until_equal(cache, "cm", kube_lab, maps)


async def test_a_list_that_stalls_halfway_is_started_again(kube_lab, kube_namespace, maps, tmp_path):
    for number in range(6):
        kube_lab.create(maps, config_map(f"m{number}", "x" * 20_000))
    async with open_link(kube_lab, tmp_path) as link:
        link.allowance = 70_000
        source = kube_source(link, "cm", namespaces=[kube_namespace], idle_timeout=2, page_size=1)
        async with cachewatch.open_cache(source) as cache:
            await until(lambda: feed_of(cache).state == "syncing")
            link.allowance = float("inf")
            assert "idle_timeout" in await until(lambda: feed_of(cache).error)
            await until_equal(cache, "cm", kube_lab, maps)


async def test_what_happens_around_a_crash_is_found_by_the_relist(crash_lab, tmp_path):
    space = crash_lab.namespace()
    maps = f"/api/v1/namespaces/{space}/configmaps"
    for name in ("deleted", "kept", "remade"):
        crash_lab.create(maps, config_map(name))
    async with (
        open_link(crash_lab, tmp_path) as link,
        synced(link, "cm", namespaces=[space]) as cache,
        cache.watch("cm") as watch,
    ):
        await take(watch, 3)
        link.allowance = 0
        link.cut()
        crash_lab.delete(f"{maps}/deleted")
        crash_lab.delete(f"{maps}/remade")
        crash_lab.create(maps, config_map("remade"))
        await crash_lab.aio.restart_api()  # it now answers our version with 200, and then 410
        assert cache.list("cm").stale
        assert names(cache, "cm") == ["deleted", "kept", "remade"]
        link.allowance = float("inf")
        link.cut()
        await until(lambda: feed_of(cache).state == "live")
        assert [each.decode() for each in cache.list("cm")] == listed(crash_lab, maps)
        changes = await take(watch, 3)
        assert [change for change in changes if "remade" in change] == ["Removed remade", "Added remade"]
        assert "Removed deleted" in changes


async def test_a_continue_token_that_expires_starts_the_list_again(crash_lab, monkeypatch, caplog):
    space = crash_lab.namespace()
    maps = f"/api/v1/namespaces/{space}/configmaps"
    for name in "abc":
        crash_lab.create(maps, config_map(name))
    source = kube_source(crash_lab, "cm", namespaces=[space], page_size=1)
    stream = source.shared.client.stream

    @contextlib.asynccontextmanager
    async def expire_the_first_token(*arguments, **options):
        if options.get("params", {}).get("continue"):
            monkeypatch.undo()
            crash_lab.delete(f"{maps}/a")
            crash_lab.compact(crash_lab.get(maps)["metadata"]["resourceVersion"])
            await crash_lab.aio.restart_api()  # or its cache would still serve the pages
        async with stream(*arguments, **options) as response:
            yield response

    monkeypatch.setattr(source.shared.client, "stream", expire_the_first_token)
    async with cachewatch.open_cache(source) as cache:
        await cache.ready()
        assert names(cache, "cm") == ["b", "c"]
    assert "410 Expired" in caplog.text


async def test_watches_that_end_or_break_resume_without_a_relist(kube_lab, kube_namespace, maps, tmp_path):
    async with (
        open_link(kube_lab, tmp_path) as link,
        synced(link, "cm", namespaces=[kube_namespace], idle_timeout=2) as cache,
    ):
        for name in "abc":
            kube_lab.create(maps, config_map(name))
            await until_equal(cache, "cm", kube_lab, maps)
            link.cut()
        contact = feed_of(cache).last_contact
        await until(lambda: (feed_of(cache).last_contact - contact).total_seconds() > 2.5)
        await until_equal(cache, "cm", kube_lab, maps)
        assert engine_of(cache).state.sources["cluster"].counters["sweeps"] == 1


async def test_a_restored_etcd_is_noticed_though_the_watch_would_be_silent(crash_lab):
    space = crash_lab.namespace()
    maps, data = f"/api/v1/namespaces/{space}/configmaps", crash_lab.directory / "etcd-data"
    crash_lab.create(maps, config_map("old"))
    backup = shutil.copytree(data, data.with_name(f"backup-{space}"))
    for number in range(100):
        crash_lab.create(maps, config_map(f"lost-{number}"))
    async with synced(crash_lab, "cm", namespaces=[space]) as cache:
        crash_lab.stop_api()
        crash_lab.stop_etcd()
        shutil.rmtree(data)
        backup.rename(data)
        await until(lambda: feed_of(cache).state != "live")
        await crash_lab.aio.revive()
        await until(lambda: feed_of(cache).state == "live")
        assert names(cache, "cm") == ["old"]


async def test_a_daemon_stays_equal_to_juju_and_kubernetes_through_the_outage_of_each(crash_lab, tmp_path):
    space = crash_lab.namespace()
    maps = f"/api/v1/namespaces/{space}/configmaps"
    for name in "abc":
        crash_lab.create(maps, config_map(name))
    async with FakeJuju("3.6") as fake:
        model = fake.add_model("shop")
        model.add_application("web", units=1)
        (tmp_path / "ca.pem").write_text(fake.ca_cert)
        (tmp_path / "password").write_text(fake.password)
        (config := tmp_path / "config.toml").write_text(f"""
            [sources.prod]
            type = "juju"
            endpoints = ["{fake.endpoints[0]}"]
            ca_cert_file = "ca.pem"
            user = "admin"
            password_file = "password"
            [sources.cluster]
            type = "kubernetes"
            kubeconfig = "{crash_lab.kubeconfig}"
            resources = [{{ name = "configmaps", namespaces = ["{space}"] }}]
        """)
        async with Daemon(config) as daemon:

            def maps_are(expected, stale):
                page = daemon.entities("configmaps")
                return page["stale"] == stale and [item["value"] for item in page["items"]] == expected

            def units_are(count, stale):
                page = daemon.entities("unit", scope="shop")
                return (page["total"], page["stale"]) == (count, stale)

            await daemon.aio.wait_ready()
            before = listed(crash_lab, maps)
            assert maps_are(before, stale=False)

            crash_lab.stop_api(kill=True)
            await daemon.aio.wait_until(lambda: maps_are(before, stale=True))
            model.add_unit("web")
            await daemon.aio.wait_until(lambda: units_are(2, stale=False))
            assert maps_are(before, stale=True)
            await crash_lab.aio.start_api()
            crash_lab.delete(f"{maps}/a")
            crash_lab.patch(f"{maps}/b", {"data": {"value": "2"}})
            await daemon.aio.wait_until(lambda: maps_are(listed(crash_lab, maps), stale=False))
            assert units_are(2, stale=False)

            with fake.faults.outage():
                await daemon.aio.wait_until(lambda: units_are(2, stale=True))
                crash_lab.create(maps, config_map("d"))
                await daemon.aio.wait_until(lambda: maps_are(listed(crash_lab, maps), stale=False))
                model.add_unit("web")
            await daemon.aio.wait_until(lambda: units_are(3, stale=False))


async def test_a_warm_start_resumes_without_a_list_and_is_live_only_once_caught_up(api, tmp_path):
    api.put("a")
    (config := tmp_path / "config.toml").write_text(
        f'[sources.cluster]\ntype = "kubernetes"\nkubeconfig = "{api.kubeconfig}"\nresources = ["pod"]\n'
    )
    async with Daemon(config, "--state-dir", tmp_path / "state") as daemon:
        await daemon.aio.wait_ready()
    api.put("b")
    released = trio.Event()

    async def hold(stream, usual):
        await released.wait()
        await usual()

    api.script["watch", "pods"].append(hold)
    async with Daemon(config, "--state-dir", tmp_path / "state") as daemon:
        await until(lambda: not api.script["watch", "pods"])
        page = await daemon.aio.entities("pods")
        assert (page["total"], page["stale"]) == (1, True)
        released.set()
        await daemon.aio.wait_ready()
        assert (await daemon.aio.entities("pods"))["total"] == 2
    assert len(api.seen("list")) == 1
