"""The one object on which everything that acts is registered."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, TypeVar, Unpack

from cachewatch.base import ConfigError, Delay, Duration, check_integer, parse_duration, suggest
from cachewatch.reading import Cache
from cachewatch.store import RecordKind, Store

from ._election import LEASE_KIND
from ._limits import check_amounts
from ._steps import Driver, Plan, asks_for_work
from ._triggers import OCCURRENCE_KIND, Trigger, make_trigger
from .collections import COLLECTION, DEFAULT_INDEX, Collections, RecordSource, Spec
from .jobs import HISTORY_KIND, JOB_KIND, Handler, HandlerOptions, Job, JobContext, Jobs
from .pools import LEDGER_KIND, Declared, Pools, Terms, read_resources
from .reconcile import EVENT_LOG, Reconcile, Reconciler, ReconcilerOptions, Reconcilers

F = TypeVar("F", bound=Callable[[Job, JobContext], Any])

STORE_SOURCE = "store"
_MAX_LEASE = 86400
_OWN_KINDS = (JOB_KIND, HISTORY_KIND, LEDGER_KIND, OCCURRENCE_KIND, LEASE_KIND, EVENT_LOG, COLLECTION)


class Running(NamedTuple):
    cache: Cache
    store: Store
    jobs: Jobs
    pools: Pools


class Control:
    """Register reconcilers, handlers, triggers and pools on it, then run it with `open_control`. Plugins get one.

    This process runs up to `workers` jobs at once. A job's claim expires if it is not renewed for `lease`. Finished
    jobs are kept for `retention`, and no more than `max_history` of them. `capacity` is what the pools share.
    """

    def __init__(
        self,
        *,
        workers: int = 16,
        lease: Duration = "30s",
        retention: Duration = "7d",
        max_history: int = 10_000,
        capacity: Mapping[str, float] | None = None,
    ) -> None:
        self._workers = check_integer(workers, "workers", 0)
        self._lease = parse_duration(lease, "lease")
        if self._lease > _MAX_LEASE:
            raise ConfigError("lease", f"expected at most a day, got {lease!r:.80}")
        self._retention = parse_duration(retention, "retention")
        self._max_history = check_integer(max_history, "max_history", 1)
        self._declared = Declared(None if capacity is None else check_amounts(capacity, "capacity"))
        self._handlers: dict[str, Handler] = {}
        self._triggers: dict[str, Trigger] = {}
        self._reconcilers = Reconcilers()
        self._collections: Collections | None = None
        #: What the store's source caches, by name.
        self._kinds = {name: RecordKind(name) for name in (JOB_KIND, HISTORY_KIND, LEDGER_KIND, OCCURRENCE_KIND)}
        #: More to run: each is entered once `cache`, `store`, `jobs` and `pools` are there, and left before jobs stop.
        self._parts: list[Callable[[], AbstractAsyncContextManager[object]]] = []
        self._running: Running | None = None

    def handler(self, action: str, **options: Unpack[HandlerOptions]) -> Callable[[F], F]:
        """Register a function of `(job, context)`, async or plain, to carry out the jobs of an action.

        It runs at least once for each job, and again if its process is lost on the way.
        """
        if callable(action):
            raise ConfigError("action", 'expected a name, as in @control.handler("restart")')

        def register(function: F) -> F:
            self._check_idle()
            handler = Handler(action, function, **options)
            if action in self._handlers:
                raise ConfigError("action", f'"{action}" has a handler already')
            self._handlers[action] = handler
            return function

        return register

    def trigger(
        self,
        kind: type | str,
        *,
        action: str,
        source: str | None = None,
        scope: str | None = None,
        labels: str | Mapping[str, str] | None = None,
        where: str | Iterable[str] | None = None,
        for_: Delay = 0,
        name: str | None = None,
    ) -> None:
        """Submit a job each time that an entity has come to match the filters, and has done so for `for_`.

        Occurrences are remembered under `name`, which by default follows from all the other arguments.
        """
        self._check_idle()
        trigger = make_trigger(kind, action, source, scope, labels, where, for_, name)
        if trigger.name in self._triggers:
            raise ConfigError("name" if name else "action", "there is such a trigger already")
        self._triggers[trigger.name] = trigger

    def pool(self, path: str, resources: Terms, *, controller_limit: float | None = None) -> None:
        """Have a pool created, or updated, at the start."""
        self._check_idle()
        if not isinstance(path, str) or not path.startswith("/") or not (path := path.removesuffix("/")):
            raise ConfigError("path", f'expected a path such as "/ops/repairs", got {path!r:.80}')
        if path in self._declared.pools:
            raise ConfigError("path", f"{path} is declared already")
        self._declared.pools[path] = (read_resources(resources), controller_limit)

    def reconciler(self, kind: type | str, **options: Unpack[ReconcilerOptions]) -> Callable[[Reconcile], Reconciler]:
        """Register `async def f(key, context)`, to be run for each object of a kind whenever it may have changed."""
        if not isinstance(kind, type | str):
            raise ConfigError("kind", 'expected a name or a class, as in @control.reconciler("unit")')

        def register(function: Reconcile) -> Reconciler:
            self._check_idle()
            return self._reconcilers.add(Reconciler(kind, function, **options))

        return register

    def record_kind(self, kind: RecordKind | str) -> None:
        """Have the store's records of a kind of your own cached, so that they can be read and reconciled."""
        self._check_idle()
        described = kind if isinstance(kind, RecordKind) else RecordKind(kind)
        if self._kinds.setdefault(described.name, described) is not described and described is kind:
            raise ConfigError("kind", f'"{described.name}" is a record kind already')

    def steps(
        self,
        kind: type | str,
        plan: Plan,
        *,
        finalizer: str | None = None,
        default: Callable[[Any], Any] | None = None,
        validate: Callable[[Any], object] | None = None,
        status: bool = True,
        **options: Unpack[ReconcilerOptions],
    ) -> Reconciler:
        """Register a reconciler that runs a plan for each record or Kubernetes object of a kind.

        With a `finalizer`, a deletion waits until the plan has been cleaned up.
        """
        driver = Driver(plan, finalizer, default, validate, status)
        options = {"name": plan.name, "when": asks_for_work, **options}
        return self.reconciler(kind, **options)(driver)

    def record_source(self, name: str, source: RecordSource, *, kinds: Iterable[str] = ()) -> None:
        """Allow collections to name a source. `kinds` are the child kinds of collections that are made at run time."""
        if isinstance(kinds, str) or not isinstance(kinds, Iterable):
            raise ConfigError("kinds", f"expected a list of record kinds, got {kinds!r:.80}")
        for kind in (allowed := list(kinds)):
            self._cache_children(kind, "kinds")
        self._with_collections().add_source(name, source, allowed)

    def collection(
        self,
        name: str,
        *,
        source: str,
        kind: str,
        index: str = DEFAULT_INDEX,
        ephemeral: bool = False,
        prune: bool = False,
    ) -> None:
        """Keep a record of `kind` for each live entry of an index. With `prune`, it goes when its entry does."""
        spec = Spec(source=source, kind=kind, index=index, ephemeral=ephemeral, prune=prune)
        self._cache_children(kind, "kind")
        self._with_collections().declare(name, spec)

    def elect_leader(
        self,
        name: str = "default",
        *,
        lease: Duration = "15s",
        renew_deadline: Duration = "10s",
        retry: Duration = "2s",
    ) -> None:
        """Run the reconcilers in only one of the processes that share the store and this name."""
        self._check_idle()
        self._reconcilers.elect_leader(name, lease, renew_deadline, retry)

    @property
    def cache(self) -> Cache:
        return self._while_running().cache

    @property
    def store(self) -> Store:
        return self._while_running().store

    @property
    def jobs(self) -> Jobs:
        return self._while_running().jobs

    @property
    def pools(self) -> Pools:
        return self._while_running().pools

    def _with_collections(self) -> Collections:
        self._check_idle()
        if self._collections is None:
            collections = self._collections = Collections(STORE_SOURCE)
            self.record_kind(COLLECTION)
            self._reconcilers.add(collections.reconciler)
            self._parts.append(lambda: collections.running(self.store))
        return self._collections

    def _cache_children(self, kind: str, setting: str) -> None:
        if kind in _OWN_KINDS:
            raise ConfigError(setting, f'expected a record kind of your own, got "{kind}"')
        self.record_kind(kind)

    def _check_action(self, action: str) -> None:
        if action not in self._handlers:
            raise ConfigError("action", f'no action is named "{action}"{suggest(action, self._handlers)}')

    def _while_running(self) -> Running:
        if self._running is None:
            raise RuntimeError("the control is not running: use this in a handler, or inside `open_control`")
        return self._running

    def _check_idle(self) -> None:
        if self._running is not None:
            raise RuntimeError("the control is running already: register everything first, and run it once at a time")
