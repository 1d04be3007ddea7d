"""What a model's facades tell of its users, config and constraints."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from cachewatch.juju.protocol import Json, Refusal, Release

from ._fullstatus import base_fields
from ._state import ModelState

_OPTION_TYPES = {bool: "boolean", int: "int", float: "float"}
_TRUST = "Does this application have access to trusted credentials"


def each(names: Iterable[str], read: Callable[[str], Json]) -> list[Json]:
    """The results of a bulk call, in which one item's failure is only that item's."""
    results = []
    for name in names:
        try:
            results.append(read(name))
        except Refusal as error:
            results.append({"error": {"message": error.message, "code": error.code}})
    return results


def listing(model: ModelState, *, qualified: bool) -> Json:
    owner = {"qualifier": model.owner} if qualified else {"owner-tag": f"user-{model.owner}"}
    return {"name": model.name, "uuid": model.uuid, "type": model.type, **owner}


def model_info(model: ModelState, release: Release, user: str, access: str) -> Json:
    """Only a model's admins see its other users, and its machines take write access."""
    info, status = model.entity, model.entity["status"]
    users = [
        {"model-tag": "", "user": name, "display-name": "", "last-connection": None, "access": granted}
        for name, granted in sorted(model.access.items())
        if access == "admin" or name == user
    ]
    machines = [
        {"id": name, "instance-id": machine["instance-id"], "status": machine["agent-status"]["current"]}
        for name, machine in (model.all("machine") if access != "read" else {}).items()
    ]
    feature = {"name": "juju", "description": "the version of Juju used by the model", "version": info["version"]}
    return {
        **{key: info[key] for key in ("life", "controller-uuid", "is-controller", "cloud-region")},
        "provider-type": "kubernetes" if model.type == "caas" else "lxd",
        "cloud-tag": f"cloud-{info['cloud']}",
        "status": {"status": status["current"], "info": status["message"], "since": status.get("since")},
        "users": users,
        "machines": machines or None,
        **({"secret-backends": None} if release.major > 2 else {}),
        **({"sla": info["sla"]} if release.major < 4 else {}),
        "agent-version": info["version"],
        "supported-features": [feature],
    }


def model_config(model: ModelState) -> Json:
    config = model.entity.get("config", {})
    return {"config": {key: {"value": value, "source": "model"} for key, value in config.items()}}


def charm_config(model: ModelState, name: str) -> Json:
    application = _application(model, name)
    charm = model.tables["charm"].get(application["charm-url"])
    defaults = msgspec.json.decode(charm[2]).get("config", {}) if charm else {}
    chosen = application.get("config") or {}
    return {"config": {key: _option(defaults.get(key), chosen.get(key)) for key in defaults | chosen}}


def constraints(model: ModelState, name: str) -> Json:
    return {"constraints": _application(model, name)["constraints"]}


def application_settings(model: ModelState, release: Release, name: str) -> Json:
    charm = _application(model, name)["charm-url"].partition(":")[2].rpartition("/")[2].rpartition("-")[0]
    return {
        "application": name,
        "charm": charm,
        **charm_config(model, name),
        "application-config": {"trust": _option(False, None) | {"description": _TRUST, "type": "bool"}},
        **constraints(model, name),
        **base_fields(model.bases[name], release, risk=release.major < 4),
        "channel": model.channels[name],
    }


def _application(model: ModelState, name: str) -> Json:
    if name not in model.tables["application"]:
        raise Refusal(f'application "{name}" not found', "not found")
    return msgspec.json.decode(model.tables["application"][name][2], type=Json)


def _option(default: Any, chosen: Any) -> Json:
    """Juju calls a value that equals the default `default`, even if a user has set it."""
    value = default if chosen is None else chosen
    source = "unset" if value is None else "default" if value == default else "user"
    known = {key: each for key, each in (("default", default), ("value", value)) if each is not None}
    return {"description": "", "source": source, "type": _OPTION_TYPES.get(type(value), "string"), **known}
