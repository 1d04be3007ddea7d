"""The frames of the watch stream and of snapshot files, and their bytes: JSON lines or msgpack.

Fields and types may be added; readers ignore what they don't know.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, TypeAlias

import msgpack
import msgspec

from cachewatch.base import CachewatchError, encode_json
from cachewatch.cache import EVERYTHING, Coverage, Shard, Status

STREAM_VERSION = 1
JSON_LINES = "application/x-ndjson"
MSGPACK = "application/vnd.msgpack"

MAX_FRAME_SIZE = 256 * 1024 * 1024
_BIG_INTEGER = 1  # an extension type: decimal digits, for what 64 bits can't hold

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
    #: What the stream's own filters leave out.
    coverage: Coverage = EVERYTHING
    #: About paths that may be misspelt.
    warnings: tuple[str, ...] = ()
    #: The selected sources that are one shard each.
    shards: dict[str, Shard] = {}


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
    secrets: dict[str, Fingerprints] | None = None
    #: In a file: the number of the feed that owns them.
    owner: int = -1


class ChangeFrame(Frame, kw_only=True):
    source: str
    kind: str
    scope: str
    scope_name: str
    name: str
    revision: str
    #: When the primary saw it. A snapshot's entities have none, nor has what a replica's resync found.
    time: UnixTime | None = None
    #: The fingerprints of a versioned kind.
    secrets: Fingerprints | None = None
    value: Any
    fingerprints: Fingerprints = {}


class AddedFrame(ChangeFrame, tag="added"):
    pass


class UpdatedFrame(ChangeFrame, tag="updated"):
    pass


class RemovedFrame(ChangeFrame, tag="removed"):
    #: The upstream's version of the deletion.
    version: str = ""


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
    coverage: Coverage = EVERYTHING
    #: Until it has synced, what it holds may be from other settings than its coverage says.
    leftovers: bool = False
    #: The upstream's version of what the feed holds. The changes that follow are in the order of their versions.
    version: str | None = None
    #: Seconds since the last complete poll was begun.
    polled_ago: Annotated[float, msgspec.Meta(ge=-1e12)] | None = None


class FeedRemoved(Frame, tag="feed_removed"):
    source: str
    feed: str


class ReadingFrame(Frame, tag="reading"):
    """In msgpack: the scope's sampled fields were read, unless there is a `problem`. The reading began `ago`."""

    source: str
    scope: str
    ago: Seconds
    problem: str | None = None


class Verdict(Frame, kw_only=True):
    revision: str
    ready: bool
    stale: bool
    incomplete: tuple[str, ...]
    narrowed: tuple[str, ...] = ()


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
    *(AddedFrame, UpdatedFrame, RemovedFrame, ForgottenFrame, Unsendable, ReadingFrame),
)


class FormatError(CachewatchError):
    """Bytes that are not the frames they should be."""


def to_json(frame: Frame) -> bytes:
    return encode_json(frame) + b"\n"


def new_packer() -> Any:
    return msgpack.Packer(default=_plain, unicode_errors="surrogatepass")


def to_msgpack(frame: Frame) -> bytes:
    data: bytes = new_packer().pack(frame)
    return data


def entities_to_msgpack(frame: Entities) -> bytes:
    """For a frame whose values are msgpack already."""
    packer, fields = new_packer(), _fields(frame)
    parts = [packer.pack_map_header(len(fields))]
    for key, item in fields.items():
        parts.append(packer.pack(key))
        parts += [packer.pack_array_header(len(item)), *item] if key == "values" else [packer.pack(item)]
    return b"".join(parts)


def _fields(frame: Frame) -> dict[str, Any]:
    fields = msgspec.structs.asdict(frame)
    return {"type": frame.__struct_config__.tag, **{key: item for key, item in fields.items() if item is not None}}


def _plain(value: object) -> object:
    if isinstance(value, Frame):
        return _fields(value)
    if isinstance(value, Coverage):
        return msgspec.to_builtins(value)
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, str(value).encode())
    raise TypeError(f"cannot encode a {type(value).__name__}")


def unpack_extension(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown extension type {code}")
    return int(data)


class FrameTypes:
    def __init__(self, types: Iterable[type[Frame]]) -> None:
        self._by_tag: Mapping[object, type[Frame]] = {cls.__struct_config__.tag: cls for cls in types}

    def check(self, data: Any) -> Frame | None:
        """The frame in this plain data; None if it is of a later release's."""
        if not isinstance(data, dict) or not isinstance(tag := data.get("type"), str):
            raise FormatError("expected an object with a type")
        if (cls := self._by_tag.get(tag)) is None:
            return None
        try:
            return msgspec.convert({"value": None} | data, cls)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise FormatError(f"a frame of type {tag} is not valid: {error}") from error

    def from_json(self, line: str | bytes) -> Frame | None:
        try:
            return self.check(msgspec.json.decode(line))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise FormatError(f"not valid JSON: {error}") from error


class MsgpackReader:
    """Takes bytes in any pieces, and gives whole frames."""

    def __init__(self, types: FrameTypes) -> None:
        self._types = types
        # The scout only finds where a frame ends. Decoding one that is incomplete would allocate whatever its
        # headers claim.
        self._scout = msgpack.Unpacker(max_buffer_size=MAX_FRAME_SIZE, read_size=65536)
        self._decoder = msgpack.Unpacker(
            max_buffer_size=MAX_FRAME_SIZE,
            read_size=65536,
            use_list=False,
            ext_hook=unpack_extension,
            unicode_errors="surrogatepass",
        )
        self._received = 0

    @property
    def is_between_frames(self) -> bool:
        return bool(self._decoder.tell() == self._received)

    def feed(self, data: bytes | memoryview) -> Iterator[Frame]:
        try:
            self._received += len(data)
            self._scout.feed(data)
            self._decoder.feed(data)
            while True:
                self._scout.skip()
                if (frame := self._types.check(self._decoder.unpack())) is not None:
                    yield frame
        except msgpack.OutOfData:
            return
        except msgpack.BufferFull:
            raise FormatError(f"a frame is larger than {MAX_FRAME_SIZE >> 20} MiB") from None
        except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
            raise FormatError(f"not valid msgpack: {str(error) or type(error).__name__}") from error
