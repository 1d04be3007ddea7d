"""The snapshot file of one source: msgpack frames, then a checksum of them."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ._codec import FormatError, FrameTypes, MsgpackReader
from ._frames import Entities, FeedFrame, Frame, KindFrame, UnixTime

FORMAT_VERSION = 1

_BLOCK = 256 * 1024
_CHECKSUM_SIZE = 5  # a msgpack uint32


class Header(Frame, tag="cachewatch-snapshot"):
    version: int
    source: str = ""
    #: A hash of the settings that the data came from.
    identity: str = ""
    saved_at: UnixTime = 0.0


class SavedFeed(Frame, tag="saved-feed"):
    """Feeds are numbered from 0, in the order of these frames."""

    feed: FeedFrame
    version: str | None = None
    mirror: bool = False
    retired: bool = False
    link: bool = False


_TYPES = FrameTypes([Header, SavedFeed, KindFrame, Entities])


class SnapshotWriter:
    """Writes beside the file and replaces it only when all is on disk. Every method blocks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = path.with_name(path.name + ".partial")
        self._checksum = 0
        self._partial.unlink(missing_ok=True)
        self._file = os.fdopen(os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0)

    def write(self, data: bytes) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        view = memoryview(data)
        while view:
            view = view[self._file.write(view) :]

    def commit(self) -> None:
        self.write(_checksum_bytes(self._checksum))
        os.fsync(self._file.fileno())
        self._partial.replace(self._path)
        directory = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)

    def close(self) -> None:
        self._file.close()
        self._partial.unlink(missing_ok=True)


def read_frames(file: BinaryIO) -> Iterator[Frame]:
    """The header, then the other frames. A damaged file raises FormatError before any of those."""
    size = file.seek(0, os.SEEK_END) - _CHECKSUM_SIZE
    frames = _frames(file, size)
    header = next(frames, None)
    if not isinstance(header, Header):
        raise FormatError("it is not a cachewatch snapshot")
    if header.version != FORMAT_VERSION:  # before the checksum, which a later format may make differently
        raise FormatError(f"it has format {header.version}, and this release reads format {FORMAT_VERSION}")
    checksum = 0
    for block in _blocks(file, size):
        checksum = zlib.crc32(block, checksum)
    if file.read() != _checksum_bytes(checksum):
        raise FormatError("it is damaged: the checksum does not match")
    yield from _frames(file, size)


def _frames(file: BinaryIO, size: int) -> Iterator[Frame]:
    reader = MsgpackReader(_TYPES)
    try:
        for block in _blocks(file, size):
            yield from reader.feed(block)
    except FormatError as error:
        raise FormatError(f"it is damaged: {error}") from error
    if not reader.is_between_frames:
        raise FormatError("it is damaged: the last frame is cut short")


def _blocks(file: BinaryIO, size: int) -> Iterator[bytes]:
    file.seek(0)
    while size > 0 and (block := file.read(min(size, _BLOCK))):
        size -= len(block)
        yield block


def _checksum_bytes(checksum: int) -> bytes:
    return b"\xce" + checksum.to_bytes(4)
