"""Tokens and client certificates as a kubeconfig stores them, and the TLS settings that go with them."""

import base64
import contextlib
import math
import os
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs

from cachewatch.base import ConfigError
from cachewatch.net import client_context, describe_failure

from ._kubeconfig import Cluster, User, read_pem, read_text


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
