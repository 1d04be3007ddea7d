"""Replays a watch stream that was written to a file as JSON lines."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import ClassVar, TextIO, Unpack

import trio

from cachewatch._text import detect_encoding
from cachewatch.cache import some_of
from cachewatch.pipeline import Feed, NeedsAttention, Sink, Source, SourceOptions

from ._catalog import Catalog, Rebuild
from ._codec import MAX_FRAME_SIZE, FormatError, FrameTypes
from ._follower import LINK_NAME, Follower
from ._frames import STREAM_FRAMES, Frame, Hello

_TYPES = FrameTypes(STREAM_FRAMES)
_LINES_PER_SLICE = 500
_LONGEST_HELLO = 1000


def is_recording(path: Path) -> bool:
    try:
        if not path.is_file():  # looking into a pipe would take its data
            return False
        with _open(path) as file:
            return isinstance(_TYPES.from_json(file.readline(_LONGEST_HELLO)), Hello)
    except (OSError, FormatError):
        return False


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
        self._path, self._prefix = Path(path), prefix

    def feeds(self) -> Sequence[Feed]:
        return [_Playback(self._path, Catalog(self.origins), self._prefix)]


class _Playback(Feed):
    name = LINK_NAME
    idle_timeout = math.inf

    def __init__(self, path: Path, catalog: Catalog, prefix: str) -> None:
        self._path, self._catalog, self._prefix = path, catalog, prefix

    async def watch(self, sink: Sink) -> None:
        follower, bad_lines = Follower(sink, self._catalog, self._prefix), list[int]()
        try:
            with _open(self._path) as file:
                frames = _frames(file, bad_lines)
                while chunk := await trio.to_thread.run_sync(lambda: list(islice(frames, _LINES_PER_SLICE))):
                    await follower.take(chunk)
        except (OSError, FormatError) as error:
            raise NeedsAttention(f"{self._path}: {error}") from error
        if not follower.synced:
            raise NeedsAttention(f"{self._path}: the recording ends before its snapshot does")
        await sink.send(())  # a recorder that was killed may have left its last batch open
        sink.warn(f"{self._path}: skipped unreadable lines: {some_of(map(str, bad_lines))}" if bad_lines else None)
        await trio.sleep_forever()


def _open(path: Path) -> TextIO:
    file = path.open("rb")
    return io.TextIOWrapper(file, detect_encoding(file.peek(4)[:4]), errors="replace")


def _frames(file: TextIO, bad_lines: list[int]) -> Iterator[Frame]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_FRAME_SIZE), ""), 1):
        try:
            if not line.isspace() and (frame := _TYPES.from_json(line)) is not None:
                yield frame
        except FormatError:
            bad_lines.append(number)
