"""kubectl's forms of output, and the rows behind the tables."""

import pytest

from cachewatch import Bad
from cachewatch.cache import parse_path
from cachewatch.cli._client import DaemonClient, Refused, ServerFlags
from cachewatch.cli._printers import sort_key
from cachewatch.server import _routing
from tests.support.commands import cli
from tests.support.daemon import Daemon
from tests.support.served import put, served
from tests.support.shop import open_shop
from tests.support.waiting import PATIENCE, until

BOTH_WAYS = pytest.mark.parametrize("way", ["daemon", "alone"])


@BOTH_WAYS
async def test_juju_kinds_take_kubectls_forms(tmp_path, way):
    async with open_shop(tmp_path) as it:

        async def get(*arguments, code=0):
            return await cli("get", "units", *arguments, *getattr(it, way), env=it.env, code=code)

        assert (await get("-m", "shop", "-o", "jsonpath={.items[*].name}")).stdout == "mysql/0 mysql/1 web/0"
        assert (await get("mysql/1", "-o", r'jsonpath={.application}{"\n"}')).stdout == "mysql\n"
        custom = await get("-m", "lab", "-o", "custom-columns=Unit:.name,APP:application", "--sort-by", ".name")
        assert custom.rows == [["Unit", "APP"], *([f"web/{n}", "web"] for n in range(11))]
        assert "LEADER" in (await get("-o", "wide")).rows[0]
        assert [row[1] for row in (await get("--sort-by", "name")).rows[1:4]] == ["mysql/0", "mysql/1", "web/0"]
        for arguments, message in [
            (["-o", "jsonpath={range .items[*]}{.aplication}{end}"], 'did you mean "application"'),
            (["-o", "custom-columns=A:.aplication"], "--output: "),
            (["--sort-by", ".aplication"], "--sort-by: "),
            (["-o", "jsonpath={.name}"], "did you mean {.items[*].name}?"),
            (["web/0", "-o", "jsonpath={.name}"], "choose one"),
            (["-o", "custom-columns=A"], "NAME:PATH"),
            (["-o", "csv"], "expected one of"),
        ]:
            refusal = await get(*arguments, code=2)
            assert message in refusal.messages
            assert not refusal.stdout


async def test_a_failed_agent_is_red_with_its_message(tmp_path):
    async with open_shop(tmp_path) as it:
        it.lab.set_agent_status("web/1", "failed", "resolver loop error")
        await it.cache.wait_for(lambda r: r.list("unit", where="agent_status.current=failed"), timeout=PATIENCE)
        assert "resolver loop error" in (await cli("get", "unit", "web/1", *it.daemon)).stdout
        assert (await cli("status", "lab", *it.daemon)).rows[1][1] == "red"


async def test_a_replica_has_the_columns_of_a_kind_whose_class_it_lacks():
    async with served([put("a")]) as it, Daemon("--upstream", it.url) as replica:
        await replica.aio.wait_ready()
        first, second = [(await cli("get", "item", "--server", each.url)).rows for each in (it, replica)]
    assert "COLOUR" in first[0]
    assert first == second


async def test_an_older_daemon_gives_the_same_table(tmp_path, monkeypatch):
    def allow_only(parameters, names):
        if parameters.one("rows"):  # as 0.1 refuses it, with no field for the parameter
            raise _routing.HTTPError(400, "bad_query", "rows: unknown parameter (this route takes source, scope)")

    async with open_shop(tmp_path) as it:
        await until(lambda: all(each.charm_channel for each in it.cache.list("application")))  # status tells it
        expected = (await cli("get", "applications", *it.daemon)).rows
        monkeypatch.setattr(_routing.Parameters, "allow_only", allow_only)
        assert (await cli("get", "applications", *it.daemon)).rows == expected


async def test_an_older_daemon_is_not_left_to_misread_a_path_and_is_named_for_what_it_lacks(monkeypatch):
    answer = _routing.Parameters.all

    def allow_only(parameters, names):
        for name in ("expr", "rows"):
            if answer(parameters, name):
                raise _routing.HTTPError(400, "bad_query", f"{name}: unknown parameter (this route takes where)")

    def misreading(parameters, name):
        return ["colour=null"] if name == "where" and answer(parameters, name) else answer(parameters, name)

    monkeypatch.setattr(_routing.Parameters, "allow_only", allow_only)
    monkeypatch.setattr(_routing.Parameters, "all", misreading)
    async with served([put("a"), put("b", "blue")]) as it:
        get = ["get", "item", "-o", "name", "--server", it.url]
        assert (await cli(*get, "--where", '["colour"]=blue')).stdout == "b\n"
        assert "is of an older release" in (await cli(*get, "--expr", "true", code=2)).stderr
        async with DaemonClient(ServerFlags(it.url)) as client:
            with pytest.raises(Refused, match="has no route /v1/reconcilers; it may be of an older release"):
                await client.get("/v1/reconcilers")


async def test_an_entity_that_can_no_longer_be_decoded_is_not_green():
    async with served([put("a"), put("b")]) as it:
        await it.source.push([Bad("garbled", "item", "a", "top")])
        items = (await it.get("/v1/entities/item?rows=true")).json()["items"]
    assert [item["row"]["level"] for item in items] == ["unknown", "plain"]


def test_quantities_sort_by_size_in_every_spelling():
    amounts = ["500m", ".7", "2", "1k", "1Ki", "129e6", "1Gi"]
    backwards = amounts[::-1]
    assert sorted(backwards, key=lambda text: sort_key({"size": text}, parse_path("size"))) == amounts
