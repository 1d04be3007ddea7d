"""Tokens and client certificates, as a kubeconfig stores them or its exec plugin gives them, and their TLS settings."""

import base64
import codecs
import contextlib
import math
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import attrs
import msgspec
import trio

from cachewatch.base import ConfigError, NeedsAttention, decode_text, printable
from cachewatch.net import client_context, describe_failure

from ._kubeconfig import Cluster, Plugin, User, parse_document, read_pem, read_text

#: Seconds after which a plugin without a terminal is taken to hang. Sign-in codes have expired by then.
UNATTENDED_LIMIT = 30 * 60


@attrs.frozen(repr=False)
class Credential:
    authorization: str = ""
    certificate: str = ""
    key: str = ""
    expires: float = attrs.field(default=math.inf, eq=False)  # Unix time


def stored_credential(user: User) -> Credential:
    """What the kubeconfig and the files that it names hold now."""
    certificate = read_pem(user.client_certificate_data, user.client_certificate, "client-certificate")
    key = read_pem(user.client_key_data, user.client_key, "client-key") if certificate else ""
    if token := _stored_token(user):
        return Credential(f"Bearer {token}", certificate, key)
    return Credential(user.username and "Basic " + as_base64(f"{user.username}:{user.password}"), certificate, key)


def _stored_token(user: User) -> str:
    """That of `tokenFile`, or `token` while the file has none."""
    token = user.token.strip()
    if user.token_file:
        try:
            token = read_text(user.token_file, "the token file").strip() or token
        except ConfigError:
            if not token:
                raise
        if not token:
            raise ConfigError("kubeconfig", f"the token file {user.token_file} is empty")
    if not is_token(token):
        raise ConfigError("kubeconfig", f"expected {user.token_file or 'the token'} to be one line of ASCII")
    return token


def tls_context(cluster: Cluster, ca_cert: str, credential: Credential) -> ssl.SSLContext:
    try:
        context = client_context(ca_cert or None)
    except ValueError as error:
        raise ConfigError("kubeconfig", f"certificate-authority: {error}") from None
    # The same ciphers, with Go's floor for keys: 1024 bits of RSA, where Python's is 2048.
    context.set_ciphers(":".join([*(cipher["name"] for cipher in context.get_ciphers()), "@SECLEVEL=1"]))
    if cluster.insecure_skip_tls_verify:
        if ca_cert:
            raise ConfigError("kubeconfig", "give either certificate-authority or insecure-skip-tls-verify, not both")
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if credential.certificate:
        try:
            with _as_file(f"{credential.certificate}\n{credential.key}") as path:
                context.load_cert_chain(path, password="")  # without one, OpenSSL would ask at the terminal
        except ssl.SSLError as error:
            problem = "expected a client certificate and its own key, in PEM form and without a passphrase"
            if "TOO_SMALL" in str(error) or "TOO_WEAK" in str(error):
                problem = f"the client certificate or its chain is too weak ({describe_failure(error)})"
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


def as_base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def is_token(text: str) -> bool:
    return text.isascii() and text.isprintable()


class _Issued(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct):
    status: _Issued


async def run_plugin(plugin: Plugin, cluster: Cluster, ca_cert: str) -> Credential:
    """As client-go runs it. What it prints on standard error is shown at once; its standard output never is."""
    subject = f"the credential plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise NeedsAttention(f"{subject} needs a terminal (interactiveMode: Always), and standard input is not one")
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster, ca_cert)
    request = msgspec.json.encode({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
    variables = {variable.name: variable.value for variable in plugin.env} | {"KUBERNETES_EXEC_INFO": request.decode()}
    command = shutil.which(plugin.command) or plugin.command  # on our PATH, whatever its `env` sets
    with trio.move_on_after(math.inf if interactive else UNATTENDED_LIMIT):
        try:
            status, output, said = await _run([command, *plugin.args], variables, interactive)
        except (OSError, ValueError) as error:
            problem = error.strerror if isinstance(error, OSError) else error
            hint = printable(" ".join(plugin.install_hint.split()))
            raise NeedsAttention(f"cannot run {subject}: {problem}. {hint}".strip()) from None
        if status:
            raise NeedsAttention(f"{subject} ended with status {status}: {said}".removesuffix(": "))
        return _issued_credential(subject, output)
    raise NeedsAttention(f"{subject} did not finish within {UNATTENDED_LIMIT // 60} minutes")


async def _run(command: list[str], variables: dict[str, str], interactive: bool) -> tuple[int, bytes, str]:
    """The exit status, the output, and the end of standard error unless a terminal had that."""
    said = ""

    async def relay(stream: trio.abc.ReceiveStream) -> None:
        nonlocal said
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with relaying:
            async for data in stream:
                said = (said + (text := decoder.decode(data)))[-500:]
                with contextlib.suppress(OSError):
                    print(text, end="", file=sys.stderr, flush=True)

    process = await trio.lowlevel.open_process(
        command,
        env=os.environ | variables,
        stdin=None if interactive else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=None if os.isatty(2) else subprocess.PIPE,
    )
    assert process.stdout is not None
    relaying = trio.CancelScope()
    try:
        async with trio.open_nursery() as nursery:
            if process.stderr:
                nursery.start_soon(relay, process.stderr)
            output = b"".join([data async for data in process.stdout])
            status = await process.wait()
            relaying.deadline = trio.current_time() + 0.2  # a browser that it opened may hold the pipe for hours
    finally:
        with trio.CancelScope(shield=True):
            process.terminate()
            with trio.move_on_after(2):  # to put the terminal back as it was
                await process.wait()
            process.kill()
            await process.wait()
            for pipe in filter(None, (process.stdout, process.stderr)):
                await pipe.aclose()
    return status, output, printable(" ".join(said.split()))


def _issued_credential(subject: str, output: bytes) -> Credential:
    try:
        issued = msgspec.convert(parse_document(decode_text(output)), _ExecCredential).status
    except ValueError as error:
        raise NeedsAttention(f"{subject} did not print an ExecCredential: {error}") from None
    token, certificate, key = issued.token.strip(), issued.client_certificate_data, issued.client_key_data
    if not is_token(token) or not (token or certificate):
        raise NeedsAttention(f"{subject} gave neither a usable token nor a certificate")
    if certificate and not key:
        raise NeedsAttention(f"{subject} gave a certificate without its key")
    until = issued.expiration_timestamp
    expires = until.timestamp() if until and until.year > 1 else math.inf  # Go writes the year 1 for "not set"
    return Credential(token and f"Bearer {token}", certificate, key, expires)


def _cluster_info(cluster: Cluster, ca_cert: str) -> dict[str, Any]:
    extensions = {extension.get("name"): extension.get("extension") for extension in cluster.extensions}
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": as_base64(ca_cert),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
        "config": extensions.get("client.authentication.k8s.io/exec"),
    }
    return {key: value for key, value in info.items() if value}
