"""Where the controller is and who we are to it, from settings or from the files of the `juju` command.

Files are read again while running, so that secrets can be rotated.
"""

import os
from pathlib import Path
from typing import TypeVar

import attrs
import msgspec

from cachewatch.base import ConfigError, load_yaml, read_small_file, some_of, suggest

from ._dialer import Dialer, Place, parse_endpoint, usable_endpoints
from ._tunnel import ProxyConfig
from ._wire import Wire

T = TypeVar("T")
_SETTING = "controller"


class _Details(Wire):
    uuid: str | None = None
    api_endpoints: list[str] | None = None
    ca_cert: str | None = None
    public_hostname: str | None = None
    dns_cache: dict[str, list[str] | None] | None = None
    proxy_config: ProxyConfig | None = None


class _Controllers(Wire):
    controllers: dict[str, _Details | None] | None = None
    current_controller: str | None = None


class _Account(Wire):
    user: str | None = None
    password: str | None = None
    last_known_access: str | None = None


class _Accounts(Wire):
    controllers: dict[str, _Account | None] | None = None


@attrs.frozen
class KnownController:
    name: str
    directory: Path
    uuid: str | None
    place: Place
    user: str | None
    password: str | None = attrs.field(repr=False)
    is_superuser: bool


def data_directory() -> Path:
    if directory := os.environ.get("JUJU_DATA"):
        return Path(directory)
    home = os.environ.get("SNAP_REAL_HOME") or Path.home()  # inside a snap, HOME is a folder of the snap's own
    return Path(os.environ.get("XDG_DATA_HOME") or Path(home, ".local", "share")) / "juju"


def read_controller(name: str | None, directory: Path) -> KnownController:
    """Look up a controller, or with None the current one."""
    path = directory / "controllers.yaml"
    listed = _read(path, _Controllers)
    if listed is None:
        raise ConfigError(_SETTING, f"there is no {path}; run `juju login` or `juju register`, or set JUJU_DATA")
    known = listed.controllers or {}
    name = name or _chosen_by_environment() or listed.current_controller
    if name not in known:
        problem = f'there is no controller "{name}"' if name else "there is no current controller"
        hint = suggest(name or "", known) or f"; it has {some_of(sorted(known)) or 'none'}"
        raise ConfigError(_SETTING, f"{problem} in {path}{hint}")
    details = known[name] or _Details()
    accounts = _read(directory / "accounts.yaml", _Accounts) or _Accounts()
    account = (accounts.controllers or {}).get(name) or _Account()
    is_superuser = account.last_known_access == "superuser"
    return KnownController(name, directory, details.uuid, _place(details), account.user, account.password, is_superuser)


def _place(details: _Details) -> Place:
    endpoints = usable_endpoints(details.api_endpoints or ())
    dns_cache = {host: sorted(addresses or ()) for host, addresses in (details.dns_cache or {}).items()}
    return Place(
        endpoints, details.ca_cert or None, details.public_hostname, dns_cache, details.proxy_config, learns=True
    )


def _chosen_by_environment() -> str | None:
    model, named = os.environ.get("JUJU_MODEL", ""), os.environ.get("JUJU_CONTROLLER")
    of_model = model.partition(":")[0] if ":" in model else None
    if of_model and named and of_model != named:
        raise ConfigError(_SETTING, f'JUJU_MODEL names the controller "{of_model}", but JUJU_CONTROLLER is "{named}"')
    return of_model or named


def _read(path: Path, shape: type[T]) -> T | None:
    try:
        path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(_SETTING, f"cannot read {path}: {error.strerror}") from None
    text = read_small_file(path, _SETTING, mebibytes=16)
    try:
        return msgspec.convert(load_yaml(text, first_only=True) or {}, shape)
    except ValueError as error:
        raise ConfigError(_SETTING, f"{path}: {error}") from None


@attrs.define(kw_only=True, repr=False)
class ControllerAccess:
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
        place = known.place if known else Place((), None)
        if self._endpoints:
            try:
                endpoints = tuple(map(parse_endpoint, self._endpoints))
            except ValueError as error:
                raise ConfigError("endpoints", str(error)) from None
            place = attrs.evolve(place, endpoints=endpoints, proxy_config=None, learns=False)
        elif not place.endpoints:
            raise ConfigError(_SETTING, "the Juju client knows no address for it; is its bootstrap still under way?")
        ca_cert: str | None
        if self._ca_cert_file is not None:
            setting, ca_cert = "ca_cert_file", read_small_file(self._ca_cert_file, "ca_cert_file")
        elif self._ca_cert is not None or known is None:
            setting, ca_cert = "ca_cert", self._ca_cert
        else:
            setting, ca_cert = "controller", place.ca_cert
        # A CA that was set outright is the only one to trust.
        place = place if setting == "controller" else attrs.evolve(place, ca_cert=ca_cert, public_hostname=None)
        if self._dialer is not None and self._dialer.place == place:
            return self._dialer
        try:
            return Dialer(place)
        except ValueError as error:
            raise ConfigError(setting, str(error)) from None
