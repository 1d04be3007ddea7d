"""The frames of the watch stream and of snapshot files. Fields and types may be added; readers ignore unknown ones."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

import msgspec

from cachewatch.cache import Status

STREAM_VERSION = 1

#: By secret's name: changes when the secret does, and says nothing else about it.
Fingerprints: TypeAlias = dict[str, str]
#: The bounds keep out NaN, and what no date or metric can hold.
UnixTime: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=2e11)]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class Frame(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="type"):
    pass


class Hello(Frame, tag="hello"):
    version: int
    heartbeat: float


class Resync(Frame, tag="resync"):
    """What the reader holds can't be continued. A snapshot follows."""

    reason: str


class Snapshot(Frame, tag="snapshot"):
    """The current state follows, up to `synced`."""

    #: Some of it is from a warm start and not confirmed yet, so it may be older than what the reader holds.
    restored: bool = False


class KindFrame(Frame, tag="kind"):
    source: str
    kind: str
    aliases: tuple[str, ...] = ()
    parent: str | None = None
    origin: str = ""
    details: dict[str, Any] = {}
    #: Its values come as `Kind.pack` gives them.
    packed: bool = False


class Entities(Frame, tag="entities"):
    """Many entities of a snapshot at once, in msgpack."""

    source: str
    kind: str
    scope: str
    names: tuple[str, ...]
    values: tuple[Any, ...]
    fingerprints: dict[str, Fingerprints] = {}
    #: In a file: the number of the feed that owns them.
    owner: int = -1


class ChangeFrame(Frame):
    source: str
    kind: str
    scope: str
    scope_name: str
    name: str
    revision: str
    value: Any
    fingerprints: Fingerprints = {}


class AddedFrame(ChangeFrame, tag="added"):
    pass


class UpdatedFrame(ChangeFrame, tag="updated"):
    pass


class RemovedFrame(ChangeFrame, tag="removed"):
    pass


class ForgottenFrame(ChangeFrame, tag="forgotten"):
    pass


class Unsendable(Frame, tag="unsendable"):
    """The entity exists, but its value could not be encoded."""

    source: str
    kind: str
    scope: str
    name: str
    reason: str


class FeedFrame(Frame, tag="feed"):
    source: str
    feed: str
    state: Status
    readable: bool
    confirmed: bool
    required: bool
    error: str | None = None
    warning: str | None = None
    #: Kind, scope and name of each item that it can't decode. A part that is None may be anything.
    undecodable: tuple[tuple[str | None, str | None, str | None], ...] = ()
    last_contact: UnixTime | None = None
    restarts: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    stale_for: Seconds = 0.0
    kinds: tuple[str, ...] | None = None
    scope: str | None = None
    scope_name: str | None = None
    parent: str | None = None
    discovers: bool = False
    polled: bool = False
    #: Seconds since the last complete poll was begun.
    polled_ago: Annotated[float, msgspec.Meta(ge=-1e12)] | None = None


class FeedRemoved(Frame, tag="feed_removed"):
    source: str
    feed: str


class Verdict(Frame):
    revision: str
    ready: bool
    stale: bool
    incomplete: tuple[str, ...]


class Synced(Verdict, tag="synced"):
    """The reader is up to date. These are all the feeds that its selection has to do with."""

    feeds: tuple[FeedFrame, ...]


class Heartbeat(Verdict, tag="heartbeat"):
    last_contact: dict[str, UnixTime]


class Commit(Frame, tag="commit"):
    """The changes so far are whole upstream batches."""

    revision: str


class Error(Frame, tag="error"):
    """The stream ends, and would fail again as it is."""

    message: str


STREAM_FRAMES: tuple[type[Frame], ...] = (
    *(Hello, Resync, Snapshot, KindFrame, Entities, Synced, Commit, Heartbeat, FeedFrame, FeedRemoved, Error),
    *(AddedFrame, UpdatedFrame, RemovedFrame, ForgottenFrame, Unsendable),
)
