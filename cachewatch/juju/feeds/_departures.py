"""Tells a model that was destroyed from one that has gone out of sight, by a revoked grant or a migration.

Both drop out of the list of models, and a watcher tells of a migration as of a removal. A model that is not proven
destroyed is forgotten, and a feed that never syncs takes its place. So all that asks about it finds it unknown, here,
on replicas of any release and after a warm start.
"""

import math
import re
from collections.abc import Awaitable, Callable, Sequence

import attrs
import trio

from cachewatch.base import FeedError, describe_error
from cachewatch.cache import Remove, SourceState
from cachewatch.juju._joining import held_model
from cachewatch.juju._kinds import WATCHED_KINDS
from cachewatch.juju.api import Client, DeltaTranslator, Item, RpcError
from cachewatch.juju.model import ModelRef, ValuePool
from cachewatch.pipeline import Feed, Sink, attempt_of

#: Gives None for a model that is destroyed, or why it is out of sight. It raises FeedError if it can't tell.
Probe = Callable[[Sink, ModelRef], Awaitable[str | None]]

MIGRATED = "it has migrated to another controller"
_SUFFIX = " (out of sight)"
_WAY_OUT = "ask about another model by name, or give this one up by leaving it out of the source's `models`"
_REMOVAL = re.compile(rb'\s*\[\s*"\w+"\s*,\s*"remove"')
# Until its migration has ended, a model that has left may look destroyed.
_SHORTEST_AFTER_MIGRATION = 60.0
_LONGEST_GAP = 300.0


class StillThereError(FeedError):
    """The model lets us in."""


async def probe_by_login(client: Client, patience: float, sink: Sink, model: ModelRef) -> str | None:
    try:
        with sink.resting(), trio.move_on_after(patience):
            (await client.log_in(lambda: None, model.uuid, follow_redirects=False)).connection.close()
            raise StillThereError("it still lets us log in")
    except RpcError as error:
        if error.code in ("model not found", "not found"):
            return None
        if error.code == "redirection required":
            return MIGRATED
        if error.is_denial:
            return f"access to it was revoked, or it has migrated ({error.text})"
        raise
    raise FeedError("a login to it got no answer")


def _is_migrating(source: SourceState, uuid: str, phase: str = "") -> bool:
    model = held_model(source, uuid)
    return (
        model is not None and model.status.current == "busy" and model.status.message.startswith(f"migrating: {phase}")
    )


def _ref(source: SourceState, uuid: str) -> ModelRef:
    owner, _, name = source.name_or_id(uuid).rpartition("/")
    return ModelRef(uuid, name, owner or None)


@attrs.define
class _Lost:
    model: ModelRef
    reason: str
    probe_at: float
    gap: float
    #: A watcher saw it go, so a list may have it for a while yet.
    may_be_listed: bool = False


class _OutOfSightFeed(Feed):
    kinds = WATCHED_KINDS

    def __init__(self, lost: _Lost, *, keeps_name: bool) -> None:
        self.scope, self.scope_name = lost.model.uuid, lost.model.full_name if keeps_name else lost.model.uuid
        self.name = f"{self.scope_name}{_SUFFIX}"
        self._reason = lost.reason

    async def watch(self, sink: Sink) -> None:
        raise FeedError(f"nothing is known of this model: {self._reason}; {_WAY_OUT}", retry_after=math.inf)


class Departures:
    def __init__(self, probe: Probe, first_gap: float) -> None:
        self._probe = probe
        self._first_gap = first_gap
        self._inherited = False
        self._announced: tuple[Sink, Sequence[Feed]] | None = None
        self.lost: dict[str, _Lost] = {}

    async def announce(self, sink: Sink, feeds: Sequence[Feed]) -> None:
        """In place of the discovery's `sink.discovered`."""
        self._announced = sink, feeds
        names = attempt_of(sink).feed.source.scope_names
        taken = {feed.scope_name for feed in feeds if feed.scope not in self.lost}
        taken.update(name for uuid, name in names.items() if uuid not in self.lost)
        unseen = []
        for lost in self.lost.values():
            unseen.append(_OutOfSightFeed(lost, keeps_name=lost.model.full_name not in taken))
            taken.add(lost.model.full_name)
        await attempt_of(sink).lose_sight([feed for feed in feeds if feed.scope not in self.lost], unseen)

    async def review_list(self, sink: Sink, listed: Sequence[ModelRef]) -> dict[ModelRef, str]:
        """Look into the models that a list leaves out. Return those to keep following, and why we can't tell."""
        source, uuids = attempt_of(sink).feed.source, {model.uuid for model in listed}
        self._inherit(source)
        for uuid, lost in self.lost.items():
            lost.may_be_listed &= uuid in uuids
        await self.review_lost(sink, lambda uuid: uuid in uuids and not self.lost[uuid].may_be_listed)
        kept = {}
        for uuid in sorted(_followed(source) - uuids - self.lost.keys()):
            try:
                await self._look_into(sink, uuid)
            except FeedError as error:
                kept[_ref(source, uuid)] = describe_error(error)
        return kept

    async def review_lost(self, sink: Sink, is_back: Callable[[str], bool] | None = None) -> None:
        """Let go of the lost models that are back, by default in the watcher of all, or are now known to be gone."""
        attempt = attempt_of(sink)
        source = attempt.feed.source
        self._inherit(source)
        others = [other for other in attempt.writer.state.sources.values() if other is not source]
        for uuid, lost in list(self.lost.items()):
            back = is_back(uuid) if is_back else uuid in source.scope_names and not _is_migrating(source, uuid)
            if back or any(uuid in other.scope_names for other in others) or await self._is_destroyed(sink, lost):
                self.lost.pop(uuid, None)

    async def screen(self, sink: Sink, batch: list[Item]) -> None:
        """Forget the models that a watcher's batch would remove because they have migrated."""
        source, translator = attempt_of(sink).feed.source, None
        left: dict[str, bool] = {}  # whether the model itself is removed
        for item in filter(_REMOVAL.match, batch):
            translator = translator or DeltaTranslator(ValuePool())
            if isinstance(op := translator.translate(item), Remove) and op.scope not in self.lost:
                left[op.scope] = left.get(op.scope, False) or op.kind == "model"
        if left:
            await sink.flush()
        for uuid, is_whole in left.items():
            # Its units and machines go before it does.
            if (is_whole and uuid in source.scope_names) or _is_migrating(source, uuid, "successful, removing"):
                await self._seen_to_go(sink, uuid)

    async def check_snapshot(self, sink: Sink) -> None:
        """Before the watcher of all models ends a snapshot, look into those that it has left out."""
        await sink.flush()
        feed = attempt_of(sink).feed
        rows = [row for partition in feed.source.tables["model"].partitions.values() for row in partition.rows.values()]
        for row in rows:
            is_left_out = row.feed is not feed or row.generation != feed.generation
            if is_left_out and row.generation > row.feed.reconfigured_at and not feed.may_be_bad(row):
                await self._seen_to_go(sink, row.partition.scope)

    async def _seen_to_go(self, sink: Sink, uuid: str) -> None:
        """If there is no telling, this ends the watcher's attempt, and the model stays."""
        try:
            await self._look_into(sink, uuid)
        except StillThereError:
            return  # a destroyed model may, for a moment; one that has migrated never does
        if uuid in self.lost and self._announced is not None:
            self.lost[uuid].may_be_listed = True
            await self.announce(*self._announced)
            await self._announced[0].flush()

    async def _look_into(self, sink: Sink, uuid: str) -> None:
        source = attempt_of(sink).feed.source
        model = _ref(source, uuid)
        if reason := MIGRATED if _is_migrating(source, uuid) else await self._probe(sink, model):
            gap = _SHORTEST_AFTER_MIGRATION if reason == MIGRATED else self._first_gap
            self.lost[uuid] = _Lost(model, reason, trio.current_time() + gap, gap)

    async def _is_destroyed(self, sink: Sink, lost: _Lost) -> bool:
        if trio.current_time() < lost.probe_at:
            return False
        lost.gap = min(lost.gap * 2, _LONGEST_GAP)
        lost.probe_at = trio.current_time() + lost.gap
        try:
            return await self._probe(sink, lost.model) is None
        except FeedError:
            return False

    def _inherit(self, source: SourceState) -> None:
        """From a warm start or a reload, unless the source is now configured to see other models."""
        if not self._inherited:
            self._inherited = True
            for feed in source.feeds.values():
                if feed.scope and feed.name.endswith(_SUFFIX) and feed.generation > feed.reconfigured_at:
                    reason = "access to it was revoked, or it has migrated"
                    self.lost[feed.scope] = _Lost(_ref(source, feed.scope), reason, -math.inf, self._first_gap)


def _followed(source: SourceState) -> set[str]:
    """The models that the source has reported, or was about to, under its present settings."""
    owners = [feed for feed in source.owners() if feed.generation > feed.reconfigured_at]
    bound = {feed.scope for feed in owners if feed.scope and not feed.retired and not feed.name.endswith(_SUFFIX)}
    return bound | {
        scope for feed in owners if feed.scope is None for kind, scope in feed.partitions if kind == "model"
    }
