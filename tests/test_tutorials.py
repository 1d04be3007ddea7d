"""The tutorials and the README's commands, followed as written. The operator's tutorial is tested with its example."""

import json
from itertools import pairwise

import pytest

from cachewatch.testing import FakeJuju, in_a_thread
from tests.support.daemon import Daemon, free_ports
from tests.support.docs import Tutorial, blocks
from tests.support.kubernetes.lab import HOW_TO_INSTALL, make_pod
from tests.support.tools import need_tool
from tests.support.waiting import eventually


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "empty").mkdir()
    return tmp_path / "empty"


@pytest.fixture
def on_a_cluster(crash_lab, folder, tmp_path):
    """A reader of a tutorial, with a namespace and a port of their own."""
    need_tool("kubectl", HOW_TO_INSTALL)
    for name in ("curl", "openssl"):
        need_tool(name, f"apt-get install {name}")
    [port] = map(str, free_ports(1))
    replace = {"shop": f"shop-{port}", "8000": port, "9470": port}
    with Tutorial(folder, replace, KUBECONFIG=crash_lab.kubeconfig, KUBECACHEDIR=tmp_path / "kubectl") as reader:
        yield reader, replace["shop"], f"127.0.0.1:{port}"


def test_waiting_for_a_juju_deployment(folder, tmp_path):
    (tmp_path / "juju").mkdir()
    with Tutorial(folder, JUJU_DATA=tmp_path / "juju") as reader:
        *steps, edit = blocks("tutorials/juju-wait.md")
        for step in steps:
            reader.take(step)
        assert reader.installs == ["../cachewatch", "pytest"]

        old, new = (line[1:] for line in edit.text.splitlines())
        test = folder / "test_shop.py"
        test.write_text(test.read_text().replace(old, new))
        with in_a_thread(FakeJuju(name="prod")) as real:
            shop = real.add_model("shop")
            shop.add_application("web", units=2)
            shop.add_application("only-here", units=1)
            real.write_client_files(tmp_path / "juju")
            assert "only-here/0 active" in reader.shell("pytest -qs test_shop.py")


def test_embedding_a_pod_cache_in_a_web_app(on_a_cluster, crash_lab):
    reader, _, address = on_a_cluster
    reader.follow("tutorials/web-app.md")
    assert reader.installs == ["../cachewatch", "fastapi", "uvicorn"]
    assert reader.shell(f"curl -s -w ' %{{http_code}}' -X PUT {address}/pods/absent/team/red").endswith(" 404")

    crash_lab.stop_api()
    during_an_outage = {"stale": True, "teams": {"web": "blue"}}
    eventually(lambda: json.loads(reader.shell(f"curl -s {address}/pods")) == during_an_outage)

    address = f"127.0.0.1:{(port := free_ports(1)[0])}"
    reader.shell(f"uvicorn app:app --port {port} &")
    for route in ("readyz", "pods"):
        ask = f"curl -s -w ' %{{http_code}}' {address}/{route} || true"
        eventually(lambda ask=ask: reader.shell(ask).endswith(" 503"))


def test_putting_a_shared_cache_in_front_of_a_cluster(on_a_cluster, crash_lab):
    reader, namespace, _ = on_a_cluster
    reader.follow("tutorials/shared-cache.md")
    assert reader.installs == ["../cachewatch"]

    cached = f"kubectl --kubeconfig cached.yaml -n {namespace}"
    assert "read-only" in reader.shell(f"! {cached} delete pod web")
    assert "services" in reader.shell(f"! {cached} get services")
    assert "logged in" in reader.shell(f"! {cached} get pods --token wrong")

    crash_lab.stop_api()
    eventually(lambda: "Warning" in (output := reader.shell(f"{cached} get pods")) and "\nweb " in output)


def readme_example(containing):
    """Its block, and the next."""
    return next(pair for pair in pairwise(blocks("../README.md")) if containing in pair[0].text)


def test_the_readme_finds_the_demos_incident(folder):
    with Daemon("--demo") as daemon, Tutorial(folder, CACHEWATCH_SERVER=daemon.url) as reader:
        daemon.wait_ready()
        commands, output = readme_example("--at")
        reader.take(commands)
        reader.take(output)
        assert output.language == "text"


def beside_a_daemon(folder, replace, **environment):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    replace = replace | {" &": f" --listen {address} &"}
    return Tutorial(folder, replace, CACHEWATCH_SERVER=f"http://{address}", **environment)


def test_the_readme_lets_kubectl_read_from_the_cache(crash_lab, folder, tmp_path):
    need_tool("kubectl", HOW_TO_INSTALL)
    namespace = crash_lab.namespace()
    crash_lab.create(f"/api/v1/namespaces/{namespace}/pods", make_pod(0) | {"metadata": {"name": "web"}})
    with beside_a_daemon(folder, {}, KUBECONFIG=crash_lab.kubeconfig, KUBECACHEDIR=tmp_path / "kubectl") as reader:
        reader.take(readme_example("kubectl")[0])
    assert [namespace, "web"] in [line.split()[:2] for line in reader.output.splitlines()]


def test_the_readme_lets_jujus_clients_read_from_the_cache(folder):
    """python-libjuju stands in for the `juju` command, whose recorded requests are tested with the served API."""
    (folder / "cachewatch.toml").write_text('[sources.prod]\ntype = "demo"\napi_listen = "127.0.0.1:0"\n')
    (folder / "status.py").write_text(
        "import asyncio, sys, juju.model\n"
        "async def main():\n"
        "    await (model := juju.model.Model()).connect(f'prod:admin/{sys.argv[2]}')\n"
        "    print(*(await model.get_status()).applications)\n"
        "    await model.disconnect()\n"
        "asyncio.run(main())\n"
    )
    with beside_a_daemon(folder, {"juju status": "python status.py"}) as reader:
        reader.take(readme_example("juju-data")[0])
    assert {"checkout", "mysql"} <= set(reader.output.split())
