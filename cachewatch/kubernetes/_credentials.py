"""Tokens and client certificates, from files or from an exec plugin, and the TLS context that they make."""

import base64
import contextlib
import math
import os
import ssl
import subprocess
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import attrs
import msgspec
import trio

from cachewatch._text import printable
from cachewatch.cache import ConfigError
from cachewatch.net import client_context
from cachewatch.pipeline import NeedsAttention

from ._kubeconfig import Cluster, Plugin, User, read_pem, read_text

PLUGIN_TIMEOUT = 60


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
