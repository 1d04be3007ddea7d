"""Triggers on the objects of a real API server."""

import functools

from cachewatch.control import Control, open_control
from cachewatch.server import open_server
from tests.support.commands import cli
from tests.support.hosts import feed_of
from tests.support.kubernetes.watching import kube_source
from tests.support.waiting import until


async def test_a_misspelt_field_never_fires_and_shows_in_health(kube_lab, kube_namespace, tmp_path):
    control = Control()
    control.handler("page")(lambda job, context: None)
    control.trigger("pods", where="status.phse!=Pending", action="page", name="misspelt")
    control.trigger("pods", where="status.phase=Pending", action="page", name="right")
    control.trigger("pods", scope="elsewhere", action="page", name="unwatched")
    pod = {"metadata": {"name": "web"}, "spec": {"containers": [{"name": "app", "image": "web"}]}}
    await kube_lab.aio.create(f"/api/v1/namespaces/{kube_namespace}/pods", pod)
    source = kube_source(kube_lab, "pods", namespaces=[kube_namespace])
    async with open_control(control, source, store=tmp_path / "store.db") as cache:
        await cache.ready()
        await until(lambda: cache.list("job-history") and feed_of(cache, "store").warning, cache.health)
        assert [record.labels["trigger"] for record in cache.list("occurrence")] == ["right"]
        warning = feed_of(cache, "store").warning
        async with open_server(cache, listen="127.0.0.1:0") as server:
            shown = await cli("status", "--server", server.url)
    assert "trigger misspelt cannot match" in shown.stdout + shown.stderr
    assert warning.startswith("trigger misspelt cannot match")
    assert "phase" in warning
    assert 'unwatched cannot match: scope: "elsewhere" is not watched' in warning


async def test_a_slip_never_fires_where_the_schema_is_open(kube_lab, kube_namespace, tmp_path):
    control = Control()
    control.handler("page")(lambda job, context: None)
    control.trigger("slips", where="spec.colur!=red", action="page", name="misspelt")
    control.trigger("slips", where="spec.paused!=true", action="page", name="optional")
    await kube_lab.aio.define("slips", "triggers.example.com", "Slip")
    slip = {
        "apiVersion": "triggers.example.com/v1",
        "kind": "Slip",
        "metadata": {"name": "a"},
        "spec": {"colour": "red"},
    }
    await kube_lab.aio.create(f"/apis/triggers.example.com/v1/namespaces/{kube_namespace}/slips", slip)
    async with open_control(control, kube_source(kube_lab, "slips"), store=tmp_path / "store.db") as cache:
        await cache.ready()
        await until(
            lambda: cache.list("job-history") and "colour" in str(feed_of(cache, "store").warning), cache.health
        )
        assert [record.labels["trigger"] for record in cache.list("occurrence")] == ["optional"]


async def test_an_object_nested_too_deeply_costs_no_other_its_job(kube_lab, kube_namespace, tmp_path):
    control = Control()
    control.handler("page")(lambda job, context: job.subject)
    control.trigger("nests", where="spec.size=1", action="page")
    await kube_lab.aio.define("nests", "triggers.example.com", "Nest")
    deep = functools.reduce(lambda inner, _: {"a": inner}, range(600), {})
    for name, spec in {"deep": {"size": 2, "a": deep}, "flat": {"size": 1}}.items():
        nest = {"apiVersion": "triggers.example.com/v1", "kind": "Nest", "metadata": {"name": name}, "spec": spec}
        await kube_lab.aio.create(f"/apis/triggers.example.com/v1/namespaces/{kube_namespace}/nests", nest)
    async with open_control(control, kube_source(kube_lab, "nests"), store=tmp_path / "store.db") as cache:
        await cache.ready()
        await until(lambda: cache.list("job-history"), cache.health)
        assert [record.spec["key"][3] for record in cache.list("occurrence")] == ["flat"]
