"""Wherever the `juju` command gets through with the client's files, so do we."""

import contextlib
import socket

import pytest
import yaml

import cachewatch
from cachewatch import ConfigError, juju
from cachewatch.testing import FakeJuju
from tests.support.hosts import names
from tests.support.juju.cache import feeds
from tests.support.juju.routes import certified, cluster, relay
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("no_names")


@pytest.fixture
def no_names(monkeypatch):
    """Nothing but loopback resolves, and the environment chooses nothing."""
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name in (
        "http_proxy",
        "https_proxy",
        "no_proxy",
        "juju_model",
        "juju_controller",
        "juju_data",
        "xdg_data_home",
    ):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def port_of(fake):
    return int(fake.endpoints[0].rpartition(":")[2])


def source(fake, directory, details, **settings):
    fake.write_client_files(directory)
    path = directory / "controllers.yaml"
    files = yaml.safe_load(path.read_text())
    files["controllers"][fake.name] |= {key.replace("_", "-"): value for key, value in details.items()}
    path.write_text(yaml.safe_dump(files))
    return juju.Source.from_client_files(juju_data=directory, **{"juju_binary": "/no/such/juju"} | settings)


@contextlib.asynccontextmanager
async def reached(*arguments, **settings):
    async with cachewatch.open_cache(source(*arguments, **settings)) as cache:
        await until(lambda: names(cache, juju.Model))
        yield cache


async def error_of(*arguments, **settings):
    async with cachewatch.open_cache(source(*arguments, **settings)) as cache:
        return await until(lambda: feeds(cache)["controller"].error)


def inside(kube, **config):
    kube.proxy_config["config"] |= {key.replace("_", "-"): value for key, value in config.items()}
    return {"api_endpoints": ["controller.test:17070"], "proxy_config": kube.proxy_config}


@pytest.mark.parametrize("config", [{}, {"ca_cert": ""}], ids=["checked", "skip-tls-verify"])
async def test_a_controller_inside_kubernetes_is_watched_through_the_tunnel(tmp_path, config):
    async with FakeJuju("3.6") as fake:
        fake.add_model("shop").add_application("web", units=200)
        with cluster(port_of(fake)) as kube:
            async with reached(fake, tmp_path, inside(kube, **config), juju_binary="false") as cache:
                await until(lambda: len(cache.list(juju.Unit)) == 200)
                fake.faults.drop_connections()
                fake.add_model("later")
                await until(lambda: "later" in names(cache, juju.Model))
                assert "models" in feeds(cache)


def host_controller(lab, namespace, kubelet_port):
    """A controller's Pod and service, and for the user "nobody" the rights that Juju gives its tunnel."""
    core, rbac = f"/api/v1/namespaces/{namespace}", f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}"
    node = {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}
    node["daemonEndpoints"] = {"kubeletEndpoint": {"Port": kubelet_port}}
    lab.create("/api/v1/nodes", {"metadata": {"name": namespace}, "status": node})
    metadata = {"name": "controller-0", "labels": {"app": "controller"}}
    spec = {"nodeName": namespace, "containers": [{"name": "api", "image": "jujud"}]}
    lab.create(f"{core}/pods", {"metadata": metadata, "spec": spec})
    lab.patch(f"{core}/pods/controller-0/status", {"status": {"phase": "Running"}})
    named = {"metadata": {"name": "controller-service"}}
    lab.create(f"{core}/services", named | {"spec": {"selector": metadata["labels"], "ports": [{"port": 17070}]}})
    verbs = {"pods": ["list", "get", "watch"], "services": ["get"], "pods/portforward": ["create", "get"]}
    rules = [{"apiGroups": [""], "resources": [name], "verbs": allowed} for name, allowed in verbs.items()]
    lab.create(f"{rbac}/roles", named | {"rules": rules})
    binding = {"roleRef": {"kind": "Role", **named["metadata"]}, "subjects": [{"kind": "User", "name": "nobody"}]}
    lab.create(f"{rbac}/rolebindings", named | binding)


async def test_a_real_api_server_opens_the_tunnel_with_the_rights_that_juju_grants(tmp_path, kube_lab, kube_namespace):
    real = {"api_host": kube_lab.url, "ca_cert": kube_lab.ca_file.read_text(), "namespace": kube_namespace}
    async with FakeJuju() as fake:
        with cluster(port_of(fake)) as kubelet:
            host_controller(kube_lab, kube_namespace, kubelet.port)
            details = inside(kubelet, **real, service_account_token=kube_lab.tokens["nobody"])
            async with reached(fake, tmp_path, details) as cache:
                assert names(cache, juju.Model) == ["controller"]
    kube_lab.delete(f"/api/v1/nodes/{kube_namespace}")


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"service_account_token": "old"}, "Kubernetes answered 401"),
        ({"service": "other"}, "404 for controller-lab/services/other"),
        ({"ca_cert": FakeJuju().ca_cert}, "certificate verification failed"),
        ({"api_host": "http://127.0.0.1"}, "not an https:// address"),
        ({}, "the Pod refused"),
    ],
)
async def test_a_broken_tunnel_says_why_and_names_the_way_out(tmp_path, config, problem):
    async with FakeJuju() as fake:
        with cluster(port_of(fake)) as kube:
            kube.failure = "the Pod refused"
            error = await error_of(fake, tmp_path, inside(kube, **config))
    assert problem in error and "--via cli" in error


async def test_without_a_tunnel_the_command_is_used_and_the_log_says_so(tmp_path, caplog):
    async with FakeJuju() as fake:
        fake.write_client_files(own := tmp_path / "own")
        (binary := tmp_path / "juju").write_text(f'#!/bin/sh\nJUJU_DATA={own} exec {fake.write_command(own)} "$@"\n')
        binary.chmod(0o755)
        details = {"api_endpoints": ["controller.test:17070"], "proxy_config": {"type": "other"}}
        async with reached(fake, tmp_path, details, juju_binary=binary):
            assert "'other', is not known, so the controller is polled with the juju command" in caplog.text
        assert "`juju models` failed" in await error_of(fake, tmp_path, details, juju_binary="false")


async def test_an_address_inside_the_cluster_serves_where_the_host_routes_it(tmp_path):
    async with FakeJuju("3.6") as fake, reached(fake, tmp_path, {"proxy_config": {}}, juju_binary="false") as cache:
        assert "models" in feeds(cache)


async def test_cached_addresses_stand_in_for_dns_and_an_unreadable_endpoint_is_passed_over(tmp_path):
    async with FakeJuju() as fake:
        endpoints = ["no good", f"controller.test:{port_of(fake)}"]
        assert "cannot resolve" in await error_of(fake, tmp_path, {"api_endpoints": endpoints})
        async with reached(
            fake, tmp_path, {"api_endpoints": endpoints, "dns_cache": {"controller.test": ["127.0.0.1"]}}
        ):
            assert fake.calls["Login"]


async def test_nodes_that_a_login_lists_are_tried_when_the_known_one_is_down(tmp_path):
    async with FakeJuju(nodes=2) as fake, reached(fake, tmp_path, {"api_endpoints": fake.endpoints[:1]}) as cache:
        with fake.faults.outage(fake.endpoints[0]):
            fake.add_model("later")
            await until(lambda: "later" in names(cache, juju.Model))


@pytest.mark.parametrize("own_ca", [True, False])
async def test_an_ingress_with_a_public_name_and_a_path(tmp_path, monkeypatch, own_ca):
    context, public_ca = certified("juju.test")
    (tmp_path / "roots.pem").write_text(public_ca)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    async with FakeJuju() as fake, relay(port_of(fake), tls=context, rewrite=(b"GET /jaas/", b"GET /")) as ingress:
        details = {"api_endpoints": [f"{ingress.address}/jaas"], "ca_cert": fake.ca_cert if own_ca else ""}
        assert "/jaas: TLS certificate verification failed" in await error_of(fake, tmp_path, details)
        async with reached(fake, tmp_path, details | {"public_hostname": "juju.test"}):
            assert fake.calls["Login"]


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "http_proxy"])
async def test_a_proxy_is_used_unless_the_host_is_exempt(tmp_path, monkeypatch, variable):
    details = {"api_endpoints": ["controller.test:17070"]}
    async with FakeJuju() as fake, relay(port_of(fake), answer=b"HTTP/1.1 200 OK\r\n\r\n") as proxy:
        monkeypatch.setenv(variable, f"http://me:p%40ss@{proxy.address}")
        async with reached(fake, tmp_path, details):
            assert proxy.heads[0].startswith("CONNECT controller.test:17070 HTTP/1.1\r\n")
            assert "Proxy-Authorization: Basic bWU6cEBzcw==\r\n" in proxy.heads[0]
        monkeypatch.setenv("no_proxy", ".test")
        assert "through" not in await error_of(fake, tmp_path, details)


async def test_a_proxy_that_refuses_is_named_without_its_password(tmp_path, monkeypatch):
    async with FakeJuju() as fake, relay(port_of(fake), answer=b"HTTP/1.1 403 Forbidden\r\n\r\n") as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"me:hunter2@{proxy.address}")
        error = await error_of(fake, tmp_path, {"api_endpoints": ["controller.test:17070"]})
    assert f"(through {proxy.address}): the proxy answered 'HTTP/1.1 403" in error and "hunter2" not in error


async def test_the_files_and_the_controller_are_those_that_juju_would_choose(tmp_path, monkeypatch):
    directory = tmp_path / ".local/share/juju"
    async with FakeJuju(name="prod") as prod, FakeJuju(name="lab") as lab:
        prod.write_client_files(directory), lab.write_client_files(directory)
    monkeypatch.setenv("SNAP_REAL_HOME", str(tmp_path))
    monkeypatch.setenv("JUJU_MODEL", "prod:admin/shop")
    assert juju.Source.from_client_files().name == "prod"
    monkeypatch.setenv("JUJU_CONTROLLER", "lab")
    with pytest.raises(ConfigError, match='JUJU_MODEL names the controller "prod", but JUJU_CONTROLLER is "lab"'):
        juju.Source.from_client_files()


def test_the_identity_that_snapshots_hold_names_endpoints_as_it_always_has():
    found = juju.Source("a", endpoints=["b:1", "[::1]"], user="u", password="x").identity()
    assert found == "juju api [('::1', 17070), ('b', 1)] u None"
