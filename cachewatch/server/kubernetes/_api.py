"""Answers a call from the cache: discovery, get, list and watch."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import attrs
import trio
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from cachewatch.base import ConfigError, printable, some_of
from cachewatch.cache import SLICE, Row
from cachewatch.replication import Encodings

from .._long_lists import rows_response
from .._routing import Headers, HTTPError, Request, Response, Send, Served, json_response
from ._call import READS, Call, Start, StatusError, Unanswerable, make_token, not_found, read_call, read_start, too_new
from ._forms import Form, choose_form, compressed, error_event
from ._held import Held, discover, find_held, source_of
from ._history import Histories, History
from ._watch import Recheck, Watch

if TYPE_CHECKING:
    from ._delegate import Delegation

#: Seconds that a read waits for the cache to reach its version, as on the API server.
_PATIENCE = 3
_EVENT_ENCODINGS = 8 * 2**20


class KubernetesAPI:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._state = served.engine.state
        self._histories = Histories(served)
        self._encodings = Encodings(_EVENT_ENCODINGS)
        self._requests: Counter[tuple[str, str, str]] = Counter()
        self._watchers: Counter[str] = Counter()
        self._delegated: Counter[tuple[str, str, str]] = Counter()
        self._delegations: WeakKeyDictionary[object, Delegation] = WeakKeyDictionary()
        self._started = trio.Event()
        served.nursery.start_soon(self._run)

    async def _run(self) -> None:
        self._served.engine.collectors.append(self._metrics)
        try:
            await self._histories.run(self._started.set)
        finally:
            self._served.engine.collectors.remove(self._metrics)

    async def handle(self, request: Request) -> Response:
        call = None
        try:
            call = read_call(request)
            response = await self._admit_and_answer(request, call)
        except StatusError as error:
            is_event = call is not None and call.verb == "watch" and error.code == 410  # as the API server sends it
            response = Response(error_event(error)) if is_event else error.response()
        source = call.source if call and call.source in self._state.sources else ""
        verb = call.verb if call and call.verb in READS else "other"
        self._requests[source, verb, str(response.status)] += 1
        return response

    async def _admit_and_answer(self, request: Request, call: Call) -> Response:
        async def admit() -> None:
            try:
                request.admit()
            except HTTPError as error:
                raise StatusError(error.status, str(error), error.headers) from None

        if delegation := self._delegation_of(call.source):
            return await delegation.handle(request, call)
        await admit()
        if request.impersonates:
            raise StatusError(403, "the cache does not know the cluster's users, so it cannot answer as one of them")
        return await self.answer(request, call, admit)

    def _delegation_of(self, name: str) -> "Delegation | None":
        """A reload may add or replace a source."""
        source: Any = next((each for each in self._served.engine.sources if each.name == name), None)
        if not getattr(source, "delegate", False):
            return None
        if source not in self._delegations:
            from ._delegate import Delegation  # a replica needs no client

            try:
                self._served.settings.check_source(source)
            except ConfigError as error:
                raise StatusError(403, f"{error}; restart the daemon with them") from None
            self._served.settings.warn_of_source(source)
            self._delegations[source] = Delegation(
                source.shared.client, self._served.engine, self.answer, self._delegated
            )
        return self._delegations[source]

    async def answer(self, request: Request, call: Call, recheck: Recheck) -> Response:
        """For a caller who has been let in. Raises `Unanswerable`, or another `StatusError` that is the answer."""
        if request.header("upgrade") or call.verb not in READS:
            what = "upgrade a connection" if request.header("upgrade") else call.verb or request.method
            raise Unanswerable(405, f"this is a read-only cache of the cluster, so it cannot {what}")
        if not call.resource:
            return json_response(discover(source_of(self._state, call.source), call, request.header("host")))
        form, start = choose_form(request, call), read_start(call)
        if not self._started.is_set():
            await self._started.wait()
        is_resumption = call.verb == "watch" and start.match == "exact"
        held, history = await self._reach(call, form, 0 if is_resumption else start.version)
        if call.verb == "watch":
            response = await self._watch(call, form, start, held, history, recheck)
        else:
            read = self._get if call.verb == "get" else self._list
            response = compressed(request, await read(call, form, start, held, history))
        return attrs.evolve(response, headers=[*response.headers, *_caveats(held)])

    async def _reach(self, call: Call, form: Form, version: int) -> tuple[Held, History]:
        """Wait a little for the feed to reach a version, and for the end of a relist that is under way."""
        deadline = trio.current_time() + _PATIENCE
        while True:
            with self._state.lock:
                held = find_held(self._state, call, form)
            history, feed = self._histories.of(held.table, held.feed), held.feed
            is_settling = history.is_broken and call.verb != "get" and (feed.status == "syncing" or feed.in_batch)
            if trio.current_time() >= deadline or not (history.head < version or is_settling):
                break
            with trio.move_on_at(deadline):
                await history.waiting.park()
        if history.head < version:
            raise too_new(version, history.head)
        return held, history

    async def _get(self, call: Call, form: Form, start: Start, held: Held, history: History) -> Response:
        for row in await self._select(held, start, history):
            if call.subresource and call.subresource not in row.value:
                raise Unanswerable(403, f"the cache cannot answer this: the object has no {call.subresource}")
            return Response(form.one(held.kind, held.table.redacted(row.value)) + b"\n")
        raise not_found(call.kind_name, call.name, _caveats(held))

    async def _list(self, call: Call, form: Form, start: Start, held: Held, history: History) -> Response:
        version = start.version if start.match == "exact" else history.head
        # With no version that describes the list, a later page could not be made to fit the first.
        is_paged = not history.is_broken and (call.option("resourceVersion") != "0" or start.after is not None)
        limit = max(call.integer("limit"), 0) if is_paged else 0
        rows = await self._select(held, start, history, limit)
        metadata: dict[str, Any] = {"resourceVersion": str(version)}
        if limit and len(rows) > limit:
            metadata["continue"] = make_token(version, (rows[limit - 1].partition.scope, rows[limit - 1].name))
            metadata |= {} if held.filters else {"remainingItemCount": len(rows) - limit}
            del rows[limit:]
        encode, redacted = form.items(held.kind), held.table.redacted
        opening = form.list_start(held.kind, metadata)
        return rows_response(self._served, opening, rows, lambda row: encode(redacted(row.value)))

    async def _select(self, held: Held, start: Start, history: History, limit: int = 0) -> list[Row]:
        """The rows as they stand on the call. With filters, it stops once it has more than `limit`."""
        with self._state.lock:
            rows = held.rows(start.after, history.former(start.version) if start.match == "exact" else {})
        if not held.filters:
            return rows
        selected: list[Row] = []
        for first in range(0, len(rows), SLICE):
            await self._served.engine.turns.take()
            selected += [row for row in rows[first : first + SLICE] if held.selects(row.value)]
            if 0 < limit < len(selected):
                break
        return selected

    async def _watch(
        self, call: Call, form: Form, start: Start, held: Held, history: History, recheck: Recheck
    ) -> Response:
        if history.is_broken and not held.lagging:
            raise Unanswerable(405, f"the cache has no versions of {held.kind.name} to watch from")
        version, seconds = start.version if start.match == "exact" else history.head, call.integer("timeoutSeconds")
        if held.name and held.scope is not None and not history.is_broken:  # an object's own version may be very old
            with self._state.lock:
                if any(row.value.resource_version == str(version) for row in held.rows(None, {})):
                    version = history.head
        if not history.is_broken:
            history.check(version)
        rows = await self._select(held, start, history) if start.initial else None
        watch = Watch(self._served, self._encodings, call, form, held, history, recheck, version, rows, seconds)

        async def stream(send: Send) -> None:
            self._watchers[call.source] += 1
            try:
                await watch.run(send)
            finally:
                self._watchers[call.source] -= 1

        return Response(stream=stream, headers=[("X-Accel-Buffering", "no")])

    def _metrics(self) -> Iterator[Any]:
        requests = CounterMetricFamily(
            "cachewatch_kubernetes_requests", "Requests to the Kubernetes API here.", labels=["source", "verb", "code"]
        )
        watchers = GaugeMetricFamily("cachewatch_kubernetes_watchers", "Open Kubernetes watches.", labels=["source"])
        for labels, count in list(self._requests.items()):
            requests.add_metric(labels, count)
        for source in list(self._state.sources):
            watchers.add_metric([source], self._watchers[source])
        delegated = {
            name: CounterMetricFamily(f"cachewatch_kubernetes_{name}", text, labels=["source", label])
            for name, label, text in (
                ("forwarded", "verb", "Requests passed on to the cluster."),
                ("reviews", "result", "Access reviews of the cluster: allowed, denied, unauthorized or failed."),
            )
        }
        for (name, *values), count in list(self._delegated.items()):
            delegated[name].add_metric(values, count)
        yield from (requests, watchers, *delegated.values())


def _caveats(held: Held) -> Headers:
    """kubectl prints a `Warning`, so what every answer lacks is said in a header of our own."""
    serving = held.kind.serving
    headers = [] if serving and serving.has_managed_fields else [("Cachewatch-Omits", "metadata.managedFields")]
    if lagging := held.lagging:
        text = printable(f"cachewatch: this data may be out of date: {some_of(feed.describe() for feed in lagging)}")
        quoted = text[:500].encode("ascii", "replace").decode().replace("\\", "\\\\").replace('"', '\\"')
        headers.append(("Warning", f'299 - "{quoted}"'))
    return headers
