"""What a command reads from: a daemon, or a cache in this process. Both answer in the shapes of the HTTP API."""

import abc
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import trio

from cachewatch.base import NotReady, format_duration, suggest

from ._errors import CommandError, ExitCode
from ._selector import Selector
from ._terminal import Progress, warn

if TYPE_CHECKING:
    from ._local import LocalReading

T = TypeVar("T")
Document: TypeAlias = dict[str, Any]

PAGE_SIZE = 5000
REPLICA_NAME = "daemon"

# How long a first sync may keep failing before the command gives up. One retry that is still under way gets longer.
_PATIENCE = 1.0
_PATIENCE_WITH_RETRY = 5.0


class SyncFailed(CommandError):
    """A feed that the answer depends on can't get its first snapshot."""


class Reading(abc.ABC):
    #: How often to ask again while it is not ready.
    retry_interval: float
    #: The names of the sources that read files, whose failure is no unreachable upstream.
    files: Collection[str] = ()

    @abc.abstractmethod
    async def page(self, selector: Selector, after: Any = None) -> Document:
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

    @abc.abstractmethod
    def cached(self, selector: Selector, progress: Progress) -> contextlib.AbstractAsyncContextManager["LocalReading"]:
        """A cache that holds at least the selection, once it has synced."""

    async def no_such_model(self, model: str) -> str:
        return f'there is no model "{model}"{await self.model_hint(model)}'

    async def when_ready(self, read: Callable[[], Awaitable[T]], progress: Progress) -> T:
        """Try `read` until it is ready, or a feed that it waits for turns out to be failing."""
        failing_since: dict[str, float] = {}
        while True:
            try:
                return await read()
            except NotReady as error:
                reason = str(error)
            now, feeds = trio.current_time(), dict(each_feed(await self.sources()))
            awaited = {name: feed for name, feed in feeds.items() if f"{name} is " in reason}
            progress.details = [describe_feed(*each) for each in feeds.items() if each[1]["state"] != "live"]
            failing_since = {
                name: failing_since.get(name, now)
                for name, feed in awaited.items()
                if feed["state"] == "starting" and feed["error"]
            }
            for name, since in failing_since.items():
                if now - since >= (_PATIENCE_WITH_RETRY if awaited[name]["restarts"] in (1, 2) else _PATIENCE):
                    source = name.partition("/")[0]
                    code = ExitCode.FAILED if source in self.files else ExitCode.UNREACHABLE
                    raise SyncFailed(f"cannot sync {name.removesuffix('/(link)')}: {awaited[name]['error']}", code)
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
        text = f"{name} has been stale for {format_duration(max(1, round(feed['stale_for'])))}"
    return in_plain_words(text + (f" ({feed['error']})" if feed["error"] else ""))


def in_plain_words(text: str) -> str:
    """Users never asked for the replica through which a command follows a daemon, so its feed is no name to them."""
    return text.replace(f"{REPLICA_NAME}/(link)", "the connection to the daemon")


def nearest_model(model: str, names: Collection[str]) -> str:
    """`names` are `[OWNER/]NAME`."""
    wanted = model.rpartition(":")[2]
    choices = sorted(set(names) if "/" in wanted else {name.rpartition("/")[2] for name in names})
    return suggest(wanted, choices) or (f"; there are {', '.join(choices)}" if 1 < len(choices) <= 10 else "")
