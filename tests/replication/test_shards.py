"""Shards of a source, and the replica that puts them together."""

import contextlib
import json

import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.cache import Shard, parse_shard
from cachewatch.cli._errors import ExitCode
from cachewatch.reading import engine_of
from cachewatch.server import open_server
from cachewatch.testing import FakeJuju
from tests.support.daemon import Daemon, fetch_async, free_ports, run_cli
from tests.support.juju.fake import source_for
from tests.support.kubernetes.watching import config_map, kube_source
from tests.support.waiting import until

MODELS = [f"m{number}" for number in range(9)]
QUICK = {"status_interval": "off", "poll_interval": 0.05, "watch_interval": 0}


def share(number, of):
    return [name for name in MODELS if Shard(number, of).takes(name)]


def names(cache, **filters):
    return sorted(model.name for model in cache.list(juju.Model, **filters) if model.name in MODELS)


async def whole(cache, kind=juju.Model):
    def is_whole():
        with contextlib.suppress(cachewatch.NotReady, cachewatch.Stale):
            return not cache.list(kind, fresh=True).incomplete

    await until(is_whole, cache.health)


async def never(cache, condition):
    with pytest.raises(cachewatch.WaitTimeout):
        await cache.wait_for(condition, timeout=0.05)


@pytest.fixture
async def fake():
    async with FakeJuju() as controller:
        for name in MODELS:
            controller.add_model(name).add_application("web", units=1)
        yield controller


@contextlib.asynccontextmanager
async def serving(source, port=0, **options):
    async with (
        cachewatch.open_cache(source, **options) as cache,
        open_server(cache, listen=f"127.0.0.1:{port}") as server,
    ):
        yield cache, server.url


def shard_of(fake, shard, port=0):
    return serving(source_for(fake, shard=shard, **QUICK), port)


def over(*urls):
    return cachewatch.UpstreamSource(shards=urls, restart_max=0.05)


def shards_in(cache):
    return {feed.coverage.shard for feed in engine_of(cache).state.feeds()}


def departures(cache):
    seen = set()
    engine_of(cache).state.observers[lambda changes: seen.update(type(each).__name__ for each in changes)] = None
    return seen


def test_the_hash_is_fixed_even_and_moves_only_what_a_new_shard_takes():
    def owner(name, of):
        [number] = [number for number in range(1, of + 1) if Shard(number, of).takes(name)]
        return number

    assert [owner(name, 4) for name in ("", "default", "kube-system", "shop", "admin/shop")] == [1, 4, 3, 3, 3]
    moves = [(owner(f"team-{n}", 4), owner(f"team-{n}", 5)) for n in range(1000)]
    assert all(after in (before, 5) for before, after in moves)
    assert all(160 < sum(after == number for _, after in moves) < 240 for number in range(1, 6))


@pytest.mark.parametrize("shard", ["0/4", "5/4", "2", "1/999", "", 0.5])
def test_a_bad_shard_is_refused(shard):
    with pytest.raises(cachewatch.ConfigError, match='expected a share such as "2/4"'):
        juju.Source("prod", endpoints=["127.0.0.1:1"], user="admin", password="x", shard=shard)


async def test_a_shard_watches_only_its_share_and_refuses_the_rest(fake):
    async with shard_of(fake, "2/3") as (cache, _):
        await whole(cache)
        assert names(cache) == share(2, 3)
        assert not fake.calls["WatchAllModels"]
        assert cache.list(juju.Unit).narrowed == ("only shard 2/3 of prod is here",)
        assert not cache.list(juju.Unit, scope=share(2, 3)[0]).narrowed
        assert not cache.list(juju.Controller)
        for scope in (share(1, 3)[0], fake.model(share(1, 3)[0]).uuid):
            with pytest.raises(cachewatch.BadQuery, match="only shard 2/3"):
                cache.list(juju.Unit, scope=scope)
        with pytest.raises(cachewatch.BadQuery, match="the first shard holds controller"):
            await cache.wait_for(lambda now: not now.list(juju.Controller), timeout=5)


async def test_a_shard_that_is_not_configured_is_named_all_down_a_chain(fake):
    async with (
        shard_of(fake, "1/3") as (_, one),
        shard_of(fake, "3/3") as (_, three),
        serving(over(one, three)) as (replica, url),
        cachewatch.open_cache(cachewatch.UpstreamSource(url)) as further,
    ):
        for cache in (replica, further):
            await cache.ready(timeout=60)
            await until(lambda cache=cache: cache.list(juju.Unit).incomplete == ("prod/(shard 2/3)",), cache.health)
            assert names(cache) == sorted(share(1, 3) + share(3, 3))
            assert not cache.list(juju.Unit).stale
            await cache.wait_for(lambda now: now.list(juju.Unit, scope=share(3, 3)[0]), timeout=30)
            await never(cache, lambda now: not now.list(juju.Unit, where="name=db/0"))
            await never(cache, juju.settled(share(2, 3)[0], quiet_for=0))
            with pytest.raises(cachewatch.NotReady, match="shard 2/3"):
                cache.list(juju.Unit, scope=share(2, 3)[0])
        for question in (["gone", "unit", "db/0"], ["all", "units", "--for", "application=web"]):
            result = await trio.to_thread.run_sync(run_cli, "wait", *question, "--server", url, "--timeout", "1s")
            assert result.returncode == ExitCode.TIMED_OUT, result.stderr
            assert "shard 2/3" in result.stderr
        assert "prod/(shard 2/3)" in (await fetch_async(url, "/v1/summaries")).text


@pytest.mark.parametrize(("other", "why"), [("1/2", "overlap"), ("2/3", "disagree"), (None, "not a shard")])
async def test_shards_that_do_not_fit_are_refused(fake, other, why):
    [port] = free_ports(1)
    async with shard_of(fake, "1/2") as (_, one), serving(over(one, f"http://127.0.0.1:{port}")) as (replica, _):
        await replica.ready(timeout=60)
        async with shard_of(fake, other, port):
            await until(lambda: why in "".join(replica.readiness().lines), replica.health)
            await until(lambda: replica.list(juju.Model).incomplete == ("prod/(shard 2/2)",), replica.health)
            assert names(replica) == share(1, 2)


async def test_resharding_removes_nothing(fake):
    ports = free_ports(3)
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    async with (
        serving(over(*urls)) as (replica, url),
        cachewatch.open_cache(cachewatch.UpstreamSource(url, restart_max=0.05)) as further,
        cachewatch.open_cache(cachewatch.UpstreamSource(urls[0], restart_max=0.05)) as of_first,
    ):
        seen = [departures(cache) for cache in (replica, further, of_first)]
        for count in (2, 3):
            async with contextlib.AsyncExitStack() as stack:
                for number in range(1, count + 1):
                    await stack.enter_async_context(shard_of(fake, f"{number}/{count}", ports[number - 1]))
                for cache, expected in ((replica, MODELS), (further, MODELS), (of_first, share(1, count))):
                    await until(lambda cache=cache, count=count: Shard(1, count) in shards_in(cache))
                    await whole(cache)
                    assert names(cache) == expected
    assert all("Forgotten" in each and "Removed" not in each for each in seen)


async def test_shards_and_replica_are_reloaded_with_another_count(fake):
    async with (
        serving(source_for(fake, **QUICK)) as (first, one),
        shard_of(fake, "2/2") as (second, two),
        shard_of(fake, "3/3") as (_, three),
        serving(cachewatch.UpstreamSource(one)) as (replica, url),
        cachewatch.open_cache(cachewatch.UpstreamSource(url)) as further,
    ):
        seen = [departures(cache) for cache in (first, second, replica, further)]
        for shards, source in (
            (["1/2", "2/2"], over(one, two)),
            (["1/3", "2/3"], over(three, two, one)),
            ([None, None], cachewatch.UpstreamSource(one)),
        ):
            await whole(further)
            for cache, shard in zip((first, second), shards, strict=True):
                await engine_of(cache).set_sources([source_for(fake, shard=shard, **QUICK)])
            await engine_of(replica).set_sources([source])
            for cache in (replica, further):
                await until(lambda cache=cache, shards=shards: parse_shard(shards[1]) in shards_in(cache), cache.health)
                await whole(cache)
                await until(lambda cache=cache: names(cache) == MODELS, cache.health)
    assert not any("Removed" in each for each in seen)


async def test_a_wait_has_the_right_shard_read_status(fake):
    # On a loaded machine readings are slow, and the usual share would put the next off for longer than we wait.
    async with (
        serving(source_for(fake, shard="1/2", poll_share=100)) as (_, one),
        serving(source_for(fake, shard="2/2", poll_share=100)) as (_, two),
        cachewatch.open_cache(over(one, two)) as replica,
    ):
        await replica.wait_for(lambda now: not now.list(juju.Unit, where="agent_status.current=lost"), timeout=30)
        assert len(engine_of(replica).state.sources["prod"].readings) >= len(MODELS)


async def test_one_of_three_processes_is_killed(fake, tmp_path):
    ports = free_ports(3)
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    (tmp_path / "ca.pem").write_text(fake.ca_cert)
    (tmp_path / "password").write_text(fake.password)
    (config := tmp_path / "shard.toml").write_text(
        f'[sources.prod]\ntype = "juju"\nendpoints = {json.dumps(fake.endpoints)}\nuser = "admin"\n'
        'ca_cert_file = "ca.pem"\npassword_file = "password"\nstatus_interval = "off"\nshard_env = "SHARD"\n'
    )

    def daemon(number):
        return Daemon(config, listen=f"127.0.0.1:{ports[number - 1]}", env={"SHARD": f"{number}/3"})

    lost, spared = share(2, 3)[0], share(3, 3)[0]
    async with daemon(1), daemon(2) as victim, daemon(3):
        async with (
            serving(over(*urls), state_dir=tmp_path / "state") as (replica, url),
            cachewatch.open_cache(cachewatch.UpstreamSource(url)) as further,
        ):
            for cache in (replica, further):
                await whole(cache)
                assert names(cache, source="prod") == MODELS
                assert len(cache.list(juju.Controller)) == 1
                assert not cache.list(juju.Unit).narrowed
            await trio.to_thread.run_sync(victim.kill)
            fake.remove_model(fake.model(lost))
            fake.model(spared).add_application("db", units=1)
            for cache in (replica, further):
                await until(lambda cache=cache: cache.list(juju.Unit, scope=lost).stale)
                await cache.wait_for(lambda now: now.get(juju.Unit, "db/0", scope=spared), timeout=30)
                await never(cache, lambda now: now.list(juju.Unit))
                assert not cache.list(juju.Unit, scope=spared).stale
                assert cache.readiness().ready

        async with cachewatch.open_cache(over(*urls), state_dir=tmp_path / "state") as replica:
            assert names(replica) == MODELS
            await replica.wait_for(lambda now: now.list(juju.Unit, scope=spared), timeout=30)
            assert replica.list(juju.Unit, scope=lost).stale
            seen = departures(replica)
            async with daemon(2):
                await whole(replica)
                assert names(replica) == [name for name in MODELS if name != lost]
            assert seen - {"Updated"} == {"Removed"}  # a restart changes the fingerprints of secrets


async def test_namespaces_are_shared_out_and_what_has_none_is_held_once(kube_lab, kube_namespace):
    await kube_lab.aio.create(f"/api/v1/namespaces/{kube_namespace}/configmaps", config_map("settings"))
    async with (
        serving(kube_source(kube_lab, "configmaps", "namespaces", shard="1/2")) as (first, one),
        serving(kube_source(kube_lab, "configmaps", "namespaces", shard="2/2")) as (second, two),
        cachewatch.open_cache(over(one, two)) as replica,
    ):
        await replica.wait_for(lambda now: now.get("configmaps", "settings", scope=kube_namespace), timeout=30)
        await replica.wait_for(lambda now: now.get("namespaces", kube_namespace), timeout=30)
        await second.ready(timeout=60)
        assert all(feed.scope or feed.discovers for feed in engine_of(second).state.feeds())
        assert not replica.list("configmaps").narrowed
        assert not replica.list("configmaps", scope="no-such-namespace")
        other = second if Shard(1, 2).takes(kube_namespace) else first
        with pytest.raises(cachewatch.BadQuery, match="only shard"):
            other.list("configmaps", scope=kube_namespace)
        with pytest.raises(cachewatch.BadQuery, match="the first shard holds namespaces"):
            await second.wait_for(lambda now: not now.list("namespaces"), timeout=30)

        [port] = free_ports(1)
        async with cachewatch.open_cache(over(f"http://127.0.0.1:{port}", two)) as without_first:
            await without_first.ready(timeout=60)
            assert "cluster/(shard 1/2)" in without_first.list("namespaces").incomplete
            await never(without_first, lambda now: not now.list("namespaces"))
