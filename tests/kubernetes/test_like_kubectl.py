"""The same kubeconfig files through kubectl and through us: both must list, and send the same."""

import base64
import contextlib
import json
import os
import select
import socket
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import pytest
import trio
import trustme
import yaml

from cachewatch import FeedError, NeedsAttention, open_cache
from cachewatch.kubernetes import Source, _feed
from cachewatch.kubernetes.api import Client, UnknownResource
from tests.support.hosts import feed_of
from tests.support.tools import need_tool
from tests.support.waiting import until

CA = trustme.CA()
BETA = "client.authentication.k8s.io/v1beta1"
WIDGETS = {"name": "widgets", "kind": "Widget", "shortNames": ["wd"], "categories": ["toys"], "verbs": ["list"]}
VERSIONS = [{"groupVersion": f"demo.example.com/{name}", "version": name} for name in ("v0", "v1")]
BROKEN = {"name": "broken.example.com", "versions": [{"groupVersion": "broken.example.com/v1", "version": "v1"}]}
ANSWERS = {
    "/api": {"versions": []},
    "/apis": {"groups": [BROKEN, {"name": "demo.example.com", "versions": VERSIONS, "preferredVersion": VERSIONS[1]}]},
    "/apis/demo.example.com/v0": {"groupVersion": "demo.example.com/v0", "resources": [WIDGETS]},
    "/apis/demo.example.com/v1": {
        "groupVersion": "demo.example.com/v1",
        "resources": [WIDGETS | {"singularName": None}],
    },
    "/apis/demo.example.com/v1/widgets": {"apiVersion": "demo.example.com/v1", "kind": "WidgetList", "items": []},
}


def encoded(data):
    return base64.b64encode(data).decode()


def jwt(seconds):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": int(time.time()) + seconds}).encode())
    return f"e30.{claims.decode().rstrip('=')}.c2ln"


FRESH = jwt(86400)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, code, body, **headers):
        self.send_response(code)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(content := json.dumps(body).encode()))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/prefix")
        if path.startswith("/moved"):
            return self.reply(302, {}, Location=self.path.removeprefix("/moved"))
        if path.startswith("/away"):
            return self.reply(302, {}, Location=self.server.url.replace("127.0.0.1", "localhost"))
        if path.startswith("/locked"):
            return self.reply(403, {})
        if path.endswith("openid-configuration"):
            return self.reply(200, {"token_endpoint": f"{self.server.url}/token"})
        if path.endswith("/widgets"):
            headers = [(name.lower(), value) for name, value in self.headers.items()]
            sent = sorted(each for each in headers if each[0].startswith(("authorization", "impersonate")))
            certificate = isinstance(self.connection, ssl.SSLSocket) and self.connection.getpeercert(True)
            compressed = self.headers["Accept-Encoding"] == "gzip"
            self.server.lists.append((self.path.partition("?")[0], sent, certificate, compressed))
        return self.reply(200 if path in ANSWERS else 404, ANSWERS.get(path, {}))

    def do_CONNECT(self):
        """A proxy, to this same server alone."""
        self.server.tunnels += 1
        with socket.create_connection(self.server.server_address) as target, contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: target, target: self.connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    def do_POST(self):
        """An issuer that wants the client's name in the form, and takes each refresh token once."""
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        if form.get("client_id") != "demo" or form["refresh_token"] in self.server.spent:
            return self.reply(400, {"error": "invalid_grant"})
        self.server.spent.append(form["refresh_token"])
        return self.reply(200, {"access_token": "unused", "id_token": FRESH, "refresh_token": "second"})


@pytest.fixture
def serve():
    servers = []

    def start(tls=True, ca_file=None):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.lists, server.spent, server.tunnels = [], [], 0
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.set_ciphers("DEFAULT:@SECLEVEL=1")
            context.verify_mode = ssl.CERT_OPTIONAL
            CA.issue_cert("127.0.0.1", "kube.test").configure_cert(context)
            context.load_verify_locations(ca_file) if ca_file else CA.configure_trust(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def write(folder, server, user=None, cluster=(), url="{}", edit=str):
    trust = {"certificate-authority-data": encoded(CA.cert_pem.bytes())} if server.url.startswith("https") else {}
    address = url.format(server.url, bare=server.url.partition("//")[2])
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "me"}}],
        "clusters": [{"name": "c", "cluster": {"server": address, **trust, **dict(cluster)}}],
        "users": [{"name": "me", "user": user or {"token": "t"}}],
    }
    (folder / "token").write_text("from-file\n")
    (folder / "config").write_text(edit(yaml.safe_dump(config)))
    return folder / "config"


def plugin(script='printf %s "$ANSWER"', status=(), **settings):
    answer = {"apiVersion": BETA, "kind": "ExecCredential", "status": {"token": "issued", **dict(status)}}
    variables = [{"name": "ANSWER", "value": json.dumps(answer)}, *settings.pop("env", ())]
    return {"exec": {"apiVersion": BETA, "command": "sh", "args": ["-c", script], "env": variables, **settings}}


def oidc(server, **tokens):
    trust = {"idp-certificate-authority-data": encoded(CA.cert_pem.bytes())}
    config = {"client-id": "demo", "idp-issuer-url": server.url, "refresh-token": "first", **trust, **tokens}
    return {"auth-provider": {"name": "oidc", "config": config}}


async def list_widgets(config, name="widgets"):
    async with Client(config) as client:
        await client.call("list", await client.resource(name))


async def compare(server, config, name="widgets"):
    kubectl = need_tool("kubectl", "see tests/support/kubernetes/lab.py")
    before = config.read_bytes()
    variables = {"PATH": os.environ["PATH"], "HOME": str(config.parent), "KUBECONFIG": str(config)}
    await trio.run_process([kubectl, "get", name, "-o", "name"], env=variables)
    config.write_bytes(before)
    server.spent.clear()
    await list_widgets(config, name)
    theirs, ours = server.lists
    assert ours == theirs


LEAF = CA.issue_cert("me.test")
PEM = LEAF.private_key_and_cert_chain_pem.bytes()
BAD_BLOCK = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
NO_CA = {"certificate-authority-data": None}
TYPED = [{"name": "client.authentication.k8s.io/exec", "extension": {"port": 1}}]
FILES = {
    "two documents": {"edit": lambda text: f"---\n{text}---\ncurrent-context: other\n"},
    "repeated key": {"edit": lambda text: f"current-context: other\n{text}"},
    "null entry": {"edit": lambda text: text.replace("users:\n", "users:\n- null\n")},
    "undefined user": {"tls": False, "edit": lambda text: text.partition("users:")[0]},
    "token over http": {"tls": False},
    "plugin over http": {"tls": False, "user": plugin("exit 1")},
    "absent token file over http": {"tls": False, "user": {"tokenFile": "absent"}},
    "no scheme": {"tls": False, "url": "{bare}"},
    "prefix and query": {"url": "{}/prefix/?a=b"},
    "redirect": {"url": "{}/moved"},
    "basic": {"user": {"username": "a", "password": "pä:ss"}},
    "file beats token": {"user": {"token": "t", "tokenFile": "absent/../token"}},
    "token beats absent file": {"user": {"token": "t", "tokenFile": "absent"}},
    "key alone": {"user": {"token": "t", "client-key": "absent"}},
    "one bundle": {"user": {"client-certificate-data": encoded(PEM), "client-key-data": encoded(PEM)}},
    "broken authority": {"cluster": {"certificate-authority-data": encoded(BAD_BLOCK + CA.cert_pem.bytes())}},
    "yes": {"cluster": NO_CA | {"insecure-skip-tls-verify": True}, "edit": lambda text: text.replace("true", "yes")},
    "server name, no gzip": {"cluster": {"tls-server-name": "kube.test", "disable-compression": True}},
    "as": {"user": {"token": "t", "as": "zoë", "as-uid": "1", "as-groups": ["a", "b"], "as-user-extra": {"k": ["v"]}}},
    "token beats plugin": {"user": {"token": "t"} | plugin("exit 1")},
    "plugin's own PATH": {"user": plugin(env=[{"name": "PATH", "value": "/absent"}])},
    "plugin prints YAML": {"user": plugin(f"echo 'apiVersion: {BETA}\nkind: ExecCredential\nstatus: {{token: y1}}'")},
    "plugin's certificate": {
        "user": plugin(status=dict.fromkeys(["clientCertificateData", "clientKeyData"], PEM.decode()))
    },
    "plugin's cluster": {
        "user": plugin("""case $KUBERNETES_EXEC_INFO in *'"port":1'*) echo "$ANSWER"; esac""", provideClusterInfo=True),
        "cluster": {"extensions": TYPED},
    },
}


@pytest.mark.parametrize("case", FILES)
async def test_a_kubeconfig_has_the_same_effect(serve, tmp_path, case):
    settings = dict(FILES[case])
    server = serve(settings.pop("tls", True))
    await compare(server, write(tmp_path, server, **settings))


@pytest.mark.parametrize("name", ["wd", "Widget.demo", "wd.demo.ex", "widgets.v1.demo.example.com"])
async def test_a_name_is_the_same_resource(serve, tmp_path, name):
    await compare(server := serve(), write(tmp_path, server), name)


async def test_a_proxy_is_trusted_by_the_clusters_authority(serve, tmp_path):
    config = write(tmp_path, server := serve(), cluster={"proxy-url": server.url})
    await compare(server, config)
    before = server.tunnels
    await list_widgets(config)
    assert server.tunnels > before


async def test_a_key_of_1024_bits_is_taken(serve, tmp_path):
    make = "openssl req -x509 -newkey rsa:1024 -nodes -subj /CN=me -keyout key -out crt"
    await trio.run_process(make.split(), cwd=tmp_path, stderr=subprocess.DEVNULL)
    server = serve(ca_file=tmp_path / "crt")
    await compare(server, write(tmp_path, server, {"client-certificate": "crt", "client-key": "key"}))


@pytest.mark.parametrize("seconds", [3600, -1])
async def test_an_id_token_is_sent_or_renewed(serve, tmp_path, seconds):
    await compare(server := serve(), write(tmp_path, server, oidc(server, **{"id-token": jwt(seconds)})))


@pytest.mark.parametrize("tokens", [{}, {"id-token": None}, {"id-token": jwt(-1)}], ids=["absent", "null", "expired"])
@pytest.mark.parametrize("form", ["yaml", "folded", "json"])
async def test_a_refresh_token_is_spent_once_and_its_successor_saved(serve, tmp_path, form, tokens):
    edit = {
        "yaml": lambda text: f"# né\n{text}",
        "folded": lambda text: text.replace(": first", ": >-\n          first"),
        "json": lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
    }[form]
    config = write(tmp_path, server := serve(), oidc(server, **tokens), edit=edit)
    start = config.read_text()[:8]
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(list_widgets, config)
    saved = (json.loads if form == "json" else yaml.safe_load)(config.read_text())["users"][0]["user"]
    assert saved == oidc(server, **{"id-token": FRESH, "refresh-token": "second"})
    assert (server.spent, config.read_text()[:8]) == (["first"], start)


async def test_a_refused_refresh_token_is_explained(serve, tmp_path):
    config = write(tmp_path, server := serve(), oidc(server))
    server.spent.append("first")
    with pytest.raises(NeedsAttention, match=r"refused the refresh-token \(invalid_grant\); sign in again"):
        await list_widgets(config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "{}/away"}, "302: redirected to https://localhost"),
        ({"url": "{}/locked", "edit": lambda text: text.replace("name: me", "name: you")}, 'has no user "me"'),
        ({"url": "{}/locked", "tls": False}, "not sent to an http:// server"),
        ({"user": plugin(status={"clientCertificateData": "x"})}, "without its key"),
    ],
)
async def test_a_failure_names_its_cause(serve, tmp_path, settings, message):
    server = serve(settings.pop("tls", True))
    with pytest.raises(FeedError, match=message):
        await list_widgets(write(tmp_path, server, **settings))


async def test_a_category_names_its_resources(serve, tmp_path):
    with pytest.raises(UnknownResource, match=r"category.*: widgets\.demo\.example\.com$"):
        await list_widgets(write(tmp_path, serve()), "toys")


async def test_a_sign_in_is_shown_at_once_and_outlives_those_who_wait(serve, tmp_path, capsys, monkeypatch):
    os.mkfifo(signed_in := tmp_path / "signed-in")
    config = write(tmp_path, server := serve(), plugin(f'echo type WXYZ >&2; read line < {signed_in}; echo "$ANSWER"'))
    monkeypatch.setattr(_feed, "_SIGN_IN_PATIENCE", 0)
    async with open_cache(Source(resources=["widgets"], kubeconfig=config)) as cache:
        await until(lambda: "WXYZ" in capsys.readouterr().err)
        assert "waiting for credentials" in await until(lambda: feed_of(cache).warning)
        assert feed_of(cache).error is None
        await trio.Path(signed_in).write_text("\n")
        await until(lambda: server.lists)
    assert "WXYZ" not in capsys.readouterr().err
