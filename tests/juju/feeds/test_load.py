"""What a source asks of a controller, on virtual time."""

import contextlib
import itertools

import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.juju.api import Connection
from cachewatch.testing import FakeJuju
from cachewatch.testing._controller import dial_in_memory
from tests.support.juju.cache import feeds
from tests.support.juju.fake import source_for
from tests.support.juju.idle_day import add_tied_models, is_undisturbed, stay_idle

RARELY = {"config_interval": "12h", "status_interval": "6h"}


@contextlib.asynccontextmanager
async def following(fake, **options):
    dial_in_memory(fake)
    async with cachewatch.open_cache(source_for(fake, **options)) as cache:
        await trio.sleep(60)
        yield cache


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.6", "4.0"])
async def test_an_idle_hour_at_the_defaults_changes_nothing(autojump_clock, version):
    await stay_idle(version, 3, hours=1)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "interval"), [(100, 1200), (4, 60)], ids=["many models", "many polls"])
async def test_an_idle_day_of_polls_changes_nothing(autojump_clock, monkeypatch, count, interval):
    # Ping frames between polls would take most of the test's time.
    monkeypatch.setattr("cachewatch.juju.api._rpc._MAX_PING_INTERVAL", 1500)
    await stay_idle("4.0", count, poll_interval=interval, idle_timeout=4500, **RARELY)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "patterns"), [(100, None), (5, ["*"])], ids=["one watcher", "a watcher each"])
async def test_an_idle_day_of_watching_changes_nothing(autojump_clock, count, patterns):
    await stay_idle("3.6", count, poll_interval=60, models=patterns, **RARELY)


@pytest.mark.slow
async def test_polled_logins_are_renewed_in_turn_and_send_no_pings(autojump_clock):
    async with FakeJuju("4.0") as fake:
        add_tied_models(fake, 4)
        async with following(fake, config_interval="9000h") as cache:
            revision, logins = cache.revision, []
            for _ in range(500):
                await trio.sleep(5)
                logins.append(fake.calls["Login"])
            assert (cache.revision, fake.connections) == (revision, 6)
            assert is_undisturbed(cache)
    assert logins[-1] - logins[0] == 6
    assert len(set(logins)) > 4
    assert (fake.calls["Ping"], fake.calls["ControllerConfig"]) == (0, 1)


@pytest.mark.slow
async def test_an_old_login_serves_while_renewals_fail_but_not_past_500_calls(autojump_clock):
    async with FakeJuju("4.0") as fake, following(fake, config_interval="9000h") as cache:
        fake.faults.stall("Login")
        while max(fake.calls_by_connection) < 470:
            assert is_undisturbed(cache)
            await trio.sleep(5)
        await trio.sleep(600)
        assert "live" not in {feed.state for feed in feeds(cache).values()}
        assert max(fake.calls_by_connection) <= 500


async def test_a_controller_that_answers_only_frames_is_found_out(autojump_clock):
    async with FakeJuju() as fake, following(fake) as cache:
        fake.faults.stall("Ping")
        await trio.sleep(400)
        assert feeds(cache)["models"].restarts


async def test_it_shows_when_every_call_hangs_though_frames_are_answered(autojump_clock):
    async with FakeJuju() as fake, following(fake) as cache:
        for method in ("Login", "Ping", "AllModels", "ControllerConfig", "ModelInfo"):
            fake.faults.stall(method)
        await trio.sleep(60 + 90)  # until the next listing, and idle_timeout
        assert feeds(cache)["controller"].state != "live"
        await trio.sleep(150)
        assert cache.list(juju.Model).stale


async def test_next_is_paced_but_a_lone_change_is_not(autojump_clock):
    async with FakeJuju() as fake:
        model = add_tied_models(fake, 1)
        async with following(fake, status_interval="off") as cache:
            before = fake.calls["Next"]
            for number in range(1000):
                model.set_status("web/0", "active", str(number))
                await trio.sleep(0.01)
            assert 45 <= fake.calls["Next"] - before <= 51
            await trio.sleep(1)
            model.set_status("web/0", "blocked")
            await trio.sleep(0.001)
            assert cache.get(juju.Unit, "web/0").workload_status.current == "blocked"


@pytest.mark.parametrize("slow_models", [1, 6])
@pytest.mark.slow
async def test_slow_models_share_the_budget_and_hold_up_no_other(autojump_clock, monkeypatch, slow_models):
    readings, call = [], Connection.call

    async def slow_call(self, facade, method, *arguments):
        reply = await call(self, facade, method, *arguments)
        if method == "FullStatus":
            took = 4 if b"shop-" in bytes(reply) else 0.01
            readings.append((trio.current_time(), took))
            await trio.sleep(took)
        return reply

    monkeypatch.setattr(Connection, "call", slow_call)
    async with FakeJuju("4.0") as fake:
        add_tied_models(fake, slow_models)
        async with following(fake) as cache:
            readings.clear()
            await trio.sleep(1920)
            assert 0.2 < sum(took for _, took in readings) / 1920 <= 0.26
            quick = [at for at, took in readings if took < 1]
            assert max(after - before for before, after in itertools.pairwise(quick)) < 5.1
            assert is_undisturbed(cache)
            assert "to stay within poll_share" in feeds(cache)["admin/shop-0"].warning
            assert feeds(cache)["admin/controller"].warning is None


@pytest.mark.parametrize("version", ["2.9", "3.6", "4.0"])
async def test_config_and_constraints_are_polled_slowly_but_a_new_application_has_them(autojump_clock, version):
    async with FakeJuju(version) as fake:
        model = fake.add_model("shop", config={"logging": "debug"}, constraints={"cores": 2})
        async with following(fake, mode="poll", models=["shop"]) as cache:
            found = cache.get(juju.Model, "shop")
            assert (found.config["logging"], found.constraints) == ("debug", juju.Constraints(cores=2))
            model.add_application("web", config={"port": 80}, defaults={"debug": False}, constraints={"mem": 8})
            await trio.sleep(6)
            web = cache.get(juju.Application, "web")
            assert (web.config, web.constraints) == ({"port": 80}, juju.Constraints(mem=8))
            model.update("application", "web", config={"port": 81})
            await trio.sleep(66)
            assert cache.get(juju.Application, "web").config == {"port": 81}
            fake.faults.fail("CharmConfig", "no")
            await trio.sleep(66)
            web = cache.get(juju.Application, "web")
            assert (web.config, web.constraints) == (None, juju.Constraints(mem=8))
            assert is_undisturbed(cache)
            assert fake.calls["CharmConfig"] <= 4


@pytest.mark.parametrize("options", [{}, {"status_interval": "off"}, {"models": ["shop"]}, {"mode": "poll"}])
async def test_models_keep_their_users(autojump_clock, options):
    async with FakeJuju() as fake:
        model = fake.add_model("shop")
        fake.add_user("bob", "secret")
        async with following(fake, **options) as cache:
            model.grant("bob")
            await trio.sleep(70)
            model.set_status(model.uuid, "busy")
            await trio.sleep(6)
            found = cache.get(juju.Model, "shop")
            assert (found.status.current, found.user_permissions) == ("busy", {"admin": "admin", "bob": "read"})


async def test_to_a_reader_other_users_are_unknown(autojump_clock):
    async with FakeJuju() as fake:
        fake.add_user("bob", "secret"), fake.add_model("shop").grant("bob")
        async with following(fake, user="bob", password="secret") as cache:
            controller = juju.ControllerView(cache)
            assert [(each.name, each.admins) for each in controller.summaries(user="Bob")] == [("shop", None)]
            with pytest.raises(cachewatch.BadQuery, match="who may see"):
                controller.summaries(user="admin")
            assert cache.list(juju.Model, where="user_permissions.bob=read")
            assert cache.list(juju.Model, where="user_permissions.admin=admin").incomplete
