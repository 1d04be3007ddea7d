"""Tokens and client certificates, from files or an exec plugin, and a connection pool that keeps them current."""

import base64
import contextlib
import hashlib
import math
import os
import ssl
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import attrs
import msgspec
import trio

from cachewatch.base import ConfigError, NeedsAttention, printable
from cachewatch.net import HTTPClient, client_context, proxy_from_environment

from ._kubeconfig import Cluster, ClusterAccess, Plugin, User, read_pem, read_text

PLUGIN_TIMEOUT = 60

#: Seconds between two readings of the kubeconfig and the files that it names.
REREAD_INTERVAL = 60
#: Seconds for which a plugin's failure, or what it gave after a refusal, stands for every feed that asks.
PLUGIN_PAUSE = 5
#: A plugin's credential is renewed this many seconds before it expires.
EXPIRY_MARGIN = 10


@attrs.frozen(repr=False)
class Credential:
    authorization: str = ""
    certificate: str = ""
    key: str = ""
    expires: float = attrs.field(default=math.inf, eq=False)  # Unix time


def stored_credential(user: User) -> Credential:
    """What the kubeconfig and the files that it names hold now."""
    certificate = read_pem(user.client_certificate_data, user.client_certificate, "client-certificate")
    key = read_pem(user.client_key_data, user.client_key, "client-key")
    token = (read_text(user.token_file, "the token file") if user.token_file else user.token).strip()
    if user.token_file and not token:
        raise ConfigError("kubeconfig", f"the token file {user.token_file} is empty")
    if not _is_token(token):
        raise ConfigError("kubeconfig", f"expected {user.token_file or 'the token'} to be one line of ASCII")
    if not token and user.username:
        return Credential("Basic " + _base64(f"{user.username}:{user.password}"), certificate, key)
    return Credential(token and f"Bearer {token}", certificate, key)


class _Issued(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct):
    status: _Issued


async def run_plugin(plugin: Plugin, cluster: Cluster, ca_cert: str) -> Credential:
    """Ask an exec plugin. What it prints on standard output is never shown."""
    subject = f"the credential plugin {plugin.command}"
    if plugin.interactive_mode == "Always":
        raise NeedsAttention(f"{subject} needs a terminal (interactiveMode: Always)")
    spec: dict[str, Any] = {"interactive": False}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster, ca_cert)
    request = msgspec.json.encode({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
    variables = {variable.name: variable.value for variable in plugin.env}
    try:
        with trio.fail_after(PLUGIN_TIMEOUT):
            done = await trio.run_process(
                [plugin.command, *plugin.args],
                env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": request.decode()},
                stdin=subprocess.DEVNULL,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
            )
    except trio.TooSlowError:
        raise NeedsAttention(f"{subject} did not finish within {PLUGIN_TIMEOUT} s") from None
    except (OSError, ValueError) as error:
        problem = error.strerror if isinstance(error, OSError) else error
        raise NeedsAttention(f"cannot run {subject}: {problem}. {plugin.install_hint}".strip()) from None
    if done.returncode:
        said = printable(" ".join(done.stderr[-500:].decode(errors="replace").split()))
        raise NeedsAttention(f"{subject} ended with status {done.returncode}: {said}".removesuffix(": "))
    try:
        issued = msgspec.json.decode(done.stdout, type=_ExecCredential).status
    except ValueError as error:
        raise NeedsAttention(f"{subject} did not print an ExecCredential: {error}") from None
    token = (issued.token or "").strip()
    if not _is_token(token) or not (token or issued.client_certificate_data):
        raise NeedsAttention(f"{subject} gave neither a usable token nor a certificate")
    expires = issued.expiration_timestamp.timestamp() if issued.expiration_timestamp else math.inf
    certificate, key = issued.client_certificate_data or "", issued.client_key_data or ""
    return Credential(token and f"Bearer {token}", certificate, key, expires)


def tls_context(cluster: Cluster, ca_cert: str, credential: Credential) -> ssl.SSLContext:
    try:
        context = client_context(ca_cert or None)
    except ValueError as error:
        raise ConfigError("kubeconfig", f"certificate-authority: {error}") from None
    if cluster.insecure_skip_tls_verify:
        if ca_cert:
            raise ConfigError("kubeconfig", "give either certificate-authority or insecure-skip-tls-verify, not both")
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if credential.certificate or credential.key:
        try:
            with _as_file(f"{credential.certificate}\n{credential.key}") as path:
                context.load_cert_chain(path, password="")  # without one, OpenSSL would ask at the terminal
        except ssl.SSLError:
            problem = "expected a client certificate and its own key, in PEM form and without a passphrase"
            raise ConfigError("kubeconfig", problem) from None
    return context


@contextlib.contextmanager
def _as_file(text: str) -> Iterator[str]:
    """`ssl` loads keys only from files. Where it can, this one stays off the disk."""
    if hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir():
        with os.fdopen(os.memfd_create("client-key"), "wb") as file:
            file.write(text.encode())
            file.flush()
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, "client.pem")).write_bytes(text.encode())
            yield str(path)


def _cluster_info(cluster: Cluster, ca_cert: str) -> dict[str, Any]:
    extensions = {extension.get("name"): extension.get("extension") for extension in cluster.extensions}
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": _base64(ca_cert),
        "proxy-url": cluster.proxy_url,
        "config": extensions.get("client.authentication.k8s.io/exec"),
    }
    return {key: value for key, value in info.items() if value}


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _is_token(text: str) -> bool:
    return text.isascii() and text.isprintable()


class ClusterConnection:
    def __init__(self, access: ClusterAccess) -> None:
        """Check the settings and files, or raise `ConfigError`. Nothing is contacted or run."""
        self.access = access
        #: The kubeconfig now gives the context another server, as after a cluster is made anew.
        self.has_moved = False
        self._lock = trio.Lock()
        self._stored = self.credential = stored_credential(access.user)
        self._ca_cert = _ca_cert(access)
        self._http = self._open(access, self._ca_cert, self.credential)
        self._replaced: HTTPClient | None = None  # it may still carry watches
        self._reread_at = -math.inf
        self._issued: Credential | None = None
        self._plugin_error: NeedsAttention | None = None
        self._plugin_paused_until = -math.inf

    @property
    def cluster_id(self) -> str:
        """Tells clusters apart, even one rebuilt at the same address."""
        address = urlsplit(self.access.cluster.server)
        authority = hashlib.sha256("".join(self._ca_cert.split()).encode()).hexdigest()[:16]
        return f"{address.netloc.rpartition('@')[2]}{address.path.rstrip('/')} {authority}"

    @property
    def is_private(self) -> bool:
        """Whether a token can be sent without others reading it."""
        address = urlsplit(self.access.cluster.server)
        return address.scheme == "https" or address.hostname in ("localhost", "127.0.0.1", "::1")

    async def current(self) -> tuple[HTTPClient, Credential]:
        if trio.current_time() >= self._reread_at or self._needs_plugin():
            async with self._lock:
                await self._renew()
        return self._http, self.credential

    async def refused(self, credential: Credential) -> bool:
        """Say that a credential was refused, and learn whether there is now another to try."""
        if credential == self.credential:
            self.reread_soon()
            if trio.current_time() >= self._plugin_paused_until:
                self._issued, self._plugin_error = None, None
                self._plugin_paused_until = trio.current_time() + PLUGIN_PAUSE
        return (await self.current())[1] != credential

    def reread_soon(self) -> None:
        self._reread_at = -math.inf

    async def aclose(self) -> None:
        for http in filter(None, (self._replaced, self._http)):
            await http.aclose()
        self.reread_soon()  # the next use may be on another clock
        self._plugin_paused_until = -math.inf

    def _needs_plugin(self) -> bool:
        if self.access.user.plugin is None or self._stored != Credential():  # as in kubectl, what is stored wins
            return False
        return self._issued is None or time.time() >= self._issued.expires - EXPIRY_MARGIN

    async def _renew(self) -> None:
        try:
            if trio.current_time() >= self._reread_at:
                await self._reread()
            if self._needs_plugin():
                issued = await self._ask_plugin()
                await self._adopt(self.access, self._ca_cert, issued)
                self._issued = issued
        except ConfigError as error:
            raise NeedsAttention(error.problem) from None

    async def _reread(self) -> None:
        try:
            access = await trio.to_thread.run_sync(self.access.reread)
        except ConfigError:
            access = self.access  # it is being edited, or was removed: what we have may still work
        self.has_moved = access.cluster.server != self.access.cluster.server
        if self.has_moved:
            access = self.access  # a source never moves to another cluster
        try:
            stored, ca_cert = stored_credential(access.user), _ca_cert(access)
            issued = self._issued if stored == Credential() and access.user == self.access.user else None
            await self._adopt(access, ca_cert, issued or stored)
        except ConfigError:
            # Half of a rotation, perhaps. Go on with what we have, and look again shortly.
            self._reread_at = trio.current_time() + 1
        else:
            self._stored, self._issued = stored, issued
            self._reread_at = trio.current_time() + REREAD_INTERVAL

    async def _ask_plugin(self) -> Credential:
        if self._plugin_error and trio.current_time() < self._plugin_paused_until:
            raise NeedsAttention(str(self._plugin_error))
        assert self.access.user.plugin is not None
        try:
            self._plugin_error = None
            return await run_plugin(self.access.user.plugin, self.access.cluster, self._ca_cert)
        except NeedsAttention as error:
            self._plugin_error, self._plugin_paused_until = error, trio.current_time() + PLUGIN_PAUSE
            raise

    async def _adopt(self, access: ClusterAccess, ca_cert: str, credential: Credential) -> None:
        def connection_settings(access: ClusterAccess, ca_cert: str, credential: Credential) -> object:
            return access.cluster, list(_impersonation(access.user)), ca_cert, credential.certificate, credential.key

        settings = (access, ca_cert, credential)
        if connection_settings(*settings) != connection_settings(self.access, self._ca_cert, self.credential):
            http = self._open(*settings)
            if self._replaced:
                await self._replaced.aclose()
            self._replaced, self._http = self._http, http
        self.access, self._ca_cert, self.credential = settings

    def _open(self, access: ClusterAccess, ca_cert: str, credential: Credential) -> HTTPClient:
        cluster = access.cluster
        tls = tls_context(cluster, ca_cert, credential) if cluster.server.lower().startswith("https:") else None
        headers = [("Accept-Encoding", "identity" if cluster.disable_compression else "gzip")]
        try:
            return HTTPClient(
                cluster.server,
                tls=tls,
                server_name=cluster.tls_server_name,
                proxy=cluster.proxy_url or proxy_from_environment(cluster.server),
                headers=[*headers, *_impersonation(access.user)],
            )
        except ValueError as error:
            raise ConfigError("kubeconfig", f"the proxy: {error}") from None


def _ca_cert(access: ClusterAccess) -> str:
    cluster = access.cluster
    return read_pem(cluster.certificate_authority_data, cluster.certificate_authority, "certificate-authority")


def _impersonation(user: User) -> Iterator[tuple[str, str]]:
    extra = {f"Extra-{quote(key, safe='')}": values for key, values in user.as_user_extra.items()}
    for name, values in {"User": [user.as_user], "Uid": [user.as_uid], "Group": user.as_groups, **extra}.items():
        yield from ((f"Impersonate-{name}", value) for value in values if value)
