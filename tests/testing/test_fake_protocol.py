import json
import ssl

import pytest
import trio
from websockets.exceptions import ConnectionClosed, InvalidStatus

from cachewatch.net._socket import causes
from cachewatch.testing import FakeJuju
from tests.support.juju.rpc import Refused, raw_client


async def refusal(call):
    with pytest.raises(Refused) as caught:
        await call
    return caught.value.code


def brief(deltas):
    return [(kind, verb, entity.get("name", entity.get("id"))) for kind, verb, entity in deltas]


async def test_the_certificate_is_good_only_for_jujus_server_name(fake):
    with pytest.raises((trio.BrokenResourceError, ssl.SSLError)) as caught:
        async with raw_client(fake, name="127.0.0.1"):
            pass
    assert any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes(caught.value))


async def test_other_paths_are_not_found(fake, shop):
    shop.uuid = "shop"
    with pytest.raises(InvalidStatus, match="404"):
        async with raw_client(fake, shop):
            pass


async def test_login_needs_the_right_password_and_comes_first(fake):
    async with raw_client(fake, login=False) as client:
        assert await refusal(client.call("Pinger.Ping")) == "not implemented"
        assert await refusal(client.login("admin", "wrong", "3.6.0")) == "unauthorized access"
        assert await refusal(client.login("admin", "", "3.6.0")) == "no credentials provided"
        await client.login("admin", fake.password, "3.6.0")
        assert [f"{node['value']}:{node['port']}" for (node,) in client.info["servers"]] == fake.endpoints
        assert await client.call("Pinger.Ping") == {}


@pytest.mark.parametrize("message", ["{", json.dumps({"request-id": 0}), b'{"request-id": 1}', '{"request-id": "1"}'])
async def test_a_bad_envelope_ends_the_connection(fake, message):
    async with raw_client(fake) as client:
        await client.socket.send(message)
        with pytest.raises(ConnectionClosed):
            await client.socket.recv()


async def test_facades_answer_only_on_their_url_and_in_their_versions(fake, shop):
    async with raw_client(fake) as client:
        assert await refusal(client.call("Client.FullStatus", version=8)) == "not supported"
        assert await refusal(client.call("Controller.AllModels", version=13)) == "not implemented"
        assert await refusal(client.call("Controller.Destroy")) == "not implemented"
        assert await refusal(client.call("Controller.AllModels", id="1")) == "not found"
    async with raw_client(fake, shop) as client:
        assert await refusal(client.call("Controller.ControllerConfig", version=12)) == "not supported"


async def test_a_user_sees_only_what_was_granted(fake, shop):
    fake.add_user("bob", "pw")
    shop.add("offer", "db", application_name="mysql")
    async with raw_client(fake, user="bob", password="pw") as client:
        assert await refusal(client.watch()) == "unauthorized access"
        assert await refusal(client.call("Controller.AllModels")) == "unauthorized access"
        assert await refusal(client.call("ModelManager.ListModels", {"tag": "user-admin"})) == "unauthorized access"
        assert await client.call("ModelManager.ListModels", {"tag": "user-bob"}) == {"user-models": None}
        assert (await client.call("Controller.ControllerConfig"))["config"]["controller-uuid"] == fake.uuid
    async with raw_client(fake, shop, login=False) as client:
        assert await refusal(client.login("bob", "pw", "3.6.0")) == "unauthorized access"
    for access, sees_offers in (("read", False), ("admin", True)):
        shop.grant("bob", access)
        async with raw_client(fake, shop, user="bob", password="pw") as client:
            await client.watch()
            deltas = await client.next()
            assert {entity["model-uuid"] for _, _, entity in deltas} == {shop.uuid}
            assert any(kind == "applicationOffer" for kind, _, _ in deltas) == sees_offers
            assert bool((await client.call("Client.FullStatus"))["offers"]) == sees_offers
    shop.revoke("bob")
    async with raw_client(fake, shop, login=False) as client:
        assert await refusal(client.login("bob", "pw", "3.6.0")) == "unauthorized access"


async def test_a_connection_without_pings_is_closed_even_while_it_watches(fake, mock_clock):
    async with raw_client(fake) as client:
        mock_clock.jump(86400)
        assert await client.call("Pinger.Ping") == {}, "users have no timer, unless a test sets one"
    fake.ping_timeout = 175
    async with raw_client(fake) as client:
        await client.watch()
        await client.next()
        pending = await client.send_next()
        for _ in range(3):
            mock_clock.jump(170)
            await client.call("Pinger.Ping")
        mock_clock.jump(181)
        with pytest.raises(ConnectionClosed):
            await client.reply(pending)


async def test_a_snapshot_is_in_order_of_modification(fake, shop):
    shop.set_status(shop.uuid, "busy")
    shop.set_status("mysql/0", "blocked")
    async with raw_client(fake) as client:
        await client.watch()
        assert brief(await client.next())[-3:] == [
            ("unit", "change", "mysql/1"),
            ("model", "change", "shop"),
            ("unit", "change", "mysql/0"),
        ]


async def test_a_batch_holds_the_latest_state_of_each_entity(fake, shop):
    shop.add("block", "back")
    shop.add("block", "gone")
    async with raw_client(fake) as client:
        await client.watch()
        await client.next()
        shop.set_status("mysql/0", "waiting")
        for name in ("back", "gone"):
            shop.remove("block", name)
            shop.add("block", name)
        shop.remove("block", "gone")
        shop.remove("machine", shop.add_machine())
        shop.set_status("mysql/0", "blocked")
        deltas = await client.next()
    assert brief(deltas) == [("block", "change", "back"), ("block", "remove", "gone"), ("unit", "change", "mysql/0")]
    assert deltas[-1][2]["workload-status"]["current"] == "blocked"


@pytest.mark.parametrize(("announce", "removals"), [(False, 1), (True, 7)])
async def test_a_removed_model_need_not_announce_its_children(fake, shop, announce, removals):
    async with raw_client(fake) as client:
        await client.watch()
        await client.next()
        fake.remove_model(shop, announce_children=announce)
        deltas = brief(await client.next())
    assert (len(deltas), deltas[-1]) == (removals, ("model", "remove", "shop"))
    async with raw_client(fake, shop, login=False) as client:
        assert await refusal(client.login("admin", fake.password, "3.6.0")) == "model not found"


async def test_stop_fails_the_pending_next_and_frees_the_id(fake):
    async with raw_client(fake) as client:
        await client.watch()
        await client.next()
        pending = await client.send_next()
        await fake.wait_for_watchers()
        await client.call("AllModelWatcher.Stop", id=client.watcher_id)
        with pytest.raises(Refused, match="watcher was stopped") as caught:
            await client.reply(pending)
        assert caught.value.code is None
        assert await refusal(client.next()) == "not found"


@pytest.mark.parametrize(
    ("version", "watcher", "unit_keys", "model_has_type", "action_has_results"),
    [
        ("2.9.22", 2, {"series"}, False, True),
        ("2.9", 4, {"series", "base"}, False, False),
        ("3.5", 4, {"base"}, True, False),
        ("3.6", 4, {"base"}, True, False),
    ],
)
async def test_deltas_follow_the_release(fake, shop, version, watcher, unit_keys, model_has_type, action_has_results):
    shop.add("action", "1", results={"ok": "yes"})
    fake.upgrade(version)
    async with raw_client(fake) as client:
        await client.watch()
        sent = {kind: entity for kind, _, entity in await client.next()}
    assert client.facades["AllModelWatcher"] == watcher
    assert sent["unit"].keys() & {"series", "base"} == unit_keys
    assert ("type" in sent["model"], "results" in sent["action"]) == (model_has_type, action_has_results)


async def test_an_upgrade_to_juju_4_takes_the_watchers_away(fake, shop):
    async with raw_client(fake) as client:
        fake.upgrade("4.0")
        with pytest.raises(ConnectionClosed):
            await client.call("Pinger.Ping")
    async with raw_client(fake) as client:
        assert "AllModelWatcher" not in client.facades
        assert await refusal(client.watch()) == "not implemented"
        new, old = [(await client.call("Controller.AllModels", version=v))["user-models"][1]["model"] for v in (13, 12)]
    assert (new["qualifier"], old["owner-tag"], "owner-tag" in new) == ("admin", "user-admin", False)


async def test_an_old_controller_turns_away_clients_of_another_major_version():
    async with FakeJuju("2.9.22") as fake, raw_client(fake, login=False) as client:
        await client.login("admin", fake.password, "3.6.0")
        assert await refusal(client.watch()) == "incompatible client"


async def test_an_error_in_the_block_comes_out_as_it_is():
    with pytest.raises(KeyError, match="no unit 'x/0'"):
        async with FakeJuju() as fake, raw_client(fake):
            fake.model("controller").get("unit", "x/0")
    assert fake.connections == 0
