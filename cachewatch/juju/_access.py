"""Where the controller is and who we are to it. Files are read again while running, so that secrets can rotate."""

import os
from pathlib import Path

import attrs

from cachewatch._files import read_small_file
from cachewatch.cache import ConfigError

from ._client_files import KnownController, read_controller
from ._dialer import Dialer, parse_endpoint


@attrs.define(kw_only=True, repr=False)
class Access:
    """What was set outright wins over what the client's files (`known`) say. Methods raise `ConfigError`."""

    known: KnownController | None
    _endpoints: tuple[str, ...] | None
    _ca_cert: str | None
    _ca_cert_file: Path | None
    _user: str | None
    _password: str | None
    _password_file: Path | None
    _password_env: str | None
    _dialer: Dialer | None = attrs.field(default=None, init=False)

    @property
    def user(self) -> str:
        if user := self._user or (self.known and self.known.user):
            return user
        raise ConfigError("user", "expected the name of the Juju user to log in as")

    @property
    def has_password(self) -> bool:
        return bool(self._password or self._password_file or self._password_env or self._stored_password())

    @property
    def dialer(self) -> Dialer:
        if self._dialer is None:
            self._dialer = self._make_dialer()
        return self._dialer

    def password(self) -> str:
        if self._password_file is not None:
            lines = read_small_file(self._password_file, "password_file").split("\n")
            if password := "\n".join(line for line in lines if line.strip()):
                return password
            raise ConfigError("password_file", f"{self._password_file} is empty")
        if self._password_env is not None:
            if password := os.environ.get(self._password_env, ""):
                return password
            raise ConfigError("password_env", f"the environment variable {self._password_env} is not set")
        if password := self._password or self._stored_password():
            return password
        if self.known is None:
            raise ConfigError("password_file", "expected password_file or password_env, for the user's password")
        raise ConfigError(
            "password_file",
            f'the Juju client has stored no password for controller "{self.known.name}"; '
            'set password_file or password_env, or via = "cli"',
        )

    def reload(self) -> None:
        if self.known is not None:
            self.known = read_controller(self.known.name, self.known.directory)
        self._dialer = self._make_dialer()

    def _stored_password(self) -> str:
        known = self.known
        return known.password or "" if known is not None and self._user in (None, known.user) else ""

    def _make_dialer(self) -> Dialer:
        """Keeps the present one, which knows the endpoint that works, unless something has changed."""
        known = self.known
        try:
            endpoints = tuple(map(parse_endpoint, self._endpoints or (known.endpoints if known else ())))
            if not endpoints:
                raise ValueError("the Juju client knows no address for it")
        except ValueError as error:
            raise ConfigError("endpoints" if self._endpoints else "controller", str(error)) from None
        ca_cert: str | None
        if self._ca_cert_file is not None:
            setting, ca_cert = "ca_cert_file", read_small_file(self._ca_cert_file, "ca_cert_file")
        elif self._ca_cert is not None or known is None:
            setting, ca_cert = "ca_cert", self._ca_cert
        else:
            setting, ca_cert = "controller", known.ca_cert
        if self._dialer is not None and (self._dialer.endpoints, self._dialer.ca_cert) == (endpoints, ca_cert):
            return self._dialer
        try:
            return Dialer(endpoints, ca_cert)
        except ValueError as error:
            raise ConfigError(setting, str(error)) from None
