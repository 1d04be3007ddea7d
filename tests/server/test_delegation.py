"""`delegate = true` and `cachewatch kubeconfig`, with a real API server, its RBAC, and kubectl."""

import base64
import contextlib
import gzip
import json
import secrets
import ssl
import subprocess
import sys

import pytest
import trio
import trustme
import yaml

import cachewatch
from cachewatch import net
from cachewatch.kubernetes import ListWatchFeed
from cachewatch.server import open_server
from cachewatch.server.kubernetes import _delegate
from tests.support.commands import cli, invoke
from tests.support.daemon import Daemon, fetch_async
from tests.support.kubernetes.lab import HOW_TO_INSTALL
from tests.support.kubernetes.watching import config_map, kube_source, open_link, synced
from tests.support.tools import find_tool, need_tool
from tests.support.waiting import PATIENCE, until

OWN_TOKEN = "the-daemons-own-token"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
MERGE = {"Content-Type": "application/merge-patch+json"}


class Site:
    """A daemon's files, and a caller with an account in one namespace of the lab."""

    def __init__(self, lab, namespace, directory):
        self.lab, self.namespace, self.directory = lab, namespace, directory
        self.maps = f"/api/v1/namespaces/{namespace}/configmaps"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(directory / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
        (directory / "token").write_text(OWN_TOKEN)
        self.tls = ssl.create_default_context(cafile=directory / "ca.pem")
        self.settings = {"tls_cert_file": directory / "server.pem", "token_file": directory / "token"}
        accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        lab.create(accounts, {"metadata": {"name": "caller"}})
        self.token = lab.create(f"{accounts}/caller/token", {"spec": {}})["status"]["token"]

    async def grant(self, *verbs, resources=("*",), **rule):
        """Returns the path of the binding, once it has taken effect."""
        base, name = f"{RBAC}/namespaces/{self.namespace}", secrets.token_hex(4)
        rule |= {"apiGroups": ["*"], "resources": resources, "verbs": verbs}
        mark = {"apiGroups": [""], "resources": [name], "verbs": ["get"]}
        self.lab.create(f"{base}/roles", {"metadata": {"name": name}, "rules": [rule, mark]})
        subjects = [{"kind": "ServiceAccount", "name": "caller", "namespace": self.namespace}]
        binding = {"metadata": {"name": name}, "subjects": subjects, "roleRef": {"kind": "Role", "name": name}}
        self.lab.create(f"{base}/rolebindings", binding)
        attributes = {"namespace": self.namespace, "resource": name, "verb": "get"}
        review = {"spec": {"user": f"system:serviceaccount:{self.namespace}:caller", "resourceAttributes": attributes}}
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        await until(lambda: self.lab.create(reviews, review)["status"]["allowed"])
        return f"{base}/rolebindings/{name}"

    @contextlib.asynccontextmanager
    async def serve(self, *resources, settings=None, delegate=True, **options):
        options |= {"namespaces": [self.namespace], "delegate": delegate}
        async with (
            synced(self.lab, *resources or ["configmaps"], **options) as self.cache,
            open_server(self.cache, listen="127.0.0.1:0", **self.settings if settings is None else settings) as server,
        ):
            self.url = server.url
            yield

    async def ask(self, path, **options):
        return await fetch_async(self.url, f"/k8s/cluster{path}", **{"token": self.token, "tls": self.tls, **options})

    async def names(self, path=None, **options):
        answer = await self.ask(path or self.maps, **options)
        assert answer.status == 200, answer.text
        return [item["metadata"]["name"] for item in answer.json()["items"]]

    async def count(self, metric):
        lines = (await fetch_async(self.url, "/metrics", token=OWN_TOKEN, tls=self.tls)).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"cachewatch_kubernetes_{metric}"))

    @contextlib.asynccontextmanager
    async def watch(self, path):
        async with net.HTTPClient(self.url, tls=self.tls, headers={"Authorization": f"Bearer {self.token}"}) as http:
            with trio.fail_after(PATIENCE):
                async with http.stream("GET", f"/k8s/cluster{path}?watch=1&resourceVersion=0") as answer:
                    assert answer.status == 200
                    yield answer

    async def kubeconfig(self, *flags, source="cluster", user=None, **options):
        own = self.lab.write_kubeconfig(self.directory / "own", user=user or {"token": self.token})
        reach = ("--server", self.url, "--ca-cert-file", self.directory / "ca.pem")
        command = await cli("kubeconfig", source, *reach, *flags, env={"KUBECONFIG": own}, **options)
        (self.directory / "cached.yaml").write_text(command.stdout)
        return command

    async def kubectl(self, *arguments, stdin=b"", code=0):
        need_tool("kubectl", HOW_TO_INSTALL)
        command = [find_tool("kubectl"), "--kubeconfig", self.directory / "cached.yaml", "-n", self.namespace]
        with trio.fail_after(PATIENCE):
            done = await trio.run_process(
                [*command, *arguments],
                stdin=stdin,
                capture_stdout=True,
                stderr=subprocess.STDOUT,
                check=False,
                env={"HOME": str(self.directory)},
            )
        assert done.returncode == code, done.stdout
        return done.stdout.decode()


@pytest.fixture
def site(kube_lab, kube_namespace, tmp_path):
    kube_lab.create(f"/api/v1/namespaces/{kube_namespace}/configmaps", config_map("first"))
    return Site(kube_lab, kube_namespace, tmp_path)


async def test_kubectl_reads_from_the_cache_and_writes_to_the_cluster(site):
    await site.grant("*", resources=["configmaps", "events"])
    manifest = json.dumps({"apiVersion": "v1", "kind": "ConfigMap", **config_map("applied")}).encode()
    async with site.serve("configmaps", "pods"):
        printed = await site.kubeconfig("--token-file", site.directory / "token")
        assert OWN_TOKEN not in printed.stdout
        assert site.lab.tokens["admin"] not in printed.stdout
        assert "first" in await site.kubectl("get", "cm")
        assert await site.count('forwarded_total{source="cluster",verb="list"') == 0
        assert ':caller" cannot list resource "pods"' in await site.kubectl("get", "pods", code=1)
        assert "created" in await site.kubectl("apply", "-f", "-", stdin=manifest)
        assert "value:\n----\n1" in await site.kubectl("describe", "cm", "applied")
        await site.kubectl("delete", "cm", "applied")
        assert "NotFound" in await site.kubectl("get", "cm", "applied", code=1)


async def test_kubectl_is_told_why_it_cannot_exec(site):
    await site.grant("*")
    pod = {"metadata": {"name": "web"}, "spec": {"containers": [{"name": "web", "image": "web"}]}}
    site.lab.create(f"/api/v1/namespaces/{site.namespace}/pods", pod)
    async with site.serve("pods"):
        await site.kubeconfig()
        assert "use the cluster's own address" in await site.kubectl("exec", "web", "--", "true", code=1)
        assert (await site.ask(f"/api/v1/namespaces/{site.namespace}/pods/web/log")).status == 204


async def test_rbac_decides_by_verb_and_name_and_is_asked_once(site):
    site.lab.create(site.maps, config_map("second"))
    await site.grant("get", "list", resourceNames=["first"])
    async with site.serve():
        for _ in range(3):
            assert await site.names(fieldSelector="metadata.name=first") == ["first"]
        assert (await site.count("reviews"), await site.count("forwarded")) == (1, 0)
        assert (await site.ask(f"{site.maps}/first")).status == 200
        for path in ("", "/second", "/absent", "?watch=1&fieldSelector=metadata.name=first"):
            assert (await site.ask(site.maps + path)).status == 403
        assert (await site.ask(f"{site.maps}/first", token=site.lab.tokens["nobody"])).status == 403


async def test_each_kind_of_token_opens_only_its_own_routes(site, caplog):
    caplog.set_level("DEBUG")
    await site.grant("*")
    async with site.serve():
        for token in (None, OWN_TOKEN):
            for path in (site.maps, "/version"):
                assert (await site.ask(path, token=token)).status == 401
        assert (await site.count("reviews"), await site.count("forwarded")) == (0, 0)
        assert (await site.ask(site.maps, token="not-a-token")).status == 401
        assert await site.names() == ["first"]
        for path in ("/v1/entities/configmaps", "/v1/watch", "/metrics", "/k8s/other/version"):
            assert (await fetch_async(site.url, path, token=site.token, tls=site.tls)).status == 401
    assert not any(token in caplog.text for token in (site.token, OWN_TOKEN, "not-a-token"))


async def test_nothing_of_the_daemons_identity_is_forwarded(site):
    def encoded(pem):
        return base64.b64encode(pem.bytes()).decode()

    certificate = site.lab.ca.issue_cert("daemon", common_name="daemon", organization_name="system:masters")
    user = {
        "client-certificate-data": encoded(certificate.cert_chain_pems[0]),
        "client-key-data": encoded(certificate.private_key_pem),
        "as": "reader",
        "as-groups": ["system:masters"],
    }
    async with site.serve(kubeconfig=site.lab.write_kubeconfig(site.directory / "daemon", user=user)):
        assert (await site.ask(site.maps)).status == 403
        assert (await site.ask(f"{site.maps}/first", method="DELETE")).status == 403
        who = await site.ask("/apis/authentication.k8s.io/v1/selfsubjectreviews", method="POST", body="{}")
        assert who.json()["status"]["userInfo"]["username"].endswith(":caller")


async def test_the_cluster_judges_impersonation(site):
    await site.grant("list")
    admin = site.lab.tokens["admin"]
    async with site.serve():
        assert await site.names() == await site.names(token=admin) == ["first"]
        assert (await site.ask(site.maps, headers={"Impersonate-User": "admin"})).status == 403
        assert (await site.ask(site.maps, token=admin, headers={"Impersonate-User": "nobody"})).status == 403


@pytest.mark.parametrize("resource", ["configmaps", "serviceaccounts"], ids=["cached", "forwarded"])
async def test_a_watch_ends_when_its_right_is_removed(site, monkeypatch, resource):
    monkeypatch.setattr(_delegate, "REMEMBERED", 0.1)
    binding = await site.grant("watch")
    async with site.serve(), site.watch(f"/api/v1/namespaces/{site.namespace}/{resource}") as watch:
        assert json.loads((await watch.receive_lines())[0])["type"] == "ADDED"
        site.lab.delete(binding)
        if resource == "configmaps":
            assert json.loads(await watch.read())["object"]["code"] == 403
        else:
            with pytest.raises(net.NetworkError):
                await watch.read()


async def test_a_read_that_cannot_be_checked_is_refused(site, monkeypatch):
    monkeypatch.setattr(_delegate, "REMEMBERED", 0)
    monkeypatch.setattr(_delegate, "_PATIENCE", 2)
    await site.grant("list", "watch")
    async with (
        open_link(site.lab, site.directory) as link,
        site.serve(kubeconfig=link.kubeconfig),
        site.watch(site.maps) as watch,
    ):
        await watch.receive_lines()
        link.allowance = 0
        link.cut()
        assert (await site.ask(site.maps)).status == 503
        assert json.loads(await watch.read())["object"]["code"] == 503


async def test_verdicts_are_bounded(site, monkeypatch):
    monkeypatch.setattr(_delegate, "MAX_REVIEWS", 2)
    await site.grant("get")
    async with site.serve():
        for name in "abca":
            assert (await site.ask(f"{site.maps}/{name}")).status == 404
        assert await site.count("reviews") == 4


@pytest.mark.parametrize("write", ["create", "patch", "delete", "delete all", "finalize", "scale", "evict"])
async def test_a_caller_reads_its_own_write_while_the_cache_lags(site, monkeypatch, write):
    await site.grant("*")
    pods, sets = (f"{api}/namespaces/{site.namespace}" for api in ("/api/v1", "/apis/apps/v1"))
    pods, sets = f"{pods}/pods", f"{sets}/replicasets"
    template = {"metadata": {"name": "a", "labels": {"a": "b"}}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    site.lab.create(pods, template)
    site.lab.create(
        sets, {"metadata": {"name": "a"}, "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}}
    )
    site.lab.create(site.maps, config_map("held", finalizers=["example.com/hold"]))
    site.lab.delete(f"{site.maps}/held")
    method, collection, rest, body = {
        "create": ("POST", site.maps, "", config_map("new")),
        "patch": ("PATCH", site.maps, "/first", {"data": {"value": "2"}}),
        "delete": ("DELETE", site.maps, "/first", {}),
        "delete all": ("DELETE", site.maps, "", {}),
        "finalize": ("PATCH", site.maps, "/held", {"metadata": {"finalizers": None}}),
        "scale": ("PATCH", sets, "/a/scale", {"spec": {"replicas": 3}}),
        "evict": ("POST", pods, "/a/eviction", {"apiVersion": "policy/v1", "kind": "Eviction", **config_map("a")}),
    }[write]

    def versions(listing):
        return [item["metadata"]["resourceVersion"] for item in listing["items"]]

    async with site.serve("configmaps", "pods", "replicasets"):
        before = versions(site.lab.get(collection))
        monkeypatch.setattr(ListWatchFeed, "deliver", lambda *_: trio.sleep_forever())
        headers = MERGE if method == "PATCH" else {"Content-Type": "application/json"}
        assert (await site.ask(collection + rest, method=method, body=json.dumps(body), headers=headers)).status < 300
        assert versions((await site.ask(collection)).json()) == versions(site.lab.get(collection)) != before


async def test_reads_return_to_the_cache_once_it_has_the_write(site):
    await site.grant("*")
    async with site.serve():
        await site.ask(site.maps, method="POST", body=json.dumps(config_map("new")))
        await until(lambda: len(site.cache.list("configmaps")) == 2)
        assert await site.names() == ["first", "new"]
        assert await site.count("forwarded") == 1


async def test_pages_go_on_where_they_began(site):
    await site.grant("*")
    site.lab.create(site.maps, config_map("second"))
    async with site.serve():
        tokens = [(await site.ask(site.maps, limit=1)).json(), site.lab.get(f"{site.maps}?limit=1")]
        await site.ask(f"{site.maps}/second", method="DELETE")
        for page in tokens:
            assert await site.names(**{"continue": page["metadata"]["continue"]}) == ["second"]


async def test_bodies_pass_up_to_the_servers_own_limit(site):
    await site.grant("*")
    secrets_path = f"/api/v1/namespaces/{site.namespace}/secrets"
    data = {"key": base64.b64encode(bytes(1_000_000)).decode()}
    body = json.dumps({"metadata": {"name": "large"}, "data": data})
    async with site.serve("secrets"):
        assert (await site.ask(secrets_path, method="POST", body=body)).status == 201
        answer = await site.ask(f"{secrets_path}/large", headers={"Accept-Encoding": "gzip"})
        assert json.loads(gzip.decompress(answer.body))["data"] == data
        answer = await site.ask(f"{secrets_path}/large", headers={"Accept-Encoding": "gzip;q=0"})
        assert json.loads(answer.body)["data"] == data
        refused = await site.ask(secrets_path, method="POST", body=b" " * (3 * 2**20 + 1))
        assert refused.json()["reason"] == "RequestEntityTooLarge"


async def test_only_the_sources_server_is_asked_and_only_with_known_headers(site, nursery):
    heads = []

    async def redirect(stream):
        with contextlib.suppress(trio.BrokenResourceError):
            heads.append((await stream.receive_some()).decode().lower())
            moved = f"HTTP/1.1 302 Found\r\nLocation: {site.lab.url}/version\r\nConnection: close\r\nContent-Length: 0"
            await stream.send_all(f"{moved}\r\n\r\n".encode())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    site.lab.ca.issue_cert("127.0.0.1").configure_cert(context)
    (listener,) = await trio.open_ssl_over_tcp_listeners(0, context, host="127.0.0.1")
    nursery.start_soon(trio.serve_listeners, redirect, [listener])
    server = f"https://127.0.0.1:{listener.transport_listener.socket.getsockname()[1]}/clusters/one"
    kubeconfig = site.lab.write_kubeconfig(site.directory / "moved", cluster={"server": server})
    async with (
        cachewatch.open_cache(kube_source(site.lab, kubeconfig=kubeconfig, delegate=True)) as cache,
        open_server(cache, listen="127.0.0.1:0", **site.settings) as served,
    ):
        site.url = served.url
        for path in ("/../two/version", "/%2e%2e/two", "/api/..%2f..%2ftwo", "//127.0.0.1/version", "/..\\two"):
            assert (await site.ask(path)).status == 400
        extra = {"Cookie": "a=b", "X-Remote-User": "admin", "Proxy-Authorization": "a", "TE": "trailers"}
        assert (await site.ask("/version?a=%2F", headers=extra)).status == 502
    ((first, *lines),) = [head.strip().splitlines() for head in heads if site.token.lower() in head]
    assert first == "get /clusters/one/version?a=%2f http/1.1"
    assert {line.split(":")[0] for line in lines} == {
        "host",
        "user-agent",
        "accept",
        "accept-encoding",
        "authorization",
    }


async def test_a_replica_serves_under_its_own_tokens(site):
    await site.grant("*")
    async with site.serve():
        reach = {"token_file": site.directory / "token", "ca_cert_file": site.directory / "ca.pem"}
        async with (
            cachewatch.open_cache(cachewatch.UpstreamSource(site.url, **reach)) as replica,
            open_server(replica, listen="127.0.0.1:0", **site.settings) as server,
        ):
            await replica.ready()
            site.url = server.url
            assert (await site.ask(site.maps)).status == 401
            assert (await site.ask(f"{site.maps}/first", method="DELETE", token=OWN_TOKEN)).status == 405
            assert "needs a token" in (await site.kubeconfig(code=4)).stderr
            await site.kubeconfig("--token-file", site.directory / "token")
            assert "first" in await site.kubectl("get", "cm")


async def test_it_needs_tls_on_both_sides(site):
    config = site.directory / "cachewatch.toml"
    source = f'type = "kubernetes"\nresources = ["pods"]\nkubeconfig = "{site.lab.kubeconfig}"\ndelegate = true'
    config.write_text(f"[sources.cluster]\n{source}\n")
    for command in ("check", "serve"):
        assert "sources.cluster.delegate" in (stderr := invoke(command, config, code=2).stderr)
        assert "tls_cert_file" in stderr
    async with synced(site.lab, delegate=True) as cache:
        with pytest.raises(cachewatch.ConfigError, match="tls_cert_file"):
            async with open_server(cache, listen="127.0.0.1:0"):
                pass
    plain = site.lab.write_kubeconfig(site.directory / "plain", cluster={"server": f"http://127.0.0.1:{site.lab.port}"})
    with pytest.raises(cachewatch.ConfigError, match="https://"):
        kube_source(site.lab, kubeconfig=plain, delegate=True)


@pytest.mark.parametrize("tls", [False, True])
async def test_the_kubeconfig_of_an_open_daemon_holds_no_token(site, tls):
    async with site.serve(delegate=False, settings={"tls_cert_file": site.directory / "server.pem"} if tls else {}):
        assert OWN_TOKEN not in (await site.kubeconfig("--token-file", site.directory / "token")).stdout
        assert "first" in await site.kubectl("get", "cm")
        assert 'no source "other"' in (await site.kubeconfig(source="other", code=2)).stderr


async def test_kubeconfig_does_not_wait_for_the_first_sync(site):
    async with (
        cachewatch.open_cache(kube_source(site.lab, context="nobody")) as cache,
        open_server(cache, listen="127.0.0.1:0") as server,
    ):
        site.url = server.url
        printed = await site.kubeconfig()
    assert "not ready" in printed.stderr
    assert yaml.safe_load(printed.stdout)["clusters"][0]["cluster"] == {"server": f"{server.url}/k8s/cluster"}


async def test_kubeconfig_warns_that_kubectl_sends_no_token_in_the_clear(site):
    async with site.serve(delegate=False, settings={"token_file": site.directory / "token"}):
        assert "plain http" in (await site.kubeconfig("--token-file", site.directory / "token")).stderr


async def test_kubeconfig_keeps_a_plugin_and_refuses_a_certificate(site):
    await site.grant("list")
    version = "client.authentication.k8s.io/v1"
    issued = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": site.token}})
    plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", f"print({issued!r})"]}
    plugin["interactiveMode"] = "Never"
    certificate = {"client-certificate": "mine.crt", "client-key": "mine.key"}
    async with site.serve():
        assert "client certificate" in (await site.kubeconfig(user=certificate, code=2)).stderr
        printed = await site.kubeconfig(user={"exec": plugin, **certificate})
        assert yaml.safe_load(printed.stdout)["users"][0]["user"] == {"exec": plugin}
        assert "first" in await site.kubectl("get", "cm")


async def test_a_daemon_delegates_after_a_reload_only_if_it_has_tls(site):
    await site.grant("list")
    config = site.directory / "cachewatch.toml"
    tls = 'tls_cert_file = "server.pem"\n'
    source = f'[sources.cluster]\ntype = "kubernetes"\nresources = ["cm"]\nkubeconfig = "{site.lab.kubeconfig}"\n'
    for start, status in ((tls, 200), ("", 403)):
        config.write_text(start + source)
        async with Daemon(config, tls=site.tls) as daemon:
            config.write_text(f"{tls}{source}delegate = true\n")
            assert "restarted cluster" in await daemon.aio.reload()
            site.url = daemon.url
            assert (await site.ask(site.maps)).status == status
            assert (await site.ask(site.maps, token=site.lab.tokens["nobody"])).status == 403
        assert site.token not in daemon.log


async def test_other_routes_are_not_left_open_to_those_whom_rbac_refuses(site, caplog):
    tls = {"tls_cert_file": site.directory / "server.pem"}
    config = site.directory / "cachewatch.toml"
    top = 'listen = "0.0.0.0:0"\nallow_anonymous = true\ntls_cert_file = "server.pem"'
    source = f'type = "kubernetes"\nresources = ["pods"]\nkubeconfig = "{site.lab.kubeconfig}"\ndelegate = true'
    config.write_text(f"{top}\n[sources.cluster]\n{source}\n")
    assert "needs token_file" in invoke("check", config, code=2).stderr
    async with site.serve():
        assert "set token_file" not in caplog.text
    async with site.serve(settings=tls):
        assert "could read all of the source at /v1/; set token_file" in caplog.text
