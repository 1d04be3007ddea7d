"""Ready-made predicates for `when`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from cachewatch.cache import Change, ConfigError, Updated
from cachewatch.kubernetes import Object
from cachewatch.store import Record

Predicate: TypeAlias = Callable[[Change[Any]], object]


def changed(*fields: str) -> Predicate:
    """Pass an update only if one of these dotted fields differs; pass every addition and removal.

    For Kubernetes objects, "generation", "labels" and "annotations" mean those of the metadata. "generation" also
    passes the start of a deletion.
    """
    if not fields or not all(isinstance(field, str) and all(field.split(".")) for field in fields):
        raise ConfigError("fields", f'expected names such as "generation" or "status.phase", got {fields!r:.80}')

    def predicate(change: Change[Any]) -> bool:
        return not isinstance(change, Updated) or any(_read(change.old, f) != _read(change.new, f) for f in fields)

    return predicate


def _read(value: Any, field: str) -> Any:
    if isinstance(value, Record) and field == "generation":
        return value.generation, value.deleted_at
    if isinstance(value, Object):
        if field == "generation":  # a kind without one, such as ConfigMap, passes on any change
            metadata = value.metadata
            return metadata.generation or metadata.resource_version, metadata.deletion_timestamp
        if field in ("labels", "annotations"):
            return getattr(value.metadata, field)
        value = value.decode()
    parts = field.split(".")
    while parts and value is not None:
        if isinstance(value, Mapping):
            if (rest := ".".join(parts)) in value:  # a label's key has dots of its own
                return value[rest]
            value = value.get(parts.pop(0))
        else:
            value = getattr(value, parts.pop(0))
    return value
