"""Fields that a live feed does not keep current, and the readings from which they come.

Juju's watchers never tell of a lost agent or a pod, so status is read beside them from time to time. A wait notes the
scopes in which it looked at such fields, and asks for a reading of each before it succeeds.
"""

from __future__ import annotations

from collections.abc import Iterable

from ._selection import Selection
from ._state import State
from ._tables import FeedState, Partition, SourceState


def note_tested(state: State, selection: Selection, partitions: Iterable[Partition], *indexes: str) -> None:
    """Tell the wait under way of the partitions in which the filters, or these indexes, may read a sampled field."""
    query = selection.query
    if state.read_set is None or not (indexes or query.looks_at_values):
        return
    tested = {path[0] if path else None for test in query.tests for path in test.paths}
    looked_up = {*indexes, *(index for index, _ in query.index)}
    tables = set()
    for table in selection.tables:
        read = tested | {path.partition(".")[0] for path, index in table.indexed_paths.items() if index in looked_up}
        if (sampling := table.kind.__sampling__) and (query.predicate or None in read or read & sampling.fields):
            tables.add(table)
    for partition in partitions if tables else ():
        if partition.table in tables:
            note_sampled(state, partition)


def note_sampled(state: State, partition: Partition) -> None:
    """Tell the wait under way that its verdict rests on the partition's sampled fields."""
    source, sampling = partition.table.source, partition.table.kind.__sampling__
    if state.read_set is None or sampling is None:
        return
    for feed in source.feeds_near(partition.scope):
        if feed.parent == sampling.found_by and not feed.polled and feed.reports(partition):
            if feed.coverage.on_request:
                state.read_set.sampled[source, partition.scope] = sampling.reading
            else:
                state.read_set.unchecked[f"{source.name}: {sampling.when_off}"] = None


def reading_doubt(source: SourceState, scope: str, what: str, moment: float) -> str | None:
    """Why the scope's sampled fields are not known as of a moment."""
    reading = source.readings.get(scope)
    if reading is not None and reading.problem is None and reading.at >= moment:
        return None
    problem = f"could not be read: {reading.problem}" if reading and reading.problem else "has yet to be read"
    return f"{what} of {source.scope_name(scope) or scope} {problem}"


def ask_for_reading(source: SourceState, scope: str) -> None:
    """Have the scope read or polled soon, here or by the cache that the source is copied from."""
    running = source if source.carrier is None else source.carrier.source
    if running.on_request is not None and source.scope_name(scope):
        running.on_request(source.name, scope)


def ask_for_poll(feed: FeedState) -> None:
    if feed.coverage.on_request and feed.scope is not None:
        ask_for_reading(feed.source, feed.scope)
