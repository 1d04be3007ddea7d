"""What a program declares of a reconciler, the ready-made predicates for `when`, and its statistics."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Annotated, Any, TypeAlias, TypedDict, TypeVar, Unpack

import attrs

from cachewatch.base import (
    BadQuery,
    CachewatchError,
    ConfigError,
    Delay,
    Duration,
    Rule,
    check_flag,
    check_takes,
    checked,
    is_async,
    parse_duration,
)
from cachewatch.cache import Change, Filters, Key, Query, Updated
from cachewatch.control.pools import check_amount
from cachewatch.kubernetes import Object, object_of, told_type
from cachewatch.reading import Reader
from cachewatch.store import Record
from cachewatch.tasks import for_trio

from ._context import Context

Predicate: TypeAlias = Callable[[Change[Any]], object]

Reconcile: TypeAlias = Callable[[Key, Context], object]
OnGone: TypeAlias = Callable[[Key, Any, Context], object]
MapKeys: TypeAlias = Callable[[Key, Any, Reader], Key | str | Iterable[Key | str] | None]

B = TypeVar("B", bound=Callable[[], Awaitable[object]])
G = TypeVar("G", bound=OnGone)
M = TypeVar("M", bound=MapKeys)

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0)
_RESULTS = ("success", "requeue", "conflict", "paused", "error", "terminal", "timeout")


@attrs.frozen
class Unconverted:
    """A predicate that is given whole objects, since a program's class may lack the fields that it compares."""

    predicate: Predicate

    def __call__(self, change: Change[Any]) -> object:
        return self.predicate(change)


def changed(*fields: str) -> Predicate:
    """Pass an update only if one of these dotted fields differs; pass every addition and removal.

    For Kubernetes objects, "generation", "labels" and "annotations" mean those of the metadata. "generation" also
    passes the start of a deletion.
    """
    if not fields or not all(isinstance(field, str) and all(field.split(".")) for field in fields):
        raise ConfigError("fields", f'expected names such as "generation" or "status.phase", got {fields!r:.80}')

    def predicate(change: Change[Any]) -> bool:
        return not isinstance(change, Updated) or any(_read(change.old, f) != _read(change.new, f) for f in fields)

    return Unconverted(predicate)


def _read(value: Any, field: str) -> Any:
    if isinstance(value, Record) and field == "generation":
        return value.generation, value.deleted_at
    if told_type(value.__class__):
        value = object_of(value, "value")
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


class TerminalError(CachewatchError):
    """Raise it where trying again can't help. The key runs again only when something wakes it."""


class ReconcilerOptions(TypedDict, total=False):
    """The keyword arguments of `Control.reconciler`. The filters bind every way of waking it.

    Args:
        name: For logs, metrics and the field manager; by default the function's. Renaming a reconciler orphans the
            fields that it applied.
        source: Only the objects of this source.
        scope: Only those of this namespace or model.
        labels: Only those that pass this label selector.
        where: Only those that pass these clauses.
        expr: Only those that pass these CEL expressions.
        when: A function of the `Added`, `Updated` or `Removed` change, which says whether it wakes the key.
        workers: How many keys run at once.
        timeout: After this, a pass is cancelled and retried.
        resync: Every object gets a pass at least this often.
        shutdown_grace: How long the passes under way may go on at shutdown.
        retry_rate: The most retries a second across all keys, after a burst of ten seconds' worth.
    """

    name: str | None
    source: str | None
    scope: str | None
    labels: Any
    where: str | Iterable[str] | None
    expr: str | Iterable[str] | None
    when: Predicate | None
    workers: Annotated[int, Rule(least=1, most=10_000)]
    timeout: Duration
    resync: Duration
    shutdown_grace: Delay
    retry_rate: float | None


@attrs.frozen
class Interest:
    """Changes that wake a reconciler. Without `keys`, they are of its own kind or, with `owners`, of what it owns."""

    query: Query
    when: Predicate | None
    keys: MapKeys | None = None
    owners: str | None = None  # "controller" or "all"


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.total += seconds


@attrs.define
class Statistics:
    """One reconciler's, across its terms as leader."""

    results: dict[str, int] = attrs.Factory(lambda: dict.fromkeys(_RESULTS, 0))
    writes: int = 0
    waits: Histogram = attrs.Factory(Histogram)
    durations: Histogram = attrs.Factory(Histogram)
    #: While it runs here: gives how many keys are waiting, running and paused.
    keys: Callable[[], tuple[int, int, int]] | None = None


class Definition:
    """All that a program has said about one reconciler."""

    @checked
    def __init__(self, kind: type | str, function: object, **options: Unpack[ReconcilerOptions]) -> None:
        self.function = _adapted(function, "reconciler", "key", "context")
        self.name = getattr(function, "__name__", "").strip("_") if (name := options.get("name")) is None else name
        if not _NAME.fullmatch(self.name):
            expected = "up to 63 letters, digits, '.', '_' and '-', with a letter or digit at each end"
            raise ConfigError("name", f"expected {expected}, got {self.name!r:.80}")
        filters: Any = {key: options.get(key) for key in ("source", "scope", "labels", "where", "expr")}
        self.own = _interest(kind, options.get("when"), filters)
        self.related: list[Interest] = []
        self.background: list[Callable[[], Awaitable[object]]] = []
        self.on_gone: Callable[..., Awaitable[object]] | None = None
        self.workers = options.get("workers", 1)
        self.timeout = parse_duration(options.get("timeout", "5m"), "timeout")
        self.resync = parse_duration(options.get("resync", "10h"), "resync")
        self.shutdown_grace = parse_duration(options.get("shutdown_grace", "30s"), "shutdown_grace", allow_zero=True)
        self.retry_rate = None if (rate := options.get("retry_rate")) is None else check_amount(rate, "retry_rate")
        if self.retry_rate == 0:
            raise ConfigError("retry_rate", "expected more than zero, or None for no limit")
        #: Set while it runs in this process.
        self.wake: Callable[[Key | str, float], None] | None = None


class Reconciler:
    """What `Control.reconciler` makes of a function. Its methods add the other things that wake it.

    Attributes:
        name: Its name in logs and metrics.
    """

    def __init__(self, definition: Definition) -> None:
        self.name = definition.name
        self._definition = definition

    def __repr__(self) -> str:
        return f"<Reconciler {self.name}>"

    def owns(
        self, kind: type | str, *, all_owners: bool = False, when: Predicate | None = None, **filters: Unpack[Filters]
    ) -> None:
        """Wake the controlling owner, or every owner, of each record or Kubernetes object of `kind` that changes."""
        owners = "all" if check_flag(all_owners, "all_owners") else "controller"
        self._add(attrs.evolve(_interest(kind, when, filters), owners=owners))

    def watches(
        self, kind: type | str, *, when: Predicate | None = None, **filters: Unpack[Filters]
    ) -> Callable[[M], M]:
        """Decorate `f(key, value, cache)`, which says what to wake when an entity of `kind`, in any source, changes.

        It returns a key, a name, several of them or None. An update asks it about both the old and the new value.
        A name means the object in the changed entity's source and scope; if that source lacks the reconciler's kind,
        every object of that name.
        """
        interest = _interest(kind, when, filters)

        def register(keys: M) -> M:
            if not callable(keys) or is_async(keys):
                raise ConfigError("watches", f"expected a plain function of (key, value, cache), got {keys!r:.80}")
            check_takes(keys, "watches", "key", "value", "cache")
            self._add(attrs.evolve(interest, keys=keys))
            return keys

        return register

    def on_gone(self, function: G) -> G:
        """Decorate `f(key, last, context)`, to run in the reconciler's place for an object that is gone.

        `last` is its last value, or None if the key was woken while absent or the value does not fit its class.
        """
        self._definition.on_gone = _adapted(function, "on_gone", "key", "last", "context")
        return function

    def background(self, function: B) -> B:
        """Decorate `async f()`, to run for as long as the reconciler does in this process: a place to call `wake`.

        If it raises, it is started again with backoff.
        """
        self._check_idle()
        self._definition.background.append(_adapted(function, "background"))
        return function

    def wake(self, key: Key | str, *, after: Duration = 0) -> None:
        """Tell it of an outside event, from any thread. A name stands for every object of that name.

        It does nothing while the reconciler isn't running here: each start passes over everything.
        """
        if not isinstance(key, Key | str):
            raise ConfigError("key", f"expected a Key or a name, got {key!r:.80}")
        seconds = parse_duration(after, "after", allow_zero=True)
        if (wake := self._definition.wake) is not None:
            wake(key, seconds)

    def _add(self, interest: Interest) -> None:
        self._check_idle()
        self._definition.related.append(interest)

    def _check_idle(self) -> None:
        if self._definition.wake is not None:
            raise RuntimeError(f"the reconciler {self.name} is running already: say what wakes it first")


def _interest(kind: type | str, when: Predicate | None, filters: Filters) -> Interest:
    if not isinstance(kind, type | str):
        raise ConfigError("kind", f'expected a name or a class, as in @control.reconciler("unit"), got {kind!r:.80}')
    if when is not None and (not callable(when) or is_async(when)):
        raise ConfigError("when", f"expected a plain function of a change, got {when!r:.80}")
    try:
        return Interest(Query(kind, **filters), when)
    except BadQuery as error:
        raise ConfigError(error.parameter, error.problem) from None


def _adapted(function: Any, setting: str, *parameters: str) -> Callable[..., Awaitable[object]]:
    if not callable(function) or (not parameters and not is_async(function)):  # nothing could stop a plain `background`
        raise ConfigError(setting, f"expected `async def f({', '.join(parameters)})`, got {function!r:.80}")
    return for_trio(check_takes(function, setting, *parameters))
