"""The one object on which everything that acts is registered."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, Unpack, overload

import attrs

from cachewatch.base import ConfigError, Count, Delay, Duration, Rule, checked, is_async, parse_duration, suggest
from cachewatch.cache import Key, Query
from cachewatch.reading import Cache
from cachewatch.store import RecordKind, Store
from cachewatch.tasks import Kept

from ._election import LEASE_KIND, STORE_SOURCE, Candidacy, checked_timing
from ._matches import Trigger
from ._occurrences import OCCURRENCE_KIND
from ._triggers import make_trigger
from .collections import COLLECTION, DEFAULT_INDEX, Collections, RecordSource, Spec
from .jobs import (
    HISTORY_KIND,
    JOB_KIND,
    MAX_LEASE,
    Handler,
    HandlerOptions,
    Job,
    JobContext,
    Jobs,
    external,
)
from .pools import LEDGER_KIND, DeclaredPools, Pools, Terms, check_amounts, read_resources
from .reconcile import (
    EVENT_LOG,
    Context,
    Definition,
    Reconcile,
    Reconciler,
    ReconcilerOptions,
    Reconcilers,
    Unconverted,
)
from .steps import Driver, Plan, asks_for_work

F = TypeVar("F", bound=Callable[[Job, JobContext], Any])
T = TypeVar("T")

_CACHED_KINDS = (JOB_KIND, HISTORY_KIND, LEDGER_KIND, OCCURRENCE_KIND)
_OWN_KINDS = (*_CACHED_KINDS, LEASE_KIND, EVENT_LOG, COLLECTION)


class Running(NamedTuple):
    cache: Cache
    store: Store
    jobs: Jobs
    pools: Pools


@attrs.define
class Registry:
    """All that has been said to a `Control`."""

    workers: int
    lease: float
    retention: float
    max_history: int
    declared: DeclaredPools
    handlers: dict[str, Handler] = attrs.Factory(dict)
    triggers: dict[str, Trigger] = attrs.Factory(dict)
    reconcilers: Reconcilers = attrs.Factory(Reconcilers)
    collections: Collections = attrs.Factory(lambda: Collections(STORE_SOURCE))
    #: What the store's source caches, by name.
    kinds: dict[str, RecordKind] = attrs.Factory(lambda: {name: RecordKind(name) for name in _CACHED_KINDS})
    kept: list[Kept[Any]] = attrs.Factory(list)
    running: Running | None = None

    def check_actions(self, trigger: Trigger) -> None:
        for setting, action in {"action": trigger.action, "resolved": trigger.resolved}.items():
            if action is not None and action not in self.handlers:
                raise ConfigError(setting, f'no action is named "{action}"{suggest(action, self.handlers)}')

    def queries(self) -> dict[tuple[str, str], list[Query]]:
        """Those of the triggers and reconcilers, by role and name."""
        triggers = {("trigger", name): [trigger.query] for name, trigger in self.triggers.items()}
        return triggers | {("reconciler", name): queries for name, queries in self.reconcilers.queries().items()}

    def check_idle(self) -> None:
        if self.running is not None:
            raise RuntimeError("the control is running already: register everything first, and run it once at a time")


class Control:
    """Register reconcilers, handlers, triggers and pools on it, then run it with `open_control`. Plugins get one.

    Args:
        workers: How many jobs this process runs at once. With 0 it only submits.
        lease: How long a job's claim lasts without a renewal. At most a day.
        retention: How long finished jobs are kept, and what a trigger remembered once no process has it.
        max_history: How many finished jobs are kept at most.
        capacity: What the pools share, as an amount for each kind of resource. A new store has 16 `slots`.
    """

    @checked
    def __init__(
        self,
        *,
        workers: Annotated[int, Rule(least=0)] = 16,
        lease: Duration = "30s",
        retention: Duration = "7d",
        max_history: Count = 10_000,
        capacity: Mapping[str, float] | None = None,
    ) -> None:
        self._registry = self.__registry__ = Registry(
            workers,
            parse_duration(lease, "lease"),
            parse_duration(retention, "retention"),
            max_history,
            DeclaredPools(None if capacity is None else check_amounts(capacity, "capacity")),
        )
        if self._registry.lease > MAX_LEASE:
            raise ConfigError("lease", f"expected at most a day, got {lease!r:.80}")

    def handler(self, action: str, **options: Unpack[HandlerOptions]) -> Callable[[F], F]:
        """Register a function of `(job, context)` to carry out the jobs of an action: Trio, `on_asyncio` or plain.

        It runs at least once for each job, and again if its process is lost on the way.
        """
        if callable(action):
            raise ConfigError("action", 'expected a name, as in @control.handler("restart")')

        def register(function: F) -> F:
            self._registry.check_idle()
            handler = Handler(action, function, **options)
            if action in self._registry.handlers:
                raise ConfigError("action", f'"{action}" has a handler already')
            self._registry.handlers[action] = handler
            return function

        return register

    def external(self, action: str, **options: Unpack[HandlerOptions]) -> None:
        """Declare an action whose jobs wait for a worker to take them, with `Jobs.claim` or over HTTP."""
        if "max_errors" in options:
            raise ConfigError("max_errors", "only a handler counts items")
        self.handler(action, **options)(external)

    @checked
    def trigger(
        self,
        kind: type | str,
        *,
        action: str,
        source: str | None = None,
        scope: str | None = None,
        labels: str | Mapping[str, str] | None = None,
        where: str | Iterable[str] | None = None,
        expr: str | Iterable[str] | None = None,
        for_: Delay = 0,
        name: str | None = None,
        recheck: bool = False,
        cooldown: Delay = 0,
        resolved: str | None = None,
        max_per_scope: Count | None = None,
    ) -> None:
        """Submit a job each time that an entity has come to match all the filters.

        Args:
            kind: The kind to watch.
            action: The action to submit.
            source: Only the source of this name.
            scope: Only this namespace or model.
            labels: A label selector.
            where: Clauses such as `"workload_status.current=error"`.
            expr: CEL expressions. One that uses `now` is tried again each second; over more than 2,000 entities, each
                second per 2,000.
            for_: How long the entity must have matched. The count starts again with the process, and after a spell of
                unknown.
            name: What its occurrences are remembered under. By default it follows from the settings above, so an edited
                trigger is a new one: it fires for all that match.
            recheck: Start a job, or its retry, only while the entity matches on live data. The job waits while that
                is unknown, and ends as `cancelled` once the entity has recovered or gone.
            cooldown: The least time between two firings for one entity. One that matches when the time is up fires
                then. A job that never started does not count.
            resolved: An action to submit once the entity has recovered or gone, with the firing's subject and input. It
                runs after the firing's job has ended, however that was, and only if that job was started.
            max_per_scope: How many of its jobs run at once for one model or namespace, in all processes together.
                Those of other scopes pass the ones that wait.
        """
        self._registry.check_idle()
        filters = {"source": source, "scope": scope, "labels": labels, "where": where, "expr": expr}
        trigger = make_trigger(
            kind,
            action,
            for_,
            name,
            filters,
            recheck=recheck,
            cooldown=cooldown,
            resolved=resolved,
            max_per_scope=max_per_scope,
        )
        if trigger.name in self._registry.triggers:
            raise ConfigError("name" if name else "action", "there is such a trigger already")
        self._registry.triggers[trigger.name] = trigger

    def pool(self, path: str, resources: Terms, *, controller_limit: float | None = None) -> None:
        """Have a pool created, or updated, at the start.

        Args:
            path: Its place in the tree, such as `/ops/repairs`.
            resources: Its terms for each kind of resource. It gets nothing of a kind that it doesn't name.
            controller_limit: The percentage of its reservation that the jobs of `controller` actions may hold.
        """
        self._registry.check_idle()
        if not isinstance(path, str) or not path.startswith("/") or not (path := path.removesuffix("/")):
            raise ConfigError("path", f'expected a path such as "/ops/repairs", got {path!r:.80}')
        if path in self._registry.declared.pools:
            raise ConfigError("path", f"{path} is declared already")
        self._registry.declared.pools[path] = (read_resources(resources), controller_limit)

    @overload
    def reconciler(
        self, kind: type[T], **options: Unpack[ReconcilerOptions]
    ) -> Callable[[Callable[[Key[T], Context], object]], Reconciler]: ...
    @overload
    def reconciler(self, kind: str, **options: Unpack[ReconcilerOptions]) -> Callable[[Reconcile], Reconciler]: ...
    def reconciler(self, kind: type | str, **options: Unpack[ReconcilerOptions]) -> Callable[[Reconcile], Reconciler]:
        """Register `f(key, context)`, to be run for each object of a kind whenever it may have changed.

        An `async def` runs under Trio unless it is marked with `on_asyncio`. A plain function runs in a thread.
        The kind is a name or a class. For one of your own in the store, call `record_kind` first.
        """
        if not isinstance(kind, type | str):
            raise ConfigError("kind", 'expected a name or a class, as in @control.reconciler("unit")')

        def register(function: Reconcile) -> Reconciler:
            self._registry.check_idle()
            self._registry.reconcilers.add(definition := Definition(kind, function, **options))
            return Reconciler(definition)

        return register

    def asyncio_resource(self, opener: Callable[[], contextlib.AbstractAsyncContextManager[T]]) -> Callable[[], T]:
        """Keep a session or a connection pool for `on_asyncio` functions. Returns a function that gives it.

        `async with opener()` is entered on their loop before any of them runs, and left after the last has ended.
        If entering fails, the control does not start.
        """
        self._registry.check_idle()
        if not callable(opener) or is_async(opener):
            raise ConfigError("opener", f"expected a function that gives an async context manager, got {opener!r:.80}")
        self._registry.kept.append(kept := Kept(opener))
        return kept.get

    def record_kind(self, kind: RecordKind | str) -> None:
        """Have the store's records of a kind of your own cached, so that they can be read and reconciled."""
        self._registry.check_idle()
        described = kind if isinstance(kind, RecordKind) else RecordKind(kind)
        if self._registry.kinds.setdefault(described.name, described) is not described and described is kind:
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

        Unless `when` is given, a change of the parent's status does not wake it.

        Args:
            finalizer: Added before the first step runs. A deletion then waits until every step has been cleaned up.
                Without it, `delete` never runs.
            default: A function of the parent that returns a copy with defaults filled in. The steps see that, and it is
                not stored.
            validate: A function of the parent that raises `ValueError` to refuse it until it changes. An invalid parent
                can still be deleted.
            status: Whether to write the parent's status. Turn it off for kinds that have none, or whose status is
                another's.
        """
        driver = Driver(plan, finalizer, default, validate, status)
        options = {"name": plan.name, "when": Unconverted(asks_for_work), **options}
        return self.reconciler(kind, **options)(driver)

    @checked
    def record_source(self, name: str, source: RecordSource, *, kinds: Iterable[str] = ()) -> None:
        """Allow collections to name a source.

        Args:
            kinds: The child kinds that collections made at run time may name.
        """
        for kind in kinds:
            self._cache_children(kind, "kinds")
        self._with_collections().add_source(name, source, kinds)

    def collection(
        self,
        name: str,
        *,
        source: str,
        kind: str,
        index: str = DEFAULT_INDEX,
        ephemeral: bool = False,
        prune: bool = False,
        target: str | None = None,
        namespace: str | None = None,
    ) -> None:
        """Keep a child, a store record or a Kubernetes object, for each live entry of an index.

        Args:
            source: The name of a record source.
            kind: The record kind or Kubernetes resource of the children. Only entries of this kind count.
            index: The index's path in the source, without a file ending. Records lie beside it.
            ephemeral: Records end at `created_at` plus `ttl`. A durable collection ignores `ttl`.
            prune: Delete a child whose entry has gone or expired, or whose record has ended.
            target: The Kubernetes source in whose cluster the children are made. It must watch `kind`. Without it they
                are store records, with a warning if a cluster has a resource of that name. `"store"` says that this is
                meant.
            namespace: The children's namespace. By default, that of the kubeconfig's context or of the Pod.
        """
        cluster = None if target == STORE_SOURCE else target
        spec = Spec(
            source=source, kind=kind, index=index, ephemeral=ephemeral, prune=prune, target=cluster, namespace=namespace
        )
        if cluster is None:
            self._cache_children(kind, "kind")
        self._with_collections().declare(name, spec, is_placed=target is not None)

    @checked
    def elect_leader(
        self,
        name: str = "default",
        *,
        lease: Duration = "15s",
        renew_deadline: Duration = "10s",
        retry: Duration = "2s",
        source: str | None = None,
        namespace: str | None = None,
    ) -> None:
        """Run the reconcilers in only one of the processes that share a Kubernetes `Lease`, or the store.

        Jobs and triggers are shared out through the store alone.

        Args:
            name: Processes with one name compete. Give different programs different names. A `Lease` is
                called this, and needs one other than the default.
            lease: How long a standby waits after the last renewal that it saw.
            renew_deadline: A leader that can't renew for this long cancels its passes at once, and stands by. It must
                be less than `lease`.
            retry: The time between two attempts. Times 1.2, it must be less than `renew_deadline`.
            source: The Kubernetes source in whose cluster the `Lease` is kept; `config/lease.yaml` has the rights.
                Without it the store holds the election, with a warning if that is SQLite, since replicas with files
                of their own would all lead. `"store"` says that they share the file.
            namespace: The namespace of the `Lease`. By default, that of the kubeconfig's context or of the Pod.
        """
        self._registry.check_idle()
        timing = checked_timing(lease, renew_deadline, retry)
        self._registry.reconcilers.candidacy = Candidacy(name, timing, source, namespace)

    @property
    def cache(self) -> Cache:
        """The cache, while the control runs."""
        return self._while_running().cache

    @property
    def store(self) -> Store:
        """The store, while the control runs."""
        return self._while_running().store

    @property
    def jobs(self) -> Jobs:
        """Submits and follows jobs, while the control runs."""
        return self._while_running().jobs

    @property
    def pools(self) -> Pools:
        """Reads and changes the pools, while the control runs."""
        return self._while_running().pools

    def _with_collections(self) -> Collections:
        self._registry.check_idle()
        collections = self._registry.collections
        if not collections.in_use:
            self.record_kind(COLLECTION)
            self._registry.reconcilers.add(collections.definition)
            collections.in_use = True
        return collections

    def _cache_children(self, kind: str, setting: str) -> None:
        if kind in _OWN_KINDS:
            raise ConfigError(setting, f'expected a record kind of your own, got "{kind}"')
        self.record_kind(kind)

    def _while_running(self) -> Running:
        if self._registry.running is None:
            raise RuntimeError("the control is not running: use this in a handler, or inside `open_control`")
        return self._registry.running


def registry_of(control: Control) -> Registry:
    """For running it, and for the daemon's checks of its config file."""
    return control.__registry__
