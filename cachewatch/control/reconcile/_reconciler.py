"""What a program declares of a reconciler, and the ready-made predicates for `when`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, TypeVar, Unpack

import attrs

from cachewatch.base import (
    BadQuery,
    CachewatchError,
    ConfigError,
    Duration,
    check_flag,
    check_integer,
    check_takes,
    is_async,
    parse_duration,
)
from cachewatch.cache import Change, Filters, Key, Query, Updated
from cachewatch.kubernetes import Object
from cachewatch.reading import Reader
from cachewatch.store import Record

from .._limits import check_amount

if TYPE_CHECKING:
    from ._context import Context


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


Reconcile: TypeAlias = Callable[[Key, "Context"], Awaitable[object]]
OnGone: TypeAlias = Callable[[Key, Any, "Context"], Awaitable[object]]
MapKeys: TypeAlias = Callable[[Key, Any, Reader], Key | str | Iterable[Key | str] | None]

B = TypeVar("B", bound=Callable[[], Awaitable[object]])
G = TypeVar("G", bound=OnGone)
M = TypeVar("M", bound=MapKeys)

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")


class TerminalError(CachewatchError):
    """Raise it where trying again can't help. The key runs again only when something wakes it."""


class ReconcilerOptions(TypedDict, total=False):
    """The keyword arguments of `Control.reconciler`."""

    name: str
    source: str | None
    scope: str | None
    labels: Any
    where: str | Iterable[str] | None
    when: Predicate | None
    workers: int
    timeout: Duration
    resync: Duration
    shutdown_grace: Duration
    retry_rate: float | None


@attrs.frozen
class Trigger:
    """Changes that wake a reconciler. Without `keys`, they are of its own kind or, with `owners`, of what it owns."""

    query: Query
    when: Predicate | None
    keys: MapKeys | None = None
    owners: str | None = None  # "controller" or "all"


class Reconciler:
    """What `Control.reconciler` makes of a function. Its methods add the other things that wake it."""

    def __init__(
        self,
        kind: type | str,
        function: Reconcile,
        *,
        name: str | None = None,
        source: str | None = None,
        scope: str | None = None,
        labels: Any = None,
        where: str | Iterable[str] | None = None,
        when: Predicate | None = None,
        workers: int = 1,
        timeout: Duration = "5m",
        resync: Duration = "10h",
        shutdown_grace: Duration = "30s",
        retry_rate: float | None = None,
    ) -> None:
        _check_async(function, "reconciler", "key", "context")
        self.name = getattr(function, "__name__", "").strip("_") if name is None else name
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            expected = "up to 63 letters, digits, '.', '_' and '-', with a letter or digit at each end"
            raise ConfigError("name", f"expected {expected}, got {self.name!r:.80}")
        self._function = function
        self._own = _trigger(kind, when, {"source": source, "scope": scope, "labels": labels, "where": where})
        self._related: list[Trigger] = []
        self._background: list[Callable[[], Awaitable[object]]] = []
        self._on_gone: OnGone | None = None
        self._workers = check_integer(workers, "workers", 1, 10_000)
        self._timeout = parse_duration(timeout, "timeout")
        self._resync = parse_duration(resync, "resync")
        self._shutdown_grace = parse_duration(shutdown_grace, "shutdown_grace", allow_zero=True)
        self._retry_rate = None if retry_rate is None else check_amount(retry_rate, "retry_rate")
        if self._retry_rate == 0:
            raise ConfigError("retry_rate", "expected more than zero, or None for no limit")
        self._wake: Callable[[Key | str, float], None] | None = None

    def __repr__(self) -> str:
        return f"<Reconciler {self.name}>"

    def owns(
        self, kind: type | str, *, all_owners: bool = False, when: Predicate | None = None, **filters: Unpack[Filters]
    ) -> None:
        """Wake the controlling owner, or every owner, of each record or Kubernetes object of `kind` that changes."""
        owners = "all" if check_flag(all_owners, "all_owners") else "controller"
        self._add(attrs.evolve(_trigger(kind, when, filters), owners=owners))

    def watches(
        self, kind: type | str, *, when: Predicate | None = None, **filters: Unpack[Filters]
    ) -> Callable[[M], M]:
        """Decorate `f(key, value, cache)`, which says what to wake when an entity of `kind`, in any source, changes.

        It returns a key, a name, several of them or None. An update asks it about both the old and the new value.
        """
        trigger = _trigger(kind, when, filters)

        def register(keys: M) -> M:
            if not callable(keys) or inspect.iscoroutinefunction(keys):
                raise ConfigError("watches", f"expected a plain function of (key, value, cache), got {keys!r:.80}")
            check_takes(keys, "watches", "key", "value", "cache")
            self._add(attrs.evolve(trigger, keys=keys))
            return keys

        return register

    def on_gone(self, function: G) -> G:
        """Decorate `async f(key, last, context)`, to run in the reconciler's place for an object that is gone.

        `last` is its last value, or None if the key was woken while absent.
        """
        _check_async(function, "on_gone", "key", "last", "context")
        self._on_gone = function
        return function

    def background(self, function: B) -> B:
        """Decorate `async f()`, to run for as long as the reconciler does in this process: a place to call `wake`.

        If it raises, it is started again with backoff.
        """
        _check_async(function, "background")
        self._check_idle()
        self._background.append(function)
        return function

    def wake(self, key: Key | str, *, after: Duration = 0) -> None:
        """Tell it of an outside event, from any thread. A name stands for every object of that name.

        It does nothing while the reconciler isn't running here: each start passes over everything.
        """
        if not isinstance(key, Key | str):
            raise ConfigError("key", f"expected a Key or a name, got {key!r:.80}")
        seconds = parse_duration(after, "after", allow_zero=True)
        if (wake := self._wake) is not None:
            wake(key, seconds)

    def _add(self, trigger: Trigger) -> None:
        self._check_idle()
        self._related.append(trigger)

    def _check_idle(self) -> None:
        if self._wake is not None:
            raise RuntimeError(f"the reconciler {self.name} is running already: say what wakes it first")


def _trigger(kind: type | str, when: Predicate | None, filters: Filters) -> Trigger:
    if not isinstance(kind, type | str):
        raise ConfigError("kind", f'expected a name or a class, as in @control.reconciler("unit"), got {kind!r:.80}')
    if when is not None and (not callable(when) or inspect.iscoroutinefunction(when)):
        raise ConfigError("when", f"expected a plain function of a change, got {when!r:.80}")
    try:
        return Trigger(Query(kind, **filters), when)
    except BadQuery as error:
        raise ConfigError(error.parameter, error.problem) from None


def _check_async(function: Any, setting: str, *parameters: str) -> None:
    if not is_async(function):
        raise ConfigError(setting, f"expected `async def f({', '.join(parameters)})`, got {function!r:.80}")
    check_takes(function, setting, *parameters)
