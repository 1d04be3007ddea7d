"""Waiting until applications have come to rest, and what keeps them from it."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from cachewatch.base import BadQuery, Duration, parse_duration, some_of, suggest
from cachewatch.cache import bad_items, freeze
from cachewatch.juju.model import Application, Machine, Model, Relation, Status, Unit, hosts_of
from cachewatch.reading import Blocked, Reader, Steady, WaitFailed, engine_of

from ._data import ModelData, find_model, machine_failure, unit_failure

#: For each application, when the agent of each of its units, and of their subordinates, went idle.
IdleSince = dict[str, dict[str, datetime | None]]

_ALIVE = ("alive", "", None)
_WORKLOAD_STATUSES = ("active", "blocked", "error", "maintenance", "terminated", "unknown", "waiting")
_MACHINE_NOT_UP = ("pending", "down", "stopped", "rebooting")


def _said(status: Status) -> str:
    return f"{status.current} ({status.message})" if status.message else status.current


def _units(count: int) -> str:
    return "1 unit" if count == 1 else f"{count or 'no'} units"


class Review:
    """One look at a model. Dicts serve as ordered sets: a subordinate or a machine is reached by several ways."""

    def __init__(
        self,
        data: ModelData,
        counts: Mapping[str, int | None] | None,
        wanted: tuple[str, ...],
        bad: Iterable[tuple[str | None, str | None]],
    ) -> None:
        self.blockers: dict[str, None] = {}
        self.failures: dict[str, None] = {}
        self._data = data
        self._wanted = wanted
        self._seen_machines: set[str] = set()
        self._seen_applications: set[str] = set()
        self._attachments = sorted(set(_attachments(data)))
        self.idle_since: IdleSince = freeze(self._applications(counts))
        self._undecodable(bad, everything=counts is None)

    def _applications(self, counts: Mapping[str, int | None] | None) -> IdleSince:
        data = self._data
        if data.model.life not in _ALIVE:
            self._block(f"model {data.name} is {data.model.life}")
        if counts is not None:
            return {name: self._application(name, count) for name, count in counts.items()}
        for machine in data.values(Machine):
            if failure := machine_failure(machine):
                self.failures[f"machine {machine.id} failed: {_said(failure)}"] = None
        # A subordinate that is related to nothing is due no units, and must not hold up the rest for ever.
        attached = {subordinate for _, subordinate in self._attachments}
        names = {each.name for each in data.values(Application) if not each.subordinate} | attached
        names.update(row.value.application for row in data.rows(Unit).values())
        if not names:
            self._block(f"model {data.name} has no applications with units")
        return {name: self._application(name, None) for name in sorted(names)}

    def _undecodable(self, bad: Iterable[tuple[str | None, str | None]], *, everything: bool) -> None:
        """The cache keeps the last value that it could read, which says nothing of the present."""
        for kind, name in bad:
            ours = everything or name is None or name.partition("/")[0] in self._seen_applications
            hosts = name is None or name in self._seen_machines
            if kind is None:
                self._block(f"the latest state of model {self._data.name} could not be decoded")
            elif (kind in ("application", "unit") and ours) or (kind == "machine" and hosts):
                self._block(f"the latest state of {kind} {name or '(unnamed)'} could not be decoded")

    def _application(self, name: str, count: int | None) -> dict[str, datetime | None]:
        data = self._data
        self._seen_applications.add(name)
        units = data.values(Unit, data.names_under(Unit, "application", name))
        if (application := data.get(Application, name)) is None:
            self._block(f'there is no application "{name}"{suggest(name, data.rows(Application))}')
        else:
            self._size(application, len(units), count)
            # Juju says "unset" or "unknown" where the charm has set nothing, and then the units decide.
            if units and application.status.current not in ("unset", "unknown", *self._wanted):
                self._block(f"application {name} is {_said(application.status)}")
        for principal, subordinate in self._attachments:
            if name in (principal, subordinate):
                self._arrivals(principal, subordinate)
        units += [each for unit in units for each in self._subordinates(unit.name)]
        for unit in units:
            self._unit(unit)
        return {unit.name: unit.agent_status.since for unit in units}

    def _size(self, application: Application, have: int, count: int | None) -> None:
        has = f"application {application.name} has {_units(have)}"
        # On machines there is no scale, which status may give as 0.
        scale = application.scale if application.scale or self._data.model.type == "caas" else None
        if application.life not in _ALIVE:
            self._block(f"application {application.name} is {application.life}")
        if count is not None and have != count:
            self._block(f"{has}, not {count}")
        elif scale is not None and have != scale:
            self._block(f"{has}, but its scale is {scale}")
        elif have < (application.min_units or 0):
            self._block(f"{has}, but its minimum is {application.min_units}")
        elif count is None and not have:
            self._block(has)

    def _arrivals(self, principal: str, subordinate: str) -> None:
        """Juju makes a subordinate unit only after its principal has joined the relation, and so seems idle."""
        data = self._data
        self._seen_applications.add(subordinate)
        if (life := data.need(Application, subordinate).life) not in _ALIVE:
            self._block(f"application {subordinate} is {life}")
        served = {each.principal for each in data.values(Unit, data.names_under(Unit, "application", subordinate))}
        for unit in data.values(Unit, {n for n in data.names_under(Unit, "application", principal) if n not in served}):
            self._block(f"unit {unit.name} has no {subordinate} subordinate yet")
            self._failure(unit)
            self._machines(unit)

    def _subordinates(self, unit: str) -> list[Unit]:
        return self._data.values(Unit, self._data.names_under(Unit, "principal", unit))

    def _unit(self, unit: Unit) -> None:
        self._seen_applications.add(unit.application)
        self._machines(unit)
        application = self._data.get(Application, unit.application)
        if self._failure(unit):
            return
        if unit.life not in _ALIVE:
            self._block(f"unit {unit.name} is {unit.life}")
        elif unit.workload_status.current not in self._wanted and unit.agent_status.current != "lost":
            self._block(f"unit {unit.name} is {_said(unit.workload_status)}")
        elif unit.agent_status.current != "idle":
            self._block(f"the agent of unit {unit.name} is {_said(unit.agent_status)}")
        elif application and application.charm_url and unit.charm_url not in (application.charm_url, "", None):
            self._block(f"unit {unit.name} has yet to upgrade from {unit.charm_url} to {application.charm_url}")

    def _failure(self, unit: Unit) -> bool:
        failure = None if "error" in self._wanted else unit_failure(unit)
        if failure is not None:
            self._fail(f"unit {unit.name} failed: {_said(failure)}")
        return failure is not None

    def _machines(self, unit: Unit) -> None:
        """The unit's machine, and those that it is inside of."""
        principal = self._data.get(Unit, unit.principal or "")
        placed = unit.machine_id or (principal and principal.machine_id)
        if not placed or placed in self._seen_machines:
            return
        for id in (*hosts_of(placed), placed):
            self._seen_machines.add(id)
            if (machine := self._data.get(Machine, id)) is None:
                continue
            if failure := machine_failure(machine):
                self._fail(f"machine {id} failed: {_said(failure)}")
            elif machine.life not in _ALIVE:
                self._block(f"machine {id} is {machine.life}")
            elif machine.agent_status.current in _MACHINE_NOT_UP:
                self._block(f"machine {id} is {_said(machine.agent_status)}")

    def _block(self, reason: str) -> None:
        self.blockers[reason] = None

    def _fail(self, reason: str) -> None:
        self.blockers[reason] = self.failures[reason] = None


def _attachments(data: ModelData) -> Iterator[tuple[str, str]]:
    """Pairs of a principal application and a subordinate that each of its units must get."""
    pairs = [(name, each.name) for each in data.values(Application) for name in each.subordinate_to or ()]
    for relation in data.values(Relation):
        if len(relation.endpoints) == 2 and any(end.relation.scope == "container" for end in relation.endpoints):
            one, other = (end.application_name for end in relation.endpoints)
            pairs += [(one, other), (other, one)]
    for names in pairs:
        principal, subordinate = (data.get(Application, name) for name in names)
        if principal and subordinate and subordinate.subordinate and not principal.subordinate:
            yield names


def settled(
    model: str,
    applications: str | Iterable[str] | Mapping[str, int | None] | None = None,
    *,
    status: str | Iterable[str] = "active",
    quiet_for: Duration = 15,
    fail_fast: bool = True,
    source: str | None = None,
) -> Steady[IdleSince]:
    """A condition for `wait_for`: the applications have their units, all are idle and as wanted, and it stays so.

    The wait returns, for each application, when each of its agents went idle.

    Args:
        model: A UUID or `[SOURCE:][OWNER/]NAME`. It need not exist yet.
        applications: A name, several, or a mapping of names to an exact number of units or `None`. To accept no units,
            give 0. By default all, and at least one, but for subordinates that are related to nothing.
        status: The workload status wanted, or several.
        quiet_for: How long it must stay so. If `wait_for` is given one too, the longer holds.
        fail_fast: Raise `WaitFailed` at once for a failed hook or machine. Wanting the status `error` turns that off
            for hooks.
        source: Look only in this source.
    """
    counts, wanted = _read_applications(applications), _read_statuses(status)

    last: tuple[object, Review] | None = None

    def condition(reader: Reader) -> IdleSince | Blocked:
        nonlocal last
        state = engine_of(reader).state
        with state.lock:
            data = find_model(state, model, source)
            if data is None:
                return Blocked(f'there is no model "{model}"')
            data.rest_on_status(state)
            bad = [(kind, name) for kind, _, name in bad_items(data.source, data.feeds(state), data.uuid)]
            # A watcher of all models ends a batch for every change in the fleet, and few concern this model.
            inputs, known = (data, data.revisions(Model, Application, Unit, Machine, Relation), bad), last
            if known is None or known[0] != inputs:
                last = known = (inputs, Review(data, counts, wanted, bad))
                if state.read_set is not None:
                    state.read_set.rows += sum(map(len, known[1].idle_since.values()))
        review = known[1]
        if review.failures and fail_fast:
            raise WaitFailed(some_of(review.failures, 20))
        return Blocked(review.blockers) if review.blockers else review.idle_since

    return Steady(condition, parse_duration(quiet_for, "quiet_for", allow_zero=True))


def _read_applications(given: object) -> dict[str, int | None] | None:
    if given is None:
        return None
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not names:
        raise BadQuery("applications", "expected at least one, or None for all")
    if not all(isinstance(name, str) and name and "/" not in name for name in names):
        raise BadQuery("applications", f"expected names of applications, got {names!r:.80}")
    counts = {str(name): given[name] if isinstance(given, Mapping) else None for name in names}
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < 0):
            raise BadQuery("applications", f"expected 0 or more units for {name}, got {count!r:.80}")
    return counts


def _read_statuses(given: object) -> tuple[str, ...]:
    words = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for word in words or (None,):
        if word not in _WORKLOAD_STATUSES:
            expected, hint = ", ".join(_WORKLOAD_STATUSES), suggest(str(word), _WORKLOAD_STATUSES)
            raise BadQuery("status", f"expected one or more of {expected}, got {word!r:.80}{hint}")
    return tuple(map(str, words))
