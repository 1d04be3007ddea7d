"""Frames as bytes: JSON lines, or one msgpack object after another. Both give plain data only."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgpack
import msgspec

from cachewatch._json import encode_json
from cachewatch.cache import CachewatchError

from ._frames import Frame

JSON_LINES = "application/x-ndjson"
MSGPACK = "application/vnd.msgpack"

MAX_FRAME_SIZE = 256 * 1024 * 1024
_BIG_INTEGER = 1  # an extension type: decimal digits, for what 64 bits can't hold


class FormatError(CachewatchError):
    """Bytes that are not the frames they should be."""


def to_json(frame: Frame) -> bytes:
    return encode_json(frame) + b"\n"


def to_msgpack(frame: Frame) -> bytes:
    data: bytes = msgpack.packb(frame, default=_plain, unicode_errors="surrogatepass")
    return data


def _plain(value: object) -> object:
    if isinstance(value, Frame):
        fields = msgspec.structs.asdict(value)
        return {"type": value.__struct_config__.tag, **{key: item for key, item in fields.items() if item is not None}}
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, str(value).encode())
    raise TypeError(f"cannot encode a {type(value).__name__}")


def _extension(code: int, data: bytes) -> int:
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
            ext_hook=_extension,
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
