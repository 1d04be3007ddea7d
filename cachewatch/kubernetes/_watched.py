"""What to watch: the entries of `resources`, checked and with the source's defaults filled in."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Required, TypedDict

import attrs

from cachewatch.cache import BadQuery, ConfigError, parse_labels, suggest

from ._wire import Transform

_RESOURCE = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]{0,317}")
_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_FIELD_TERM = r"[^=!,\s][^=!,]*(?:==|!=|=)(?:[^=,\\]|\\.)*"
_FIELD_SELECTOR = re.compile(rf"(?:{_FIELD_TERM}(?:,\s*{_FIELD_TERM})*)?")


class ResourceOptions(TypedDict, total=False):
    """An entry of `resources` with settings of its own, each in place of the source's."""

    name: Required[str]
    required: bool
    namespaces: Iterable[str]
    label_selector: str
    field_selector: str
    metadata_only: bool
    keep_managed_fields: bool
    page_size: int
    transform: Transform | None


@attrs.frozen
class Watched:
    name: str
    required: bool = True
    namespaces: tuple[str, ...] = ()  # none: all
    label_selector: str = ""
    field_selector: str = ""
    metadata_only: bool = False
    keep_managed_fields: bool = False
    page_size: int = 500
    transform: Transform | None = None

    def identity(self) -> list[object]:
        """The settings that decide which data it gives."""
        transform = self.transform and ".".join(getattr(self.transform, key, "") for key in ("__module__", "__name__"))
        selection = [self.name, sorted(self.namespaces), self.label_selector, self.field_selector]
        return [*selection, self.metadata_only, self.keep_managed_fields, transform]


def read_resources(resources: Iterable[str | ResourceOptions], defaults: Mapping[str, Any]) -> tuple[Watched, ...]:
    defaults = {key: _checked(key, key, value) for key, value in defaults.items()}
    if isinstance(resources, str | Mapping) or not isinstance(resources, Iterable) or not (listed := list(resources)):
        raise ConfigError("resources", f'expected a list such as ["pods", "deployments.apps"], got {resources!r:.80}')
    watched: list[Watched] = []
    for position, entry in enumerate(listed):
        where = f"resources[{position}]"
        options = {"name": entry} if isinstance(entry, str) else entry
        if not isinstance(options, Mapping) or "name" not in options:
            raise ConfigError(where, f"expected a resource's name, or a table with one, got {entry!r:.80}")
        new = Watched(**defaults | {key: _checked(f"{where}.{key}", key, value) for key, value in options.items()})
        if any(old.name.lower() == new.name.lower() and _overlap(old, new) for old in watched):
            raise ConfigError(where, f'"{new.name}" is listed twice for the same namespace')
        watched.append(new)
    return tuple(watched)


def _overlap(one: Watched, other: Watched) -> bool:
    return not one.namespaces or not other.namespaces or not set(one.namespaces).isdisjoint(other.namespaces)


def _checked(setting: str, key: str, value: Any) -> Any:
    match key:
        case "name":
            valid, expected = _matches(_RESOURCE, value), 'one resource as kubectl names it, such as "deployments.apps"'
        case "required" | "metadata_only" | "keep_managed_fields":
            valid, expected = isinstance(value, bool), "true or false"
        case "namespaces":
            value = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else value
            valid = isinstance(value, tuple) and all(_matches(_NAMESPACE, each) for each in value)
            value, expected = tuple(dict.fromkeys(value)) if valid else value, "a list of namespaces, or none for all"
        case "label_selector":
            valid, expected = isinstance(value, str), 'a selector such as "app=web,tier!=cache"'
            try:
                parse_labels(value if valid else None)
            except BadQuery as error:
                raise ConfigError(setting, error.problem) from None
        case "field_selector":
            valid, expected = _matches(_FIELD_SELECTOR, value), 'a selector such as "status.phase!=Succeeded"'
        case "page_size":
            valid, expected = type(value) is int and value > 0, "a whole number, 1 or more"
        case "transform":
            valid, expected = value is None or callable(value), "a function"
        case _:
            raise ConfigError(setting, f"unknown key{suggest(str(key), attrs.fields_dict(Watched))}")
    if not valid:
        raise ConfigError(setting, f"expected {expected}, got {value!r:.200}")
    return value


def _matches(pattern: re.Pattern[str], value: object) -> bool:
    return isinstance(value, str) and pattern.fullmatch(value) is not None
