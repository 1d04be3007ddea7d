"""The files that the Juju client keeps, and the stand-in for the client itself."""

import json
import secrets
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from ._releases import Json

if TYPE_CHECKING:
    from ._controller import FakeJuju


def write_client_files(juju: "FakeJuju", directory: Path, user: str, password: bool) -> Path:
    if not juju.endpoints:
        raise RuntimeError("the controller has no endpoints before `async with`")
    account = {"user": user, "last-known-access": "superuser" if user in juju._superusers else "login"}
    cookies = []
    if password:
        account["password"] = juju._passwords[user]
    else:
        cookie = juju._cookies.setdefault(user, secrets.token_hex(8))
        cookies.append({"Name": "macaroon-login", "Value": cookie, "Domain": "127.0.0.1", "Path": "/"})
    _write_private(directory / "cookies" / f"{juju.name}.json", json.dumps(cookies))
    controller = {
        "uuid": juju.uuid,
        "api-endpoints": juju.endpoints,
        "ca-cert": juju.ca_cert,
        "cloud": "localhost",
        "region": "localhost",
        "type": "lxd",
        "agent-version": juju.version,
    }
    visible = [model for model in juju.models if juju._access(user, model)]
    models: Json = {"models": {f"{m.owner}/{m.name}": {"uuid": m.uuid, "type": m.type} for m in visible}}
    if visible:
        models["current-model"] = f"{visible[-1].owner}/{visible[-1].name}"
    _add_entry(directory / "controllers.yaml", juju.name, controller, {"current-controller": juju.name})
    _add_entry(directory / "accounts.yaml", juju.name, account, {})
    _add_entry(directory / "models.yaml", juju.name, models, {})
    return directory


def write_command(directory: Path) -> Path:
    # Run by path, so that each call does not pay for importing the package.
    command = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("_juju_command.py"))])
    default = f'[ -n "$JUJU_DATA" ] || export JUJU_DATA={shlex.quote(str(directory.resolve()))}'
    path = directory / "juju"
    _write_private(path, f'#!/bin/sh\n{default}\nexec {command} "$@"\n')
    path.chmod(0o700)
    return path


def _add_entry(path: Path, name: str, entry: Json, top: Json) -> None:
    document = yaml.safe_load(path.read_text()) if path.exists() else {"controllers": {}}
    document["controllers"][name] = entry
    _write_private(path, yaml.safe_dump(document | top))


def _write_private(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.write_text(text)
