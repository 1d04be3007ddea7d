"""What the `juju` command knows of a controller: `controllers.yaml` and `accounts.yaml`."""

import os
from pathlib import Path
from typing import TypeVar

import attrs
import msgspec

from cachewatch._files import read_small_file
from cachewatch.cache import ConfigError, some_of, suggest

from ._wire import Wire
from ._yaml import load_yaml

T = TypeVar("T")

_SETTING = "controller"


class _Details(Wire):
    uuid: str | None = None
    api_endpoints: list[str] | None = None
    ca_cert: str | None = None
    agent_version: str | None = None


class _Controllers(Wire):
    controllers: dict[str, _Details] | None = None
    current_controller: str | None = None


class _Account(Wire):
    user: str | None = None
    password: str | None = None
    last_known_access: str | None = None


class _Accounts(Wire):
    controllers: dict[str, _Account] | None = None


@attrs.frozen
class KnownController:
    name: str
    directory: Path
    uuid: str | None
    endpoints: tuple[str, ...]
    ca_cert: str | None
    user: str | None
    password: str | None = attrs.field(repr=False)
    is_superuser: bool


def data_directory() -> Path:
    if directory := os.environ.get("JUJU_DATA"):
        return Path(directory)
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "juju"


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
    details = known[name]
    accounts = _read(directory / "accounts.yaml", _Accounts) or _Accounts()
    account = (accounts.controllers or {}).get(name, _Account())
    return KnownController(
        name,
        directory,
        details.uuid,
        tuple(details.api_endpoints or ()),
        details.ca_cert or None,
        account.user,
        account.password,
        account.last_known_access == "superuser",
    )


def _chosen_by_environment() -> str | None:
    controller, colon, _ = os.environ.get("JUJU_MODEL", "").partition(":")
    return os.environ.get("JUJU_CONTROLLER") or (controller if colon else None)


def _read(path: Path, shape: type[T]) -> T | None:
    try:
        path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(_SETTING, f"cannot read {path}: {error.strerror}") from None
    text = read_small_file(path, _SETTING, mebibytes=16)
    try:
        return msgspec.convert(load_yaml(text) or {}, shape)
    except ValueError as error:
        raise ConfigError(_SETTING, f"{path}: {error}") from None
