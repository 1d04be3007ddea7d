"""The server's tokens and certificate, each read again when its file changes."""

import hashlib
import hmac
import logging
import ssl
import time
from pathlib import Path

from cachewatch._files import read_tokens
from cachewatch.cache import ConfigError

log = logging.getLogger("cachewatch.server")


def _version(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


class TokenFile:
    def __init__(self, path: Path, setting: str) -> None:
        self._path = path
        self._setting = setting
        self._problem = ""
        self._read()

    def accepts(self, token: str) -> bool:
        self._refresh()
        # Digests have one length and all are compared, so the time taken tells nothing about the tokens.
        offered = _digest(token)
        return sum(hmac.compare_digest(offered, known) for known in self._digests) > 0

    def _read(self) -> None:
        self._version = _version(self._path)
        self._read_at = time.monotonic()
        self._digests = [_digest(token) for token in read_tokens(self._path, self._setting)]

    def _refresh(self) -> None:
        # File times are coarse, so an unchanged version is believed for a second only.
        if _version(self._path) == self._version and time.monotonic() - self._read_at < 1:
            return
        try:
            self._read()
            self._problem = ""
        except ConfigError as error:
            self._digests = []  # Emptying or removing the file revokes its tokens.
            if str(error) != self._problem:
                self._problem = str(error)
                log.error("%s; its tokens are refused until that is fixed", error)


class Certificate:
    def __init__(self, cert_file: Path, key_file: Path | None) -> None:
        self._cert_file = cert_file
        self._key_file = key_file or cert_file
        self._version = self._current_version()
        self._context = self._load()

    def context(self) -> ssl.SSLContext:
        """The TLS context for a new connection. A renewal that does not load leaves the old one in use."""
        if (version := self._current_version()) != self._version:
            self._version = version
            try:
                self._context = self._load()
                log.info("loaded the new certificate in %s", self._cert_file)
            except ConfigError as error:
                log.warning("%s; still serving the previous certificate", error)
        return self._context

    def _current_version(self) -> object:
        return _version(self._cert_file), _version(self._key_file)

    def _load(self) -> ssl.SSLContext:
        def refuse_to_prompt() -> str:
            raise ConfigError("tls_key_file", f"the key in {self._key_file} has a passphrase; give one without")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        files = f"the certificate {self._cert_file} with the key {self._key_file}"
        try:
            context.load_cert_chain(self._cert_file, self._key_file, refuse_to_prompt)
        except ssl.SSLError as error:
            mismatch = error.reason == "KEY_VALUES_MISMATCH"
            reason = "they do not belong together" if mismatch else "expected a certificate and a key in PEM form"
            raise ConfigError("tls_cert_file", f"cannot load {files}: {reason}") from error
        except OSError as error:
            raise ConfigError("tls_cert_file", f"cannot load {files}: {error.strerror}") from error
        return context
