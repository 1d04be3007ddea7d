"""Paths against a real server's schema, and beside kubectl."""

import json
import subprocess

import pytest
import trio

import cachewatch
from cachewatch import BadQuery, WaitTimeout, all_of, gone, net
from cachewatch.cache import Template
from cachewatch.cache.fields._clauses import parse_goal
from cachewatch.reading import engine_of
from cachewatch.server import open_server
from tests.support.kubernetes.lab import DEFINITIONS, HOW_TO_INSTALL
from tests.support.kubernetes.watching import config_map, synced
from tests.support.tools import need_tool
from tests.support.waiting import until

CONTAINERS = [{"name": "app", "image": "a", "ports": [{"containerPort": 80}]}, {"name": "log", "image": "b"}]
POD = {"metadata": {"name": "web", "labels": {"k.x/y": "z"}}, "spec": {"containers": CONTAINERS}}


def kubectl(lab, *arguments):
    return subprocess.run(
        [need_tool("kubectl", HOW_TO_INSTALL), "--kubeconfig", lab.kubeconfig, *arguments],
        capture_output=True,
        text=True,
    )


@pytest.fixture
def pod(kube_lab, kube_namespace):
    return kube_lab.create(f"/api/v1/namespaces/{kube_namespace}/pods", POD)


@pytest.fixture
def gadgets(kube_lab, kube_namespace):
    """The name of a custom resource that may hold anything, and its path."""
    group = f"{kube_namespace}.example.com"
    kube_lab.define("gadgets", group, "Gadget")
    path = f"/apis/{group}/v1/namespaces/{kube_namespace}/gadgets"
    conditions = [
        {"type": "Ready", "status": "False"},
        {"type": "Synced", "status": "True", "observedGeneration": 1},
        {"type": "Behind", "status": "True", "observedGeneration": 0},
    ]
    head = {"apiVersion": f"{group}/v1", "kind": "Gadget", "metadata": {"name": "g"}}
    kube_lab.create(path, {**head, "spec": {"size": 3}, "status": {"conditions": conditions}})
    yield f"gadgets.{group}"
    kube_lab.delete(f"{DEFINITIONS}/gadgets.{group}")


async def test_the_first_query_fetches_the_schema_at_every_link_of_a_chain(kube_lab, kube_namespace, pod):
    async with (
        synced(kube_lab, "pods", namespaces=[kube_namespace]) as main,
        open_server(main, listen="127.0.0.1:0") as first,
        cachewatch.open_cache(cachewatch.UpstreamSource(first.url, prefix="a-")) as middle,
        open_server(middle, listen="127.0.0.1:0") as second,
        cachewatch.open_cache(cachewatch.UpstreamSource(second.url)) as last,
    ):
        await last.ready(timeout=60)
        assert len(main.list("pods")) == 1
        assert not engine_of(main).state.schemas
        for test, message in [
            ("status.phse!=Pending", 'unknown field "phse" in status; did you mean "phase"'),
            ("status.phase!=Pendng", 'did you mean "Pending"'),
            ("status!=Pending", "add one of its fields"),
            ('spec.containers[?(@.nme=="app")].image!=a', 'did you mean "name"'),
            ("spec.hostNetwork!=yes", "it is true, false"),
            ("status.phase[0]!=a", "has no parts"),
        ]:
            with pytest.raises(BadQuery, match=message):
                await last.wait_for(all_of("pods", test), timeout=60)
        for clause in ("metadata.labels.a.b/c=d", "spec.containers[0].resources.limits.cpu=1", "status.phase=Failed"):
            assert await last.wait_for(gone("pods", where=clause), timeout=60)


async def test_a_first_watch_or_request_is_checked(kube_lab, kube_namespace):
    async with (
        synced(kube_lab, "pods", "services", "secrets", namespaces=[kube_namespace]) as cache,
        open_server(cache, listen="127.0.0.1:0") as server,
        net.HTTPClient(server.url) as client,
    ):
        with pytest.raises(BadQuery, match='did you mean "spec"'):
            async with cache.watch("pods", where="spc.x=1"):
                pass
        for route in ("/v1/entities/services?", "/v1/watch?kind=secrets&"):
            assert (await client.request("GET", f"{route}where=metadata.nme=x", timeout=60)).status == 400


async def test_an_open_schema_warns_and_a_changed_one_is_renewed(kube_lab, gadgets, caplog):
    def declare(*names):
        spec = {"type": "object", "properties": {name: {"type": "integer"} for name in names}}
        schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "condition": {"type": "string"}}}}
        version = {"name": "v1", "served": True, "storage": True, "schema": schema}
        kube_lab.patch(f"{DEFINITIONS}/{gadgets}", {"spec": {"versions": [version]}})

    async with (
        synced(kube_lab, gadgets) as cache,
        open_server(cache, listen="127.0.0.1:0") as server,
        net.HTTPClient(server.url) as client,
    ):

        async def ask(clause):
            answer = await client.request("GET", f"/v1/entities/{gadgets}", params={"where": clause}, timeout=60)
            return json.loads(answer.body)

        async def until_answer(clause, key):
            with trio.fail_after(60):
                while key not in (answer := await ask(clause)):
                    for learnt in engine_of(cache).state.schemas.values():
                        learnt.tried_at -= 60 if key == "error" else 0
                    await trio.sleep(0.1)  # the server publishes a definition a little later
            return answer

        assert "warnings" not in await ask("spec.size=4")
        assert "have spec.sise" in (await ask("spec.sise=3"))["warnings"][0]
        assert "have spec.sise" in caplog.text
        async with client.stream("GET", "/v1/watch", params={"kind": gadgets, "where": "spec.sise=3"}) as stream:
            assert "have spec.sise" in json.loads((await stream.receive()).splitlines()[0])["warnings"][0]
        declare("size")
        assert 'did you mean "size"' in (await until_answer("spec.sise=3", "error"))["error"]["message"]
        assert (await ask("condition=good"))["items"] == []
        declare("size", "sise")
        assert "warnings" not in await until_answer("spec.sise=3", "items")


async def test_a_source_of_metadata_knows_nothing_else(kube_lab, kube_namespace, maps):
    kube_lab.create(maps, config_map("m"))
    async with synced(kube_lab, "configmaps", namespaces=[kube_namespace], metadata_only=True) as cache:
        assert len(cache.list("configmaps", where="metadata.name=m")) == 1
        await until(lambda: not any(each.fetching for each in engine_of(cache).state.schemas.values()))
        with pytest.raises(WaitTimeout, match="keeps only its apiVersion, kind, metadata"):
            await cache.wait_for(all_of("configmaps", "data.value!=1"), timeout=0.05)


def test_templates_print_what_kubectl_prints(kube_lab, kube_namespace, pod):
    for template in [
        r"{.metadata.labels.k\.x/y} {.metadata.labels} {.absent}|{$.spec.priority} {.spec.enableServiceLinks}",
        r'{range .spec.containers[*]}{.name}{"\t"}{.ports[*].containerPort}{"\n"}{end}',
        "{.spec.containers[-1].name} {.spec.containers[0:2].image} {.spec.containers[1,0].name}",
        """{.spec.containers[?(@.name!="app")].image} {.spec.containers[0]['name','image']} {..image}""",
        "{.spec.containers[0].ports[?(@.containerPort>79)]} {.spec.containers[?(@.ports)].name} {.metadata.labels.*}",
    ]:
        theirs = kubectl(kube_lab, "get", "pod", "web", "-n", kube_namespace, "-o", f"jsonpath={template}")
        assert Template(template).render(pod) == theirs.stdout, theirs.stderr


def test_tests_pass_when_kubectls_do(kube_lab, kube_namespace, gadgets):
    target = [f"{gadgets}/g", "-n", kube_namespace]
    gadget = json.loads(kubectl(kube_lab, "get", *target, "-o", "json").stdout)
    for test in [
        *("condition=Ready", "condition=ready=FALSE", "condition=Synced", "condition=Behind", "condition=Other=False"),
        *("jsonpath={.spec.size}=3", "jsonpath={.spec.size}", "jsonpath={.spec.other}"),
        'jsonpath={.status.conditions[?(@.type=="Ready")].status}=False',
    ]:
        theirs = kubectl(kube_lab, "wait", *target, f"--for={test}", "--timeout=0")
        assert parse_goal(test)[0].passes(gadget) == (theirs.returncode == 0), (test, theirs.stderr)
