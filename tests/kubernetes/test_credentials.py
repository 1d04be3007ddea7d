"""Each way to log in, against a real server."""

import base64
import json
import logging
import sys

import pytest
import trustme

import cachewatch
from cachewatch import kubernetes
from cachewatch.kubernetes.api import _kubeconfig
from cachewatch.kubernetes.api._answers import AlreadyExists, Conflict, Denied, Invalid, NotFound
from cachewatch.kubernetes.api._client import Client
from tests.support.hosts import feed_of, names
from tests.support.kubernetes.scripted import reply, status
from tests.support.kubernetes.watching import config_map, kube_source, open_link, synced, until_equal
from tests.support.waiting import until

RBAC = "/apis/rbac.authorization.k8s.io/v1"
PLUGIN = """
import json, os, pathlib, sys
folder = pathlib.Path(os.environ["FOLDER"])
with (folder / "calls").open("a") as calls:
    print(os.environ["KUBERNETES_EXEC_INFO"], file=calls)
print(json.dumps({"kind": "ExecCredential", "status": json.loads((folder / sys.argv[1]).read_text())}))
"""


def encoded(blob):
    return base64.b64encode(blob.bytes()).decode()


def admin_certificate(lab):
    return lab.ca.issue_cert("admin.test", common_name="admin", organization_name="system:masters")


def with_plugin(lab, folder, issued):
    (folder / "plugin").write_text(f"#!{sys.executable}{PLUGIN}")
    (folder / "plugin").chmod(0o700)
    (folder / "issued").write_text(json.dumps(issued))
    variables = [{"name": "FOLDER", "value": str(folder)}]
    plugin = {"command": "./plugin", "args": ["issued"], "env": variables, "provideClusterInfo": True}
    return lab.write_kubeconfig(folder / "config", user={"exec": plugin})


def grant(lab, namespace, subject, verbs, **limits):
    rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": verbs, **limits}
    name = "-".join([subject["name"], *verbs])
    lab.create(f"{RBAC}/namespaces/{namespace}/roles", {"metadata": {"name": name}, "rules": [rule]})
    binding = {"metadata": {"name": name}, "subjects": [subject], "roleRef": {"kind": "Role", "name": name}}
    lab.create(f"{RBAC}/namespaces/{namespace}/rolebindings", binding)


async def who_am_i(client):
    reviews = await client.resource("selfsubjectreviews")
    return (await client.call("create", reviews, body={}))["status"]["userInfo"]


async def test_a_missing_right_is_named_after_one_attempt(kube_lab, kube_namespace):
    source = kube_source(kube_lab, "cm", context="nobody", namespaces=[kube_namespace])
    async with cachewatch.open_cache(source) as cache:
        error = await until(lambda: feed_of(cache).error)
        assert error.startswith(f"cannot list configmaps in {kube_namespace}: 403 Forbidden")
        assert feed_of(cache).restarts == 0


async def test_list_and_watch_are_all_the_rights_needed_and_granting_heals(kube_lab, kube_namespace, maps, impatient):
    nobody = {"kind": "User", "name": "nobody"}
    grant(kube_lab, kube_namespace, nobody, ["list"])
    source = kube_source(kube_lab, "cm", context="nobody", namespaces=[kube_namespace])
    async with cachewatch.open_cache(source) as cache:
        await until(lambda: f"cannot watch configmaps in {kube_namespace}: 403" in (feed_of(cache).error or ""))
        kube_lab.create(maps, config_map("a"))
        assert cache.list("cm").stale
        grant(kube_lab, kube_namespace, nobody, ["watch"])
        await until_equal(cache, "cm", kube_lab, maps)


async def test_a_401_names_the_resource_and_heals_when_the_kubeconfig_is_mended(kube_lab, tmp_path, impatient):
    config = kube_lab.write_kubeconfig(tmp_path / "config", user={"token": "wrong"})
    async with cachewatch.open_cache(kube_source(kube_lab, "nodes", kubeconfig=config)) as cache:
        assert await until(lambda: feed_of(cache).error) == "cannot discover nodes: 401 Unauthorized"
        kube_lab.write_kubeconfig(config)
        await until(lambda: feed_of(cache).state == "live")


async def test_a_token_swapped_by_symlink_is_used_at_once_and_never_logged(api, tmp_path, caplog):
    caplog.set_level(logging.NOTSET + 1)
    for name in ("old", "new"):
        (tmp_path / name).write_text(f"{name}-s3cret\n")
    (tmp_path / "token").symlink_to("old")
    config = json.loads(api.kubeconfig.read_text())
    config["contexts"][0]["context"]["user"] = "u"
    api.kubeconfig.write_text(json.dumps(config | {"users": [{"name": "u", "user": {"tokenFile": "token"}}]}))
    api.script["list", "pods"].append(reply(401, status(401, "Unauthorized")))  # over http://, it must ask
    async with synced(api) as cache:
        await until(api.watching)
        (tmp_path / "next").symlink_to("new")
        (tmp_path / "next").replace(tmp_path / "token")
        api.script["watch", "pods"].append(reply(401, status(401, "Unauthorized")))
        api.send(None)
        api.put("a")
        await until(lambda: names(cache, "pods") == ["a"])
        assert feed_of(cache).restarts == 0
    used = [request.headers["authorization"] for request in api.seen("watch")]
    assert used == ["Bearer old-s3cret", "Bearer old-s3cret", "Bearer new-s3cret"]
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(("user", "sent"), [("system:anonymous", [None, "Bearer t"]), ("the-proxy", [None])])
async def test_a_local_http_server_that_forbids_the_anonymous_gets_the_token(api, user, sent):
    config = json.loads(api.kubeconfig.read_text())
    config["contexts"][0]["context"]["user"] = "u"
    api.kubeconfig.write_text(json.dumps(config | {"users": [{"name": "u", "user": {"token": "t"}}]}))
    message = f'pods is forbidden: User "{user}" cannot list resource "pods" in API group "" at the cluster scope'
    api.script["list", "pods"] += [reply(403, status(403, "Forbidden", message=message))] * 2
    async with Client(api.kubeconfig) as client:
        with pytest.raises(Denied):
            await client.fetch("list pods", "/api/v1/pods", {})
    assert [request.headers.get("authorization") for request in api.seen("list")] == sent


@pytest.mark.parametrize("inline", [True, False])
async def test_a_client_certificate_logs_in(kube_lab, tmp_path, inline):
    leaf = admin_certificate(kube_lab)
    leaf.cert_chain_pems[0].write_to_path(tmp_path / "me.crt")
    leaf.private_key_pem.write_to_path(tmp_path / "me.key")
    user = {"client-certificate": "me.crt", "client-key": "me.key"}
    if inline:
        user = {
            "client-certificate-data": encoded(leaf.cert_chain_pems[0]),
            "client-key-data": encoded(leaf.private_key_pem),
        }
    async with Client(kube_lab.write_kubeconfig(tmp_path / "config", user=user)) as client:
        assert (await who_am_i(client))["username"] == "admin"


async def test_a_plugin_is_run_once_for_all_feeds(kube_lab, kube_namespace, tmp_path):
    leaf = admin_certificate(kube_lab)
    pems = {"clientCertificateData": leaf.cert_chain_pems[0], "clientKeyData": leaf.private_key_pem}
    config = with_plugin(kube_lab, tmp_path, {key: pem.bytes().decode() for key, pem in pems.items()})
    async with synced(kube_lab, "pods", "cm", "secrets", namespaces=[kube_namespace], kubeconfig=config):
        [call] = (tmp_path / "calls").read_text().splitlines()
    assert json.loads(call)["spec"]["cluster"]["server"] == kube_lab.url


async def test_a_plugin_is_run_again_on_expiry(kube_lab, tmp_path):
    expired = {"token": kube_lab.tokens["nobody"], "expirationTimestamp": "2020-01-01T00:00:00Z"}
    async with Client(with_plugin(kube_lab, tmp_path, expired)) as client:
        assert (await who_am_i(client))["username"] == "nobody"
        (tmp_path / "issued").write_text(json.dumps({"token": kube_lab.tokens["admin"]}))
        assert (await who_am_i(client))["username"] == "admin"


async def test_a_plugin_is_run_again_after_a_401(kube_lab, tmp_path):
    async with Client(with_plugin(kube_lab, tmp_path, {"token": "revoked"})) as client:
        await client.session.current()
        (tmp_path / "issued").write_text(json.dumps({"token": kube_lab.tokens["admin"]}))
        assert (await who_am_i(client))["username"] == "admin"


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ({"command": "./absent", "installHint": "Get it."}, "No such file or directory. Get it."),
        ({"command": "sh", "args": ["-c", "echo s3cret; echo log in >&2; exit 3"]}, "ended with status 3: log in"),
        ({"command": "echo", "args": ["s3cret"]}, "did not print an ExecCredential"),
    ],
)
async def test_a_failing_plugin_is_explained_without_its_output(kube_lab, tmp_path, plugin, message):
    config = kube_lab.write_kubeconfig(tmp_path / "config", user={"exec": plugin})
    async with cachewatch.open_cache(kube_source(kube_lab, kubeconfig=config)) as cache:
        error = await until(lambda: feed_of(cache).error)
    assert message in error
    assert "s3cret" not in error


async def test_a_proxy_and_a_server_name_are_used(kube_lab, tmp_path):
    async with open_link(kube_lab, tmp_path) as link:
        cluster = {"proxy-url": f"http://{link.address}", "tls-server-name": "kube.test"}
        async with Client(kube_lab.write_kubeconfig(tmp_path / "config", cluster=cluster)) as client:
            assert (await who_am_i(client))["username"] == "admin"
    assert set(link.tunnels) == {f"127.0.0.1:{kube_lab.port}"}


@pytest.mark.parametrize(
    "cluster",
    [{"tls-server-name": "other.test"}, {"certificate-authority-data": encoded(trustme.CA().cert_pem)}],
    ids=["name", "authority"],
)
async def test_a_server_that_is_not_the_expected_one_is_refused(kube_lab, tmp_path, cluster):
    async with Client(kube_lab.write_kubeconfig(tmp_path / "config", cluster=cluster)) as client:
        with pytest.raises(cachewatch.NeedsAttention, match="certificate verification failed"):
            await who_am_i(client)


async def test_impersonation_is_not_dropped(kube_lab, tmp_path):
    user = {"token": kube_lab.tokens["admin"], "as": "viewer", "as-groups": ["one", "two"]}
    async with Client(kube_lab.write_kubeconfig(tmp_path / "config", user=user)) as client:
        me = await who_am_i(client)
    assert (me["username"], me["groups"][:2]) == ("viewer", ["one", "two"])


async def test_in_a_pod_the_service_account_is_used(kube_lab, kube_namespace, maps, tmp_path, monkeypatch, impatient):
    accounts = f"/api/v1/namespaces/{kube_namespace}/serviceaccounts"
    kube_lab.create(accounts, {"metadata": {"name": "me"}})
    grant(kube_lab, kube_namespace, {"kind": "ServiceAccount", "name": "me"}, ["list", "watch"])
    (tmp_path / "token").write_text(kube_lab.create(f"{accounts}/me/token", {"spec": {}})["status"]["token"])
    kube_lab.ca.cert_pem.write_to_path(tmp_path / "ca.crt")
    kube_lab.create(maps, config_map("a"))
    monkeypatch.setattr(_kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(kube_lab.port))
    async with cachewatch.open_cache(kubernetes.Source(resources=["cm"], namespaces=[kube_namespace])) as cache:
        await until_equal(cache, "cm", kube_lab, maps)


async def test_the_client_has_every_verb_and_typed_errors(kube_lab, kube_namespace):
    async with Client(kube_lab.kubeconfig) as client, Client(kube_lab.kubeconfig, "nobody") as nobody:
        where = (await client.resource("cm"), kube_namespace)
        first = await client.call("create", *where, body=config_map("a"))
        await client.call("patch", *where, "a", body={"data": {"value": "2"}})
        await client.call("json-patch", *where, "a", body=[{"op": "add", "path": "/data/b", "value": "3"}])
        applied = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"c": "4"}}
        await client.call("apply", *where, "a", body=applied)
        assert (await client.call("get", *where, "a"))["data"] == {"value": "2", "b": "3", "c": "4"}
        for cls, code, reason, request in [
            (AlreadyExists, 409, "AlreadyExists", lambda: client.call("create", *where, body=config_map("a"))),
            (Conflict, 409, "Conflict", lambda: client.call("update", *where, "a", body=first)),
            (Invalid, 422, "Invalid", lambda: client.call("create", *where, body=config_map("_"))),
            (NotFound, 404, "NotFound", lambda: client.call("delete", *where, "a?b")),
            (Denied, 403, "Forbidden", lambda: nobody.call("list", *where)),
        ]:
            with pytest.raises(cls) as raised:
                await request()
            assert (raised.value.code, raised.value.reason) == (code, reason)
        for name in (None, "", "..", "a/status"):
            with pytest.raises(ValueError, match="name"):
                await client.call("delete", *where, name)
        await client.call("delete", *where, "a")
        assert (await client.call("list", *where))["items"] == []


async def test_rights_to_one_object_by_name_are_enough_to_resume(kube_lab, kube_namespace, maps, tmp_path):
    grant(kube_lab, kube_namespace, {"kind": "User", "name": "nobody"}, ["list", "watch"], resourceNames=["mine"])
    kube_lab.create(maps, config_map("mine"))
    options = {"context": "nobody", "namespaces": [kube_namespace], "field_selector": "metadata.name=mine"}
    for _ in range(2):
        async with cachewatch.open_cache(kube_source(kube_lab, "cm", **options), state_dir=tmp_path) as cache:
            await until(lambda: feed_of(cache).state == "live" or feed_of(cache).error)
            assert feed_of(cache).error is None
