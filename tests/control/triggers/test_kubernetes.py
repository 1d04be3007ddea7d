"""Triggers on the objects of a real API server."""

from cachewatch.control import Control, open_control
from tests.support.hosts import feed_of
from tests.support.kube import kube_source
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
    assert warning.startswith("trigger misspelt cannot match")
    assert "phase" in warning
    assert 'unwatched cannot match: scope: "elsewhere" is not watched' in warning
