import json

import pytest
import yaml

from cachewatch.cli._origin import PAGE_SIZE
from tests.support.commands import Command, cli
from tests.support.daemon import Daemon
from tests.support.served import put, served
from tests.support.shop import open_shop
from tests.support.waiting import PATIENCE, until

BOTH_WAYS = pytest.mark.parametrize("way", ["daemon", "alone"])


@BOTH_WAYS
async def test_a_table_has_the_columns_of_its_kind_in_natural_order(tmp_path, way):
    async with open_shop(tmp_path) as it:
        it.lab.set_status("web/10", "blocked", "needs a database")
        await it.cache.wait_for(lambda r: r.list("unit", where="workload_status.current=blocked"), timeout=PATIENCE)
        rows = (await cli("get", "units", *getattr(it, way), env=it.env)).rows
    assert rows[0][:4] == ["MODEL", "NAME", "WORKLOAD", "AGENT"]
    assert [row[1] for row in rows[1:]] == [*(f"web/{n}" for n in range(11)), "mysql/0", "mysql/1", "web/0"]
    assert rows[11][:3] + rows[11][-3:] == ["admin/lab", "web/10", "blocked", "needs", "a", "database"]


@BOTH_WAYS
async def test_json_and_yaml_hold_the_same_redacted_entity(tmp_path, way):
    async with open_shop(tmp_path) as it:
        arguments = ["get", "application", "mysql", "-m", "admin/shop", *getattr(it, way)]
        await until(lambda: all(each.charm_channel for each in it.cache.list("application")))
        with it.fake.faults.stall("FullStatus"):  # or a reading might reach one command and not the other
            found = json.loads((await cli(*arguments, "-o", "json", env=it.env)).stdout)
            assert yaml.safe_load((await cli(*arguments, "-o", "yaml", env=it.env)).stdout) == found
    [item] = found["items"]
    assert (item["source"], item["scope_name"], item["name"]) == ("prod", "admin/shop", "mysql")
    assert item["value"]["config"] == {"password": "<redacted>"}
    assert (found["stale"], found["incomplete"]) == (False, [])


@BOTH_WAYS
@pytest.mark.parametrize(
    ("arguments", "nearest"),
    [(["unti"], "unit"), (["unit", "-m", "shpo"], "shop"), (["unit", "--where", "aplication=web"], "application")],
    ids=["kind", "model", "field"],
)
async def test_a_misspelling_suggests_the_nearest(tmp_path, way, arguments, nearest):
    async with open_shop(tmp_path) as it:
        result = await cli("get", *arguments, *getattr(it, way), env=it.env, code=2)
    assert f'did you mean "{nearest}"?' in result.messages


async def test_an_absent_name_fails_and_an_empty_list_does_not():
    async with served([put("a")]) as it:
        assert 'no item "b"' in (await cli("get", "item", "b", "--server", it.url, code=1)).messages
        empty = await cli("get", "item", "--where", "colour=blue", "-o", "json", "--server", it.url)
    assert json.loads(empty.stdout)["items"] == []


async def test_labels_and_namespace_narrow_the_list():
    async with served([put("a", app="web"), put("b", app="db"), put("c", scope="low", app="web")]) as it:
        result = await cli("get", "item", "-n", "top", "-l", "app=web", "-o", "name", "--server", it.url)
    assert result.stdout == "a\n"


async def test_a_list_of_several_pages_is_one_document():
    async with served([put(f"item-{n}") for n in range(PAGE_SIZE + 1)]) as it:
        result = await cli("get", "item", "-o", "json", "--server", it.url)
    assert len({item["name"] for item in json.loads(result.stdout)["items"]}) == PAGE_SIZE + 1


async def test_stale_data_is_marked_everywhere(tmp_path):
    async with open_shop(tmp_path) as it:
        with it.fake.faults.outage():
            with Command("watch", "model", *it.daemon) as watch:
                await watch.shows(r"STALE +prod/models is stale")
            table = await cli("get", "units", *it.daemon)
            document = await cli("get", "units", "-o", "json", *it.daemon)
            fleet, model = await cli("status", *it.daemon), await cli("status", "shop", *it.daemon)
    assert "mysql/0" in table.stdout
    assert "STALE: prod/" in table.messages
    assert json.loads(document.stdout)["stale"] is True
    for status in (fleet, model):
        assert status.rows[0][0] == "STALE"
        assert "green (stale)" in status.stdout


async def test_kubernetes_objects_get_the_columns_of_kubectl(kube_lab, kube_namespace):
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "web", "labels": {"app": "web"}},
        "spec": {"containers": [{"name": "main", "image": "web"}]},
    }
    await kube_lab.aio.create(f"/api/v1/namespaces/{kube_namespace}/pods", pod)
    arguments = ["-n", kube_namespace, "-l", "app=web", "--kube", "pods"]
    env = {"KUBECONFIG": kube_lab.kubeconfig}
    rows = (await cli("get", "po", *arguments, env=env)).rows
    assert [row[:4] for row in rows] == [["NAME", "READY", "STATUS", "RESTARTS"], ["web", "0/1", "Pending", "0"]]
    everywhere = (await cli("get", "pods", "-A", *arguments, env=env)).rows
    assert [kube_namespace, "web"] in [row[:2] for row in everywhere]
    await cli("wait", "all", "pods", "--for", "status.phase=Pending", *arguments, env=env)


async def test_an_unknown_kind_that_is_near_none_lists_those_there_are(tmp_path):
    async with open_shop(tmp_path) as it:
        refusal = (await cli("get", "pods", *it.daemon, code=2)).stderr
    assert 'unknown kind "pods"; the cache has action, annotation, application,' in refusal


async def test_records_show_their_state_and_age():
    async with Daemon("--demo") as daemon:
        await daemon.aio.wait_ready()
        await daemon.aio.wait_until(lambda: daemon.entities("job-history")["total"])
        headings, first, *_ = (await cli("get", "job-history", "--server", daemon.url)).rows
    assert headings == ["NAME", "STATE", "GENERATION", "AGE", "MESSAGE"]
    assert first[1] in ("success", "warning")
    assert first[3].endswith("s")


@BOTH_WAYS
@pytest.mark.parametrize(
    ("arguments", "start"),
    [(["unti"], "unknown kind"), (["unit", "--where", "x=1"], "--where: "), (["unit", "-l", "a in"], "--selector: ")],
    ids=["kind", "where", "labels"],
)
async def test_a_bad_query_is_blamed_on_the_flag_that_was_typed(tmp_path, way, arguments, start):
    async with open_shop(tmp_path) as it:
        result = await cli("get", *arguments, *getattr(it, way), env=it.env, code=2)
    assert result.messages.startswith(f"cachewatch: {start}")


async def test_kubectls_kind_with_a_slash_is_shown_its_form_here():
    assert "apart: pod web-1" in (await cli("get", "pod/web-1", code=2)).messages


async def test_a_model_flag_without_juju_is_not_blamed_on_a_kind_that_nobody_typed():
    async with served([put("a")]) as it:
        assert "found no item in shop" in (await cli("get", "item", "-m", "shop", "--server", it.url)).messages
