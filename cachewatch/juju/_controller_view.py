"""The Juju models of a cache."""

from cachewatch.cache import BadQuery, Duration
from cachewatch.pipeline import Blocked, Cache, Listing, Reader, engine_of, listing

from ._entities import Controller
from ._kinds import CONTROLLER_NAME
from ._model_data import assess_models, find_model, in_slices, models_in, select_models, staleness, walk
from ._model_view import ModelView
from ._report import Draft, Report, draft
from ._summaries import Summary, read_summaries
from ._summary_tracker import SummaryTracker
from ._watcher import Watcher


class ControllerView:
    """The models of one source, or of all. It is live: every call reads the cache as it is then, on any thread.

    With `fresh=True`, its reads and those of its models raise `Stale` rather than give stale or incomplete data.
    """

    def __init__(self, reader: Reader, source: str | None = None, *, fresh: bool = False) -> None:
        if not isinstance(reader, Reader):
            raise BadQuery("reader", f"expected a cache or a handle, got {reader!r:.80}")
        self._reader = reader
        self._engine = engine_of(reader)
        self._state = self._engine.state
        self._source = source
        self._fresh = fresh

    def get(self) -> Controller | None:
        """The controller itself, with its config. None if the source does not report it."""
        return self._reader.get(Controller, CONTROLLER_NAME, source=self._source, fresh=self._fresh)

    @property
    def name(self) -> str:
        """The controller's name, or "" if it is not known."""
        controller = self.get()
        return "" if controller is None else controller.name

    def models(self) -> Listing[ModelView]:
        """In order of source and UUID."""
        state = self._state
        with state.lock:
            freshness = assess_models(state, self._source, fresh=self._fresh)
            models = models_in(select_models(state, self._source))
            if freshness.missing:
                models = [data for data in models if staleness(state, data) is not None]
            return listing((ModelView(self._engine, data, self._fresh) for data in models), freshness, state.revision)

    def model(self, name: str) -> ModelView | None:
        """By UUID or `[SOURCE:][OWNER/]NAME`. The view stays with that model, even if another takes its name."""
        with self._state.lock:
            data = find_model(self._state, name, self._source, fresh=self._fresh)
        return None if data is None else ModelView(self._engine, data, self._fresh)

    async def wait_for_model(self, name: str, *, timeout: Duration | None = 5) -> ModelView:
        """The model, as soon as a live feed has it. On a handle, await it in asyncio."""

        def arrived(reader: Reader) -> ModelView | Blocked:
            return self.model(name) or Blocked(f'there is no model "{name}"')

        if isinstance(self._reader, Cache):
            return await self._reader.wait_for(arrived, timeout=timeout)
        if (wait_for := getattr(self._reader, "wait_for_async", None)) is None:
            raise BadQuery("reader", "only a cache or a handle can wait")
        view: ModelView = await wait_for(arrived, timeout=timeout)
        return view

    def summaries(self, *, user: str | None = None) -> Listing[Summary]:
        """Of every model, or of those that a user has any permission on."""
        return in_slices(self._state, read_summaries(self._state, self._source, None, user, self._fresh))

    def watch_summaries(self, *, user: str | None = None) -> Watcher[Listing[Summary]]:
        """All summaries, then those that change. A model that goes, or that the user loses, is told as `removed`."""
        return Watcher(self._engine, SummaryTracker(self._state, self._source, user))

    def report(self) -> Report:
        """What each model holds, as plain data with its secrets redacted."""
        state, report = self._state, Report()
        with state.lock:
            freshness, report.revision = assess_models(state, self._source, fresh=self._fresh), state.revision
            models = models_in(select_models(state, self._source))
        drafts: list[Draft] = []
        in_slices(state, walk(state, models, lambda data, stale: drafts.append(draft(data, stale))))
        for each in drafts:
            report[each.key(report.__contains__)] = each.whole()
        report.stale = freshness.stale or any(each.head["stale"] for each in drafts)
        report.incomplete = freshness.incomplete
        return report
