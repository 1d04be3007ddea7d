"""Replays a watch stream that was written to a file as JSON lines."""

from __future__ import annotations

import io
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import ClassVar, TextIO, Unpack

import trio

from cachewatch._text import detect_encoding
from cachewatch.cache import ConfigError, some_of
from cachewatch.pipeline import Feed, NeedsAttention, Sink, Source, SourceOptions, describe_error, is_source_name

from ._catalog import Catalog, Rebuild
from ._codec import MAX_FRAME_SIZE, FormatError, FrameTypes
from ._follower import LINK_NAME, Follower
from ._frames import STREAM_FRAMES, Error, FeedFrame, Frame, Synced

_TYPES = FrameTypes(STREAM_FRAMES)
_HELLO = re.compile(r'[\s\[]*+(?:\{[^{\[]*)?"type"\s*:\s*"hello"')
_LINES_PER_SLICE = 500
_LONGEST_HELLO = 1000
_LINES_SEARCHED = 5  # one that is copied from a bug report may start with a remark or a Markdown fence


def is_recording(path: Path) -> bool:
    try:
        if not path.is_file():  # looking into a pipe would take its data
            return False
        with _open(path) as file:
            return any(_is_hello(file.readline(_LONGEST_HELLO)) for _ in range(_LINES_SEARCHED))
    except OSError:
        return False


def _is_hello(line: str) -> bool:
    """A damaged one too, or the file would be refused as if it were Juju's."""
    return _HELLO.match(line) is not None


class Recording(Source):
    """Plays the file at once, and then stays as the recording ends. Its sources keep their names."""

    origins: ClassVar[Mapping[str, Rebuild]] = {}
    warm_start = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        name: str = "recording",
        prefix: str = "",
        **options: Unpack[SourceOptions],
    ) -> None:
        options.setdefault("reveal", ["*"])  # it was redacted as it was recorded
        super().__init__(name, **options)
        if prefix != "" and not is_source_name(prefix):
            raise ConfigError("prefix", f"expected the start of a source's name, got {prefix!r}")
        self._path, self._prefix = Path(path), prefix

    def feeds(self) -> Sequence[Feed]:
        playback = _Playback(self._path, Catalog(self.origins), self._prefix)
        return [playback, _Ending(playback)]


class _Ending(Feed):
    """Holds the gate until the whole file is played, so that the first read does not find some moment in it."""

    name = "(playback)"
    kinds = ()
    idle_timeout = math.inf

    def __init__(self, playback: _Playback) -> None:
        self._playback = playback

    async def watch(self, sink: Sink) -> None:
        await self._playback.tried.wait()
        if self._playback.failure is not None:
            raise NeedsAttention(self._playback.failure)
        await sink.snapshot(())
        await trio.sleep_forever()


class _Playback(Feed):
    name = LINK_NAME
    idle_timeout = math.inf

    def __init__(self, path: Path, catalog: Catalog, prefix: str) -> None:
        self._path, self._catalog, self._prefix = path, catalog, prefix
        self.tried = trio.Event()
        self.failure: str | None = None

    async def watch(self, sink: Sink) -> None:
        try:
            await self._play(sink)
            self.failure = None
        except Exception as error:
            self.failure = describe_error(error)
            raise
        finally:
            self.tried.set()
        await trio.sleep_forever()

    async def _play(self, sink: Sink) -> None:
        follower, bad_lines = Follower(sink, self._catalog, self._prefix), list[int]()
        try:
            with _open(self._path) as file:
                frames = _frames(file, bad_lines)
                while chunk := await trio.to_thread.run_sync(lambda: list(islice(frames, _LINES_PER_SLICE))):
                    await follower.take(chunk)
            if not follower.synced:
                raise FormatError("the recording ends before its snapshot does")
        except (OSError, FormatError) as error:
            unread = f" (these lines are not one frame each: {some_of(map(str, bad_lines))})" if bad_lines else ""
            raise NeedsAttention(f"{self._path}: {error}{unread}") from error
        await sink.send(())  # a recorder that was killed may have left its last batch open
        sink.warn(f"{self._path}: skipped unreadable lines: {some_of(map(str, bad_lines))}" if bad_lines else None)
        await sink.flush()


def _open(path: Path) -> TextIO:
    file = path.open("rb")
    return io.TextIOWrapper(file, detect_encoding(file.peek(4)[:4]), errors="replace")


def _frames(file: TextIO, bad_lines: list[int]) -> Iterator[Frame]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_FRAME_SIZE), ""), 1):
        try:
            frame = None if line.isspace() else _TYPES.from_json(line)
        except FormatError:
            bad_lines.append(number)
            continue
        # A wait acts only on polls that were made after it began, and none will be.
        for feed in frame.feeds if isinstance(frame, Synced) else [frame] if isinstance(frame, FeedFrame) else ():
            feed.polled = False
        if frame is not None and not isinstance(frame, Error):  # that only says why the recorder stopped
            yield frame
