"""Waiting until applications have come to rest."""

from collections.abc import Iterable, Mapping

from cachewatch.cache import BadQuery, Duration, parse_duration, some_of, suggest
from cachewatch.pipeline import Blocked, Reader, Steady, WaitFailed, engine_of

from ._entities import Application, Machine, Model, Relation, Unit
from ._model_data import find_model
from ._review import IdleSince, Review

_WORKLOAD_STATUSES = ("active", "blocked", "error", "maintenance", "terminated", "unknown", "waiting")


def settled(
    model: str,
    applications: str | Iterable[str] | Mapping[str, int | None] | None = None,
    *,
    status: str | Iterable[str] = "active",
    quiet_for: Duration = 15,
    fail_fast: bool = True,
    source: str | None = None,
) -> Steady[IdleSince]:
    """A condition for `wait_for`: the applications (by default all) have their units, in the number given, if any;
    they and their subordinates have a wanted `status`; agents are idle; and it has stayed so for `quiet_for`.

    A failed hook or machine raises `WaitFailed`, unless `fail_fast` is off.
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
            bad = [(kind, name) for feed in data.feeds(state) for kind, scope, name in feed.bad if scope == data.uuid]
            # A watcher of all models ends a batch for every change in the fleet, and few concern this model.
            inputs, known = (data, data.revisions(Model, Application, Unit, Machine, Relation), bad), last
            if known is None or known[0] != inputs:
                last = known = (inputs, Review(data, counts, wanted, bad))
                if state.witness is not None:
                    state.witness.rows_read += sum(map(len, known[1].idle_since.values()))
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
