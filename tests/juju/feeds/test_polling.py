"""Polling, the status read beside watchers, and polling through the `juju` command."""

import os
from datetime import UTC, datetime, timedelta

import attrs
import pytest
import trio

import cachewatch
from cachewatch import ConfigError, juju
from cachewatch.juju._kinds import STATUS_KINDS
from cachewatch.testing import FakeJuju
from tests.support.hosts import drain, names, story
from tests.support.juju.cache import feeds, synced
from tests.support.juju.fake import source_for
from tests.support.waiting import until


def shop(fake, name="shop"):
    model = fake.add_model(name)
    model.add_application("web", units=2)
    return model


async def more_reads(fake, count=6):
    await fake.wait_for_calls("FullStatus", fake.calls["FullStatus"] + count)


def history(fake):
    """Yields between steps."""
    model, cluster, doomed = shop(fake), fake.add_model("cluster", type="caas"), shop(fake, "doomed")
    model.add_application("db", charm="postgresql", exposed=True, workload_version="14")
    model.add_unit("db", machine=model.add_machine(host="0"), ports=["5432/tcp", "1-3/udp", "icmp"])
    model.add_application("ntp", subordinate=True)
    yield
    model.add_relation("ntp:juju-info", "web:juju-info")
    model.add_unit("ntp", principal="web/0"), model.add_unit("ntp", principal="web/1")
    model.add_relation("web:db", "db:database"), model.add_relation("db:peers")
    model.add("offer", "db", application_name="db", charm_name="postgresql")
    model.add("remote-application", "far")
    cluster.add_application("api", units=3)
    yield
    model.fail_hook("db/0"), model.set_status("db", "blocked", "needs a disk"), model.set_leader("web/1")
    model.update("application", "web", charm_url="ch:amd64/web-2")
    model.update("unit", "web/0", charm_url="ch:amd64/web-2", life="dying")
    cluster.remove("unit", "api/0")
    yield
    model.set_lost("1"), model.set_lost("web/1")
    model.remove("relation", "db:peers"), fake.remove_model(doomed)
    yield


def differences(one, other, path):
    """Where two values differ, in what both know."""
    if attrs.has(type(one)) and other is not None:
        for field in attrs.fields(type(one)):
            yield from differences(getattr(one, field.name), getattr(other, field.name), f"{path}.{field.name}")
    elif isinstance(one, tuple) and isinstance(other, tuple) and len(one) == len(other):
        for left, right in zip(one, other, strict=True):
            yield from differences(left, right, path)
    elif one is not None and other is not None and one != other:
        yield path, one, other


async def play(version):
    now = datetime(2025, 6, 1, tzinfo=UTC)
    async with FakeJuju(version, clock=lambda: now) as fake, synced(fake, status_interval=0.02) as cache:
        for _ in history(fake):
            now += timedelta(minutes=1)
            await until(lambda: len(cache.list(juju.Model)) == len(fake.models))
        await until(lambda: cache.list(juju.Unit, name="web/1", scope="shop", where="agent_status.current=lost"))
        await until(lambda: cache.list(juju.Unit, name="api/1", where="leader=true"))
        await until(lambda: cache.get(juju.Unit, "api/0") is None and cache.get(juju.Relation, "db:peers") is None)
        await until(lambda: all(unit.leader is not None for unit in cache.list(juju.Unit)))
        return {key[1:]: value for kind in STATUS_KINDS for key, value in cache.items(kind)}


async def test_one_history_watched_on_3_6_and_polled_on_4_0_ends_the_same():
    watched, polled = await play("3.6"), await play("4.0")
    assert watched.keys() == polled.keys()
    assert {key[0] for key in watched} == STATUS_KINDS
    for key, value in watched.items():
        found = [each for each in differences(value, polled[key], key[2]) if each[1] != "3.6.8"]
        found = [each for each in found if not all(str(side).startswith("agent lost, see") for side in each[1:])]
        # Juju 4 words a lost agent differently, and all take an application's status from any tied unit.
        assert [each for each in found if key[0] != "application" or each[0] != f"{key[2]}.status.since"] == []


async def test_juju_4_is_polled_and_gives_the_same_events():
    async with FakeJuju("4.0") as fake:
        model = shop(fake)
        async with synced(fake) as cache, cache.watch(juju.Unit) as watch:
            await drain(watch)
            model.set_status("web/0", "blocked"), model.remove("unit", "web/1"), model.add_unit("web")
            await until(lambda: names(cache, juju.Unit) == ["web/0", "web/2"])
            assert story(await drain(watch)) == ["Updated web/0", "Added web/2", "Removed web/1"]
            application = cache.get(juju.Application, "web")
            assert (application.config, application.charm_channel) == ({}, "latest/stable")
            fake.remove_model(model), shop(fake, "new")
            await until(lambda: sorted(names(cache, juju.Model)) == ["controller", "new"])


async def test_asking_to_watch_juju_4_is_refused_by_name():
    async with FakeJuju("4.0") as fake, cachewatch.open_cache(source_for(fake, mode="watch")) as cache:
        assert "Juju 4.0.1 has no watchers" in await until(lambda: feeds(cache)["controller"].error)


async def test_an_idle_model_makes_no_changes_whatever_its_timestamps():
    async with FakeJuju("3.6") as fake:
        model = shop(fake)
        async with synced(fake, mode="poll", models=["shop"], config_interval="1h") as cache:
            revision, logins = cache.revision, fake.calls["Login"]
            model.set_status("web/0", "active"), model.set_agent_status("0", "started")
            await more_reads(fake, 3)
            assert fake.calls["Login"] == logins
            fake.faults.drop_connections()
            await more_reads(fake, 3)
            assert cache.revision == revision


@pytest.mark.parametrize("fault", ["fail", "stall"])
async def test_one_failing_model_is_stale_alone(fault):
    async with FakeJuju("4.0") as fake:
        broken, healthy = shop(fake), shop(fake, "healthy")
        async with synced(fake, idle_timeout=1, poll_concurrency=2) as cache:
            arguments = ("FullStatus", "boom") if fault == "fail" else ("FullStatus",)
            with getattr(fake.faults, fault)(*arguments, model=broken):
                await until(lambda: feeds(cache)["admin/shop"].error)
                name = healthy.add_unit("web")
                await cache.wait_for(lambda reader: reader.get(juju.Unit, name, scope="healthy"), timeout=60)
                assert cache.list(juju.Unit, scope="shop").stale
                assert len(cache.list(juju.Unit, scope="shop")) == 2
                assert cache.readiness()
            await until(lambda: not cache.list(juju.Unit).stale)


async def test_no_more_models_are_read_at_once_than_allowed():
    async with FakeJuju("4.0") as fake:
        for number in range(10):
            shop(fake, f"m{number}")
        async with cachewatch.open_cache(source_for(fake, poll_concurrency=3, poll_interval=0.02)) as cache:
            with fake.faults.stall("FullStatus") as stall:
                await stall.wait_for_hits(3)
                await fake.wait_for_calls("AllModels", fake.calls["AllModels"] + 5)
                assert stall.hits == 3
            await until(lambda: len(cache.list(juju.Unit)) == 20)


async def test_an_upgrade_to_juju_4_switches_to_polling_and_deletes_nothing():
    async with FakeJuju("3.6") as fake:
        model = shop(fake)
        model.add("annotation", "unit-web-0")
        async with synced(fake, status_interval=60) as cache, cache.watch() as watch:
            await drain(watch)
            with fake.faults.outage():
                fake.upgrade("4.0"), model.remove("unit", "web/1")
            while "admin/shop" not in feeds(cache) or cache.list(juju.Unit).stale or cache.list(juju.Charm):
                assert cache.get(juju.Unit, "web/0")
                await trio.lowlevel.checkpoint()
            told = [line for line in story(await drain(watch)) if not line.startswith("Updated")]
            assert sorted(told) == ["Forgotten ch:amd64/web-1", "Forgotten unit-web-0", "Removed web/1"]
            await until(lambda: cache.get(juju.Application, "web").config == {})


async def test_a_watched_source_learns_of_leaders_and_silent_agents():
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake, status_interval=0.02) as cache:
            await until(lambda: [unit.leader for unit in cache.list(juju.Unit)] == [True, False])
            before = cache.list(juju.Unit)[1], cache.list(juju.Machine)[1]
            model.set_lost("web/1"), model.set_lost("1")
            silent = ["agent_status.current=lost", "workload_status.current=unknown"]
            await cache.wait_for(lambda reader: reader.list(juju.Unit, where=silent), timeout=60)
            assert cache.get(juju.Machine, "1").agent_status.current == "down"
            model.set_lost("web/1", False), model.set_lost("1", False)
            await until(lambda: (cache.list(juju.Unit)[1], cache.list(juju.Machine)[1]) == before)


async def test_what_status_told_outlasts_deltas_and_resyncs_until_the_agent_speaks():
    async with FakeJuju() as fake:
        model = shop(fake)
        model.set_lost("web/0"), model.set_lost("0")
        async with synced(fake, status_interval="1h") as cache:
            await until(lambda: cache.get(juju.Unit, "web/0").leader)
            model.update("unit", "web/0", public_address="192.0.2.1"), model.update("machine", "0", has_vote=True)
            await until(lambda: cache.get(juju.Machine, "0").has_vote)
            fake.faults.stop_watchers()
            await fake.wait_for_calls("WatchAllModels", 2)
            await fake.wait_for_watchers()
            unit = cache.get(juju.Unit, "web/0")
            assert (unit.public_address, unit.leader, unit.agent_status.current) == ("192.0.2.1", True, "lost")
            assert cache.get(juju.Machine, "0").agent_status.current == "down"
            model.set_agent_status("web/0", "executing"), model.set_agent_status("0", "started")
            await until(lambda: cache.get(juju.Machine, "0").agent_status.current == "started")
            unit = cache.get(juju.Unit, "web/0")
            assert (unit.agent_status.current, unit.workload_status.current) == ("executing", "active")


async def test_a_status_never_covers_a_newer_delta():
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake, status_interval=0.02) as cache:
            newer = {"agent-status": {"current": "executing", "since": "2100-01-01T00:00:00Z"}}
            deltas = [
                [kind, "change", model.get(kind, name) | newer] for kind, name in [("unit", "web/0"), ("machine", "0")]
            ]
            fake.faults.send_deltas(*deltas)
            await until(lambda: cache.get(juju.Machine, "0").agent_status.current == "executing")
            model.set_lost("web/0"), model.set_lost("0"), model.set_lost("web/1")
            await until(lambda: cache.get(juju.Unit, "web/1").agent_status.current == "lost")
            assert cache.get(juju.Unit, "web/0").agent_status.current == "executing"
            assert cache.get(juju.Machine, "0").agent_status.current == "executing"


async def test_failing_to_read_status_is_reported_and_makes_nothing_stale():
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake, status_interval=0.02) as cache:
            with fake.faults.fail("FullStatus", "boom", model=model):
                assert "admin/shop (FullStatus: boom)" in await until(lambda: feeds(cache)["status"].warning)
                assert cache.list(juju.Unit, fresh=True)
            await until(lambda: not feeds(cache)["status"].warning)


def through_command(fake, directory, **settings):
    fake.write_client_files(directory, password=False)
    settings = {"juju_binary": fake.write_command(directory), "poll_interval": 0.1} | settings
    return juju.Source.from_client_files(fake.name, juju_data=directory, models=["shop"], **settings)


def script(directory, body):
    path = directory / "other-juju"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


async def test_without_a_stored_password_the_command_is_used_and_an_expired_login_is_named(tmp_path, caplog):
    async with FakeJuju() as fake:
        model = shop(fake)
        async with cachewatch.open_cache(through_command(fake, tmp_path)) as cache:
            await until(lambda: len(cache.list(juju.Unit, scope=model.uuid)) == 2)
            assert "polled with the juju command" in caplog.text
            assert cache.get(juju.Model, "shop", scope="admin/shop").life == "alive"
            model.remove("unit", "web/0")
            await until(lambda: names(cache, juju.Unit) == ["web/1"])
            fake.faults.expire_logins()
            assert "run `juju login -c fake`" in await until(lambda: feeds(cache)["admin/shop"].error)
            assert names(cache, juju.Unit) == ["web/1"]


async def test_a_model_that_the_command_fails_to_list_is_not_taken_for_deleted(tmp_path):
    async with FakeJuju() as fake:
        model, failing = shop(fake), tmp_path / "failing"
        partial = f"""echo >> {failing}; echo 'cannot get details' >&2; echo '{{"models": []}}'; exit"""
        real = fake.write_command(tmp_path)
        binary = script(tmp_path, f'if [ $1 = models -a -e {failing} ]; then {partial}; fi; exec {real} "$@"')

        def opened():
            source = through_command(fake, tmp_path, juju_binary=binary)
            return cachewatch.open_cache(source, state_dir=tmp_path / "state")

        async def is_kept(cache):
            failing.write_text("")
            await until(lambda: len(failing.read_text()) >= 2)
            return len(names(cache, juju.Unit)) == 2 and "cannot get details" in feeds(cache)["controller"].warning

        async with opened() as cache:
            await until(lambda: len(cache.list(juju.Unit, scope=model.uuid)) == 2)
            assert await is_kept(cache)
        async with opened() as cache:
            assert await is_kept(cache)
            fake.remove_model(model)
            await until(lambda: names(cache, juju.Unit) == [])


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("echo ERROR no route >&2; exit 1", "`juju models` failed: ERROR no route"),
        ("echo hello", "not as expected"),
        ("echo {}", "not as expected"),
        ("exec yes", "raise max_message_size"),
    ],
)
async def test_a_command_that_misbehaves_is_reported(tmp_path, body, problem):
    async with FakeJuju() as fake:
        source = through_command(fake, tmp_path, juju_binary=script(tmp_path, body), max_message_size=1000)
        async with cachewatch.open_cache(source) as cache:
            assert problem in await until(lambda: feeds(cache)["controller"].error)


@pytest.mark.parametrize(
    ("said", "reported"),
    [
        ("Model shop has been migrated to another controller. Run juju login HOST", "migrated to another controller"),
        ("model shop has been removed from the controller, run juju models", "removed from the controller"),
        ("invalid entity name or password (unauthorized access)", "our access was revoked, or"),
    ],
)
async def test_a_model_that_turns_the_command_away_is_not_taken_for_a_logout(tmp_path, said, reported):
    async with FakeJuju() as fake:
        shop(fake)
        body = f'[ $1 = status ] && echo "ERROR {said}" >&2 && exit 1; exec {fake.write_command(tmp_path)} "$@"'
        async with cachewatch.open_cache(through_command(fake, tmp_path, juju_binary=script(tmp_path, body))) as cache:
            assert reported in await until(lambda: getattr(feeds(cache).get("admin/shop"), "error", None))


async def test_a_command_that_hangs_is_ended_at_the_time_limit(tmp_path):
    async with FakeJuju() as fake:
        binary = script(tmp_path, f"echo $$ >> {tmp_path}/pids; exec sleep 1000")
        async with cachewatch.open_cache(
            through_command(fake, tmp_path, juju_binary=binary, idle_timeout=0.3)
        ) as cache:
            await until(lambda: "took more than 300ms" in (feeds(cache)["controller"].error or ""))
            await until((tmp_path / "pids").exists)
    for pid in (tmp_path / "pids").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.getpgid(int(pid))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"via": "api"}, "stored no password"),
        ({"juju_binary": "/no/such/juju"}, "was not found; install it, or set password_file"),
        ({"via": "cli", "user": "bob"}, "user .* does not apply"),
        ({"via": "cli", "mode": "watch"}, "mode .* does not apply"),
    ],
)
async def test_settings_that_leave_no_way_in_are_refused(tmp_path, settings, problem):
    async with FakeJuju() as fake:
        with pytest.raises(ConfigError, match=problem):
            through_command(fake, tmp_path, **settings)


@pytest.mark.parametrize("mode", ["poll", "watch"])
async def test_a_fleet_of_failing_models_does_not_hammer_the_controller(mode):
    async with FakeJuju("3.6") as fake:
        for number in range(24):
            fake.add_model(f"m{number}")
        async with synced(fake, mode=mode, models=["*"], poll_interval=1) as cache:
            began = trio.current_time()
            with fake.faults.outage():
                await until(lambda: feeds(cache)["controller"].restarts >= 10)
                retries = sum(feed.restarts for name, feed in feeds(cache).items() if name != "controller")
                assert retries <= 35 + 50 * (trio.current_time() - began)
