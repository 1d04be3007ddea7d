import json

import pytest
import trio
import trio.testing
from websockets.exceptions import ConnectionClosed

from cachewatch.testing import FakeJuju
from tests.support.juju.rpc import Refused, raw_client

CUT = (OSError, trio.BrokenResourceError, ConnectionClosed)


async def snapshot(fake, model=None, **options):
    async with raw_client(fake, model, **options) as client:
        await client.watch()
        return await client.next()


async def test_an_outage_cuts_one_endpoint_until_it_ends(fake):
    async with raw_client(fake) as client:
        with fake.faults.outage(fake.endpoints[0]) as outage:
            with pytest.raises(CUT):
                await client.call("Pinger.Ping")
            with pytest.raises(CUT):
                await snapshot(fake)
            assert await snapshot(fake, node=1)
    assert outage.hits == 1
    assert await snapshot(fake)


@pytest.mark.parametrize("stage", ["connect", "handshake", "Login", "Next"])
async def test_a_stall_holds_the_answer_until_it_ends(fake, stage):
    done = []

    async def client():
        done.append(await snapshot(fake))

    async with trio.open_nursery() as nursery:
        with fake.faults.stall(stage) as stall:
            nursery.start_soon(client)
            await stall.wait_for_hits()
            await trio.testing.wait_all_tasks_blocked(0.05)
            assert not done
    assert done


async def test_a_stall_holds_a_next_that_was_already_pending(fake, shop):
    async with raw_client(fake) as client:
        await client.watch()
        await client.next()
        pending = await client.send_next()
        await fake.wait_for_watchers()
        with fake.faults.stall("Next") as stall:
            shop.set_status("mysql/0", "waiting")
            await stall.wait_for_hits()
            await client.call("Pinger.Ping")
            shop.set_status("mysql/1", "waiting")
        assert len((await client.reply(pending))["deltas"]) == 2


async def test_a_silenced_connection_stays_open_and_answers_nothing(fake):
    async with raw_client(fake) as client:
        fake.faults.silence_connections()
        with trio.move_on_after(0.1) as waited:
            await client.call("Pinger.Ping")
        assert waited.cancelled_caught
        assert fake.calls["Ping"] == 0
        assert await snapshot(fake)


@pytest.mark.parametrize(
    ("fault", "text", "code"),
    [("stop_watchers", "watcher was stopped", None), ("forget_watchers", "unknown watcher id", "not found")],
)
async def test_a_broken_watcher_can_be_replaced_on_the_same_connection(fake, fault, text, code):
    async with raw_client(fake) as client:
        await client.watch()
        first = await client.next()
        getattr(fake.faults, fault)()
        with pytest.raises(Refused, match=text) as caught:
            await client.next()
        assert caught.value.code == code
        await client.watch()
        assert await client.next() == first


async def test_a_failure_can_be_limited_to_one_model_and_a_number_of_calls(fake, shop):
    fake.faults.fail("WatchAll", "busy", "try again", model=shop, times=1)
    assert await snapshot(fake, fake.model("controller"))
    with pytest.raises(Refused, match="busy"):
        await snapshot(fake, shop)
    assert await snapshot(fake, shop)
    assert fake.calls["WatchAll"] == 3


async def test_raw_deltas_reach_the_client_and_leave_the_state_alone(fake):
    async with raw_client(fake) as client:
        await client.watch()
        first = await client.next()
        fake.faults.send_deltas(["gadget", "change", {}], b"[1]")
        assert await client.next() == [["gadget", "change", {}], [1]]
    assert await snapshot(fake) == first


async def test_a_login_during_an_upgrade_stays_restricted_afterwards(fake, shop):
    upgrade = fake.faults.upgrade_in_progress()
    async with raw_client(fake, shop) as client:
        upgrade.clear()
        assert await client.call("Client.FullStatus")
        with pytest.raises(Refused, match="upgrade in progress"):
            await client.watch()
    assert await snapshot(fake, shop)


async def test_a_migration_restricts_only_its_own_model(fake, shop):
    other = fake.add_model("other")
    with fake.faults.migration_in_progress(shop):
        async with raw_client(fake, shop) as client:
            with pytest.raises(Refused, match="migration in progress"):
                await client.watch()
        assert await snapshot(fake, other)


@pytest.mark.parametrize("inline", [True, False])
async def test_a_redirect_names_the_other_controller(fake, shop, inline):
    async with FakeJuju(name="other") as other:
        fake.faults.redirect(other, shop, inline=inline)
        async with raw_client(fake, shop, login=False) as client:
            with pytest.raises(Refused) as caught:
                await client.login("admin", fake.password, "3.6.0")
            info = caught.value.info if inline else await client.call("Admin.RedirectInfo")
    assert (caught.value.code, caught.value.info is not None) == ("redirection required", inline)
    assert info["ca-cert"] == other.ca_cert
    assert other.endpoints == ["{value}:{port}".format(**info["servers"][0][0])]


async def test_a_misspelt_method_is_an_error_rather_than_a_fault_that_never_strikes(fake):
    with pytest.raises(ValueError, match=r"'next' is not one of .*Next"):
        fake.faults.stall("next")


async def test_a_migrated_model_is_whole_there_and_only_its_users_are_redirected(fake, shop):
    fake.add_user("eve", "secret")
    async with FakeJuju() as other:
        moved = fake.migrate_model(shop, other)
        assert (moved.uuid, other.model("shop"), len(fake.models)) == (shop.uuid, moved, 1)
        assert moved.get("model", moved.uuid)["controller-uuid"] == other.uuid
        assert moved.add_unit("mysql") == "mysql/2"
        units = {entity["name"] for kind, _, entity in await snapshot(other, moved) if kind == "unit"}
        assert units == {"mysql/0", "mysql/1", "mysql/2"}
        for login, code in (({}, "redirection required"), ({"user": "eve", "password": "secret"}, "model not found")):
            with pytest.raises(Refused) as refusal:
                await snapshot(fake, shop, **login)
            assert refusal.value.code == code


async def test_connections_in_memory_are_answered_counted_and_cut(fake, shop):
    async def call(ends, facade, version, method, params):
        request = {"request-id": 1, "type": facade, "version": version, "request": method, "params": params}
        await ends[0].send(json.dumps(request).encode())
        return json.loads(await ends[1].receive())["response"]

    first, second = fake.connect(), fake.connect(shop.uuid)
    for ends in (first, second):
        await call(ends, "Admin", 3, "Login", {"auth-tag": "user-admin", "credentials": fake.password})
    assert list((await call(second, "Client", 6, "FullStatus", {}))["applications"]) == ["mysql"]
    with fake.faults.outage():
        assert [reply async for reply in second[1]] == []
        with pytest.raises(ConnectionResetError):
            fake.connect()
    assert sorted(fake.calls_by_connection) == [1, 2]
