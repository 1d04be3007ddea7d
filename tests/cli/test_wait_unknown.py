"""A wait on what can't be known is refused (2) or blocked (3), through a daemon and without one."""

import pytest

from tests.support.commands import Command, cli
from tests.support.kubernetes.watching import kube_source
from tests.support.served import served
from tests.support.shop import open_shop
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("way", ["daemon", "alone"])


async def refused(arguments, cause, flags, env):
    assert cause in (await cli("wait", *arguments.split(), *flags, env=env, code=2)).messages


async def blocked(arguments, cause, flags, env):
    with Command("wait", *arguments.split(), *flags, env=env) as wait:
        await wait.shows(cause, "stderr")
    assert wait.code > 128  # it was still waiting when it was stopped


async def test_juju(tmp_path, way):
    pytest.importorskip("cel_expr_python")
    async with open_shop(tmp_path) as it:
        place = getattr(it, way), it.env
        await refused("all units --for workload_status.current!=eror", 'did you mean "error"', *place)
        await refused('all units --for-expr workload_status.curent!="error"', "--for-expr: unknown field", *place)
        await refused("all application mysql --for config.password!=x", "redacted", *place)
        await refused("all model --for config.name!=shop", "redacted", *place)
        await cli("wait", "all", "units", "--for-expr", 'life == "alive"', *place[0], env=it.env)


async def test_a_field_that_polling_lacks(tmp_path, way):
    async with open_shop(tmp_path, "4.0") as it:
        await blocked("gone applications --where min_units=1", "min_units", getattr(it, way), it.env)


async def test_a_model_that_the_daemon_leaves_out(tmp_path, way):
    async with open_shop(tmp_path, source_options={"models": ["shop"]}) as it:
        await refused("gone units -m lab", "shop", it.daemon if way == "daemon" else ["--upstream", it.url], it.env)


async def test_an_undecodable_unit(tmp_path, way):
    async with open_shop(tmp_path) as it:
        it.shop.update("unit", "mysql/1", subordinate="oops")
        await until(lambda: any(feed.undecodable for feed in it.cache.health()[0].feeds))
        for arguments in ("gone unit mysql/1", "all units --for workload_status.current=active"):
            await blocked(arguments, "mysql/1.* could not be decoded", getattr(it, way), it.env)


async def test_kubernetes(kube_lab, kube_namespace, way):
    pytest.importorskip("cel_expr_python")
    pods = f"/api/v1/namespaces/{kube_namespace}/pods"
    await kube_lab.aio.create(
        pods, {"metadata": {"name": "web"}, "spec": {"containers": [{"name": "app", "image": "a"}]}}
    )
    conditions = [{"type": "Ready", "status": "False"}, {"type": "PodScheduled", "status": "True"}]
    await kube_lab.aio.patch(f"{pods}/web/status", {"status": {"conditions": conditions}})
    async with served([], others=[kube_source(kube_lab, "pods", namespaces=[kube_namespace])]) as it:
        flags = ["--server", it.url] if way == "daemon" else ["--kube", "pods"]
        place = ["-n", kube_namespace, *flags], {"KUBECONFIG": kube_lab.kubeconfig}
        await refused("all pods --for status.phse!=Pending", '--for: unknown field "phse"', *place)
        await blocked("gone pods --where spec.containers[0].name=app", "still exists", *place)
        two = "--for status.conditions.type=Ready --for status.conditions.status=True"
        await blocked(f"all pods {two}", "condition=Ready", *place)
        await blocked("all pods --for condition=Ready", "Ready is False", *place)
        await blocked("all pods --for-expr status.containerStatuses.all(c,c.restartCount==0)", "web", *place)
        for test in ("condition=Ready=False", "jsonpath={.status.phase}=Pending"):
            await cli("wait", "all", "pods", "--for", test, *place[0], env=place[1])
        unwatched = ["--server" if way == "daemon" else "--upstream", it.url]
        await refused("gone pods -n elsewhere", kube_namespace, unwatched, {})
