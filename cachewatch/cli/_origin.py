"""Where a command's answers come from: a daemon, or a cache in this process. Both give the HTTP API's shapes."""

import abc
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from datetime import datetime
from typing import Any, Self, TypeAlias, TypeVar
from urllib.parse import quote

import attrs
import trio

from cachewatch.base import BadQuery, NotReady, suggest

from ._client import DaemonClient, Refused
from ._errors import CommandError, ExitCode
from ._selector import Selector, one_kind
from ._terminal import ProgressDisplay, local_time, note, warn, whole_seconds

T = TypeVar("T")
Document: TypeAlias = dict[str, Any]

PAGE_SIZE = 5000
REPLICA_NAME = "daemon"

# How long a first sync may keep failing before the command gives up. One retry that is still under way gets longer.
_PATIENCE = 1.0
_PATIENCE_WITH_RETRY = 5.0


class SyncFailed(CommandError):
    """A feed that the answer depends on can't get its first snapshot."""


class Origin(abc.ABC):
    #: How often to ask again while it is not ready.
    retry_interval: float
    #: The names of the sources that read files, whose failure is no unreachable upstream.
    files: Collection[str] = ()
    #: Whether it answered before Juju's status was read, which alone tells of lost agents.
    gave_up_on_status = False
    #: The past moment that all its answers are about.
    at: datetime | None = None
    #: What was wrong with the daemon's history when `sources` last answered.
    history_problem: str | None = None

    @abc.abstractmethod
    async def page(self, selector: Selector, after: Any = None, *, rows: bool = False) -> Document:
        """As `/v1/entities`. `after` is the `continue` of the previous page."""

    @abc.abstractmethod
    async def sources(self) -> list[Document]:
        """As the items of `/v1/sources`."""

    @abc.abstractmethod
    async def summaries(self, source: str | None) -> Document:
        """As `/v1/summaries`."""

    @abc.abstractmethod
    async def model_hint(self, model: str) -> str:
        """The end of a message that says that there is no such model."""

    def note_moment(self) -> None:
        """For output that has no place of its own to say that it is of the past."""
        if self.at is not None:
            note(f"as it was at {local_time(self.at)}")

    def note_unread_status(self) -> None:
        """For a command that ends before the rest has been read."""
        if self.gave_up_on_status:
            note("lost agents and leaders are not yet known in every model; name one model, or ask a daemon")

    async def no_such_model(self, model: str) -> str:
        return f'there is no model "{model}"{await self.model_hint(model)}'

    def presumably_awaited(self, feeds: Mapping[str, Document]) -> list[str]:
        """For a `NotReady` that names no feeds."""
        return []

    async def when_synced(self, read: Callable[[], Awaitable[T]]) -> T:
        """As `when_ready`, with a display of its own."""
        async with ProgressDisplay("Syncing").shown() as progress:
            return await self.when_ready(read, progress)

    async def when_ready(self, read: Callable[[], Awaitable[T]], progress: ProgressDisplay) -> T:
        """Try `read` until it is ready, or a feed that it waits for turns out to be failing."""
        failing_since: dict[str, float] = {}
        while True:
            try:
                return await read()
            except NotReady as error:
                awaited = error.feeds
            now, feeds = trio.current_time(), dict(each_feed(await self.sources()))
            progress.details = [describe_feed(*each) for each in feeds.items() if each[1]["state"] != "live"]
            failing_since = {
                name: failing_since.get(name, now)
                for name in awaited or self.presumably_awaited(feeds)
                if (feed := feeds.get(name)) and feed["state"] == "starting" and feed["error"]
            }
            for name, since in failing_since.items():
                if now - since >= (_PATIENCE_WITH_RETRY if feeds[name]["restarts"] in (1, 2) else _PATIENCE):
                    source = name.partition("/")[0]
                    code = ExitCode.FAILED if source in self.files else ExitCode.UNREACHABLE
                    raise SyncFailed(f"cannot sync {name.removesuffix('/(link)')}: {feeds[name]['error']}", code)
            await trio.sleep(self.retry_interval)

    async def warn_of_doubts(self, stale: bool, incomplete: Collection[str]) -> None:
        """Say on standard error why an answer can't be taken at its word."""
        feeds = dict(each_feed(await self.sources()))
        if undecodable := [f"{key} ({why})" for feed in feeds.values() for key, why in feed["undecodable"].items()]:
            warn("these could not be decoded, and are missing or out of date" + _listed(undecodable))
        for name, feed in feeds.items():
            if feed["warning"] and name.partition("/")[0] in self.files:
                warn(feed["warning"])
        if stale:
            lagging = [name for name, feed in feeds.items() if feed["state"] != "live" and name not in incomplete]
            warn("this data is STALE" + _listed([describe_feed(name, feeds[name]) for name in lagging]))
        if incomplete:
            missing = [_why_left_out(name, feeds[name]) if name in feeds else name for name in incomplete]
            warn("this data is INCOMPLETE" + _listed(missing))


@attrs.define
class DaemonOrigin(Origin):
    """It fetches only the answer, and copies nothing."""

    client: DaemonClient
    at: datetime | None = None
    retry_interval = 0.25

    @classmethod
    async def of(cls, client: DaemonClient, at: str | None) -> Self:
        """The daemon says once which moment `at` is, so that an age does not move between two questions."""
        origin = cls(client)
        if at is not None:
            origin.at = datetime.fromisoformat((await origin._get("/v1/sources", at=at))["at"])
        return origin

    async def page(self, selector: Selector, after: Any = None, *, rows: bool = False) -> Document:
        parameters = {**selector.parameters(), "limit": PAGE_SIZE, "continue": after, "rows": "true" if rows else None}
        page = await self._get(f"/v1/entities/{quote(one_kind(selector), safe='')}", **parameters)
        for warning in page.get("warnings", ()) if after is None else ():
            warn(warning)
        return page

    async def sources(self) -> list[Document]:
        answer = await self._get("/v1/sources")
        self.history_problem = answer.get("history", {}).get("problem")
        return list(answer["items"])

    async def summaries(self, source: str | None) -> Document:
        return await self._get("/v1/summaries", source=source)

    async def model_hint(self, model: str) -> str:
        try:
            page = await self.page(Selector(kinds=("model",)))
        except (Refused, NotReady, BadQuery):
            return ""
        return nearest_model(model, [item["scope_name"] for item in page["items"]])

    def presumably_awaited(self, feeds: Mapping[str, Document]) -> list[str]:
        """Older daemons name none. Once every feed without a first sync is failing, so is the one that we await."""
        unsynced = {name: feed for name, feed in feeds.items() if feed["state"] in ("starting", "syncing")}
        return list(unsynced) if all(feed["error"] for feed in unsynced.values()) else []

    async def check(self, selector: Selector) -> None:
        """Raise what a watch of the selection would."""
        nothing = attrs.evolve(selector, name=" ")  # so that the daemon checks the query without running it
        await self.client.check("/v1/watch", kind=list(selector.kinds), **nothing.parameters())

    async def _get(self, path: str, **parameters: Any) -> Document:
        at = parameters.setdefault("at", self.at and self.at.isoformat())
        with self.client.needing_history() if at else contextlib.nullcontext():
            answer = await self.client.get(path, **parameters)
        if not isinstance(answer, dict) or not isinstance(answer.get("items"), list):
            raise self.client.not_a_daemon(200)
        if at and "at" not in answer:  # the present must never pass for the past
            raise self.client.too_old_for_history()
        return answer


def _listed(reasons: list[str]) -> str:
    rest = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
    return f": {'; '.join(reasons[:3])}{rest}" if reasons else ""


def each_feed(sources: list[Document]) -> Iterator[tuple[str, Document]]:
    return ((f"{source['name']}/{feed['name']}", feed) for source in sources for feed in source["feeds"])


def _why_left_out(name: str, feed: Document) -> str:
    return f"{name} cannot see this kind" if feed["state"] == "live" else describe_feed(name, feed)


def describe_feed(name: str, feed: Document) -> str:
    text = f"{name} is {feed['state']}"
    if feed["received"]:
        text += f", {feed['received']:,} received"
    elif feed["state"] == "stale":
        text = f"{name} has been stale for {whole_seconds(feed['stale_for'])}"
    return in_plain_words(text + (f" ({feed['error']})" if feed["error"] else ""))


def in_plain_words(text: str) -> str:
    """Users never asked for the replica through which a command follows a daemon, so its feed is no name to them."""
    return text.replace(f"{REPLICA_NAME}/(link)", "the connection to the daemon")


def nearest_model(model: str, names: Collection[str]) -> str:
    """`names` are `[OWNER/]NAME`."""
    wanted = model.rpartition(":")[2]
    choices = sorted(set(names) if "/" in wanted else {name.rpartition("/")[2] for name in names})
    return suggest(wanted, choices) or (f"; there are {', '.join(choices)}" if 1 < len(choices) <= 10 else "")
