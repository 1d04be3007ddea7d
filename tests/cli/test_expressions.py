"""Expressions through the commands and a daemon's routes, and every example of their page."""

import json
import shlex
import time

import pytest

from cachewatch import PushSource, Put
from cachewatch.kubernetes import ObjectKind
from tests.support.commands import Command, cli
from tests.support.docs import define, examples
from tests.support.served import put, served
from tests.support.shop import open_shop
from tests.support.waiting import until

pytest.importorskip("cel_expr_python")

BLOCKS = [block.replace("\\\n", " ").splitlines() for block in examples("expressions.md", "sh")]
COMMANDS = [shlex.split(line)[1:] for block in BLOCKS for line in block if not line.startswith("#")]
PODS = ObjectKind("pods", "v1", "Pod")


def pod(name, *restarts, created="2020-01-01T00:00:00Z"):
    metadata = {"name": name, "namespace": "shop", "labels": {"app": name}, "creationTimestamp": created}
    status = {"containerStatuses": [{"restartCount": count} for count in restarts]} if restarts else {}
    return Put("pods", name, PODS.decode({"metadata": metadata, "status": status}), "shop")


async def run_all(commands, *flags):
    """What each `get` lists. Each `wait` must succeed."""
    listed = []
    for command in commands:
        if command[0] == "get":
            listed.append((await cli(*command, "-o", "name", *flags)).stdout.split())
        else:
            await cli(*command, "--timeout", "30s", *flags)
    return listed


async def test_the_pages_examples_for_juju(tmp_path):
    async with open_shop(tmp_path) as it:
        default = it.fake.add_model("default")
        for model in (it.shop, default):
            model.add_application("ubuntu", units=4)
            model.set_status("ubuntu", "active")
        it.shop.set_status("mysql", "active")
        it.lab.set_status("web/1", "blocked")
        long_blocked = {"current": "blocked", "message": "", "version": "", "since": "2020-01-01T00:00:00Z"}
        it.lab.update("unit", "web/2", workload_status=long_blocked)
        await until(lambda: len(it.cache.list("unit", where="workload_status.current=blocked")) == 2)
        listed = await run_all([each for each in COMMANDS if "pods" not in each], *it.daemon)
        assert listed == [["mysql"], ["web/2"], ["mysql/0", "mysql/1"]]
        (program,) = examples("expressions.md")
        assert [unit.name for unit in await define(program)["wait_for_databases"](it.cache)] == ["mysql/0", "mysql/1"]


async def test_the_pages_first_example_on_a_controller_that_is_polled(tmp_path):
    async with open_shop(tmp_path, "4.0") as it:
        it.lab.add_application("newer", charm="ch:amd64/mysql-80")
        await until(lambda: it.cache.list("application", name="newer"))
        assert await run_all(COMMANDS[:1], *it.daemon) == [["mysql"]]


async def test_the_pages_examples_for_pods():
    cluster = PushSource("cluster", [PODS])
    async with served([], others=[cluster]) as it:
        young = pod("young", created=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
        await cluster.snapshot([pod("web", 0, 0), pod("crashing", 0, 4), pod("shaky", 3), young])
        listed = await run_all([each for each in COMMANDS if "pods" in each], "--server", it.url)
        assert listed == [["crashing"], ["young"], ["crashing"], ["crashing"]]
        test = ["--for-expr", "status.containerStatuses.all(c, c.restartCount == 0)"]
        blocked = await cli("wait", "all", "pods", "young", *test, "--timeout", "2s", "--server", it.url, code=3)
        assert "status.containerStatuses is absent; to allow for that, test it with has()" in blocked.stderr


@pytest.mark.parametrize(
    ("kind", "expr", "cause"),
    [
        ("units", 'workload_status.curent == "error"', 'did you mean "current"'),
        ("units", 'workload_status.current in ["blocked", "eror"]', 'did you mean "error"'),
        ("units", "life = 1", "Syntax error"),
        ("applications", 'config.password.startsWith("h")', "redacted"),
        ("applications", '[self].exists(app, app.config.password == "hunter2")', "redacted"),
        ("applications", 'config.exists(key, config[key] == "hunter2")', "redacted"),
    ],
)
async def test_a_wait_is_refused_with_the_flag_and_the_cause(tmp_path, kind, expr, cause):
    async with open_shop(tmp_path) as it:
        refused = await cli("wait", "gone", kind, "--expr", expr, "--timeout", "5s", *it.daemon, code=2)
    assert "--expr: " in refused.stderr
    assert cause in refused.stderr


async def test_a_watch_and_a_recording_select_by_an_expression(tmp_path):
    path, expr = tmp_path / "some.jsonl", 'name.endsWith("/0") && workload_status.current == "active"'
    async with open_shop(tmp_path) as it:
        await cli("record", path, "--kind", "unit", "-m", "shop", "--expr", expr, "--duration", "0", *it.daemon)
        with Command("watch", "units", "-m", "shop", "--expr", expr, *it.daemon) as watch:
            await watch.shows("exists +unit web/0")
            it.shop.set_status("web/0", "blocked")
            await watch.shows("left +unit web/0")
    assert "mysql/1" not in watch.stdout
    assert (await cli("get", "units", "-m", "shop", "-o", "name", "--file", path)).stdout == "mysql/0\nweb/0\n"


async def test_a_route_takes_several_expressions_and_refuses_a_bad_one():
    async with served([put("a"), put("b", "blue"), put("c", "green")]) as it:
        answer = await it.get("/v1/entities/item?expr=colour!='red'&expr=size(colour)>4")
        assert [item["name"] for item in json.loads(answer.body)["items"]] == ["c"]
        for route in ("entities/item?", "watch?kind=item&"):
            refused = await it.get(f"/v1/{route}expr=color=='red'")
            assert (refused.status, json.loads(refused.body)["error"]["parameter"]) == (400, "expr")
