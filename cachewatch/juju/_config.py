"""Config as a model, an application or a unit has it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from cachewatch.cache import CachewatchError, FrozenDict

from ._entities import Application, Branch, Charm, Unit
from ._model_data import ModelData
from ._tallies import BY_ASSIGNED_UNIT
from ._values import Config

_DELETED = 2


class ConfigUnavailable(CachewatchError):
    """The source does not report config, or a unit's can't be worked out yet."""


def config_of(data: ModelData, application: str | None) -> Config:
    """An application's own settings, or with None the model's."""
    config = (data.model if application is None else data.need(Application, application)).config
    if config is None:
        whose = f"model {data.name}" if application is None else f"application {application} in {data.name}"
        raise ConfigUnavailable(
            f"source {data.source.name} does not report the config of {whose}: Juju's status, whether polled or "
            "saved, holds no config; only a watched controller (before Juju 4) gives it"
        )
    return config


def unit_config(data: ModelData, name: str) -> Config:
    unit = data.need(Unit, name)
    settings = with_branch(application_config(data, unit), unit, branch_of(data, unit))
    charm = data.get(Charm, charm_url(unit))
    if charm is None:
        raise ConfigUnavailable(f"the charm {unit.charm_url} of unit {name} is not in the cache")
    return FrozenDict({**(charm.config or {}), **settings})


def application_config(data: ModelData, unit: Unit) -> Config:
    if data.get(Application, unit.application) is None:
        raise ConfigUnavailable(f"the application of unit {unit.name} is not in the cache")
    return config_of(data, unit.application)


def charm_url(unit: Unit) -> str:
    if not unit.charm_url:
        raise ConfigUnavailable(f"unit {unit.name} has no charm yet")
    return unit.charm_url


def branch_of(data: ModelData, unit: Unit) -> Branch | None:
    """Juju lets a unit track one branch at most."""
    names = data.names_in(BY_ASSIGNED_UNIT, (unit.application, unit.name))
    return data.get(Branch, min(names)) if names else None


def with_branch(config: Config, unit: Unit, branch: Branch | None) -> dict[str, Any]:
    settings = dict(config)
    for change in () if branch is None else branch.charm_config.get(unit.application, ()):
        if change.type == _DELETED:
            settings.pop(change.key, None)
        else:
            settings[change.key] = change.new
    return settings


def config_hash(url: str, settings: Mapping[str, Any]) -> str:
    """Never serve it: a short secret can be guessed from it."""
    # On a replica every secret reads the same, and only its fingerprint tells that it has changed.
    values = {key: [value, getattr(value, "fingerprint", None)] for key, value in settings.items()}
    return hashlib.sha256(json.dumps([url, values], sort_keys=True, default=repr).encode()).hexdigest()
