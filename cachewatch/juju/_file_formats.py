"""Tells what a saved file holds, and cuts files of deltas into items. No I/O."""

import codecs
import enum
import re
from typing import NamedTuple

import msgspec

from cachewatch._text import detect_encoding

from ._splitter import MAX_MESSAGE_SIZE, REPLY_HEAD, ArraySplitter, Item

# The data must start within this many bytes.
SNIFF_SIZE = 64 * 1024

_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_START = re.compile(
    rb'^[ \t]*(?:(?P<deltas>\[\s*(?:[\[\]]|"\w+"\s*,))|(?P<json>\{\s*["}]))'
    rb"|^(?P<yaml>[\"']?(?:model|machines|applications)[\"']?:[ \t]*(?:\{.*)?\r?$)"
    rb"|^(?P<table>Model +Controller |App +Version +Status |Unit +Workload +Agent )",
    re.MULTILINE,
)
_ARRAY_HEAD = re.compile(rb"\s*\[(?=\s*[\[\]])")
_BLANK = re.compile(rb"(?:\s*+(?:#.*)?+)*+")
_BRACE = re.compile(rb"\}")
_LONGEST_HEAD = 256
_SMALLEST_SLICE = 1024

_TABULAR = "it is the table that `juju status` prints; save the status with --format=json"
_UNKNOWN = "expected Juju deltas, a FullStatus reply, or the output of `juju status --format=json` or `--format=yaml`"


class Format(enum.Enum):
    EMPTY = enum.auto()
    DELTAS = enum.auto()
    JSON = enum.auto()
    YAML = enum.auto()


class Located(NamedTuple):
    """A delta and where it stands: on a line of its own, or as delta `number` of an array that starts on that line."""

    item: Item
    line: int
    number: int = 0

    @property
    def place(self) -> str:
        return f"delta {self.number} of the array on line {self.line}" if self.number else f"line {self.line}"


class Transcoder:
    """Turns the pieces of a file into UTF-8. Stray bytes in UTF-8 are left for the item that holds them to fail on."""

    def __init__(self, start: bytes) -> None:
        encoding = detect_encoding(start[:4])
        self._decoder = None if encoding == "utf-8-sig" else codecs.getincrementaldecoder(encoding)("replace")
        self._at_start = True
        self._bare_returns = b"\r" in start and b"\n" not in start

    def convert(self, data: bytes) -> bytes:
        if self._decoder is not None:
            data = self._decoder.decode(data).encode()
        if self._at_start:
            self._at_start, data = False, data.removeprefix(codecs.BOM_UTF8)
        if self._bare_returns:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        # `juju status --color`. Neither JSON nor YAML allows a raw escape, so this can't touch the data.
        return _COLOUR.sub(b"", data) if b"\x1b" in data else data


def sniff(start: bytes) -> tuple[Format, int]:
    """Return the format, and the offset of the data after any prompt or warning. Raises `ValueError`."""
    found = _START.search(start, 0, 2 * SNIFF_SIZE)
    if found is None:
        if _BLANK.fullmatch(start):
            return Format.EMPTY, 0
        if start.startswith(b"\x1f\x8b"):
            raise ValueError("it is compressed; unpack it with gunzip")
        complaint = re.search(rb"^ERROR .{1,200}", start, re.MULTILINE)
        raise ValueError(f"it holds only an error: {complaint[0].decode(errors='replace')}" if complaint else _UNKNOWN)
    if found["table"]:
        raise ValueError(_TABULAR)
    if found["deltas"] or REPLY_HEAD.match(start, found.start()):
        return Format.DELTAS, found.start()
    return Format.JSON if found["json"] else Format.YAML, found.start()


def too_large(what: str) -> ValueError:
    return ValueError(f"{what} is over the limit of {MAX_MESSAGE_SIZE:,} bytes")


class DeltaText:
    """Takes any mix of deltas on a line each, arrays of deltas and `Next` replies. Raises `ValueError`."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._line = 1
        self._array: ArraySplitter | None = None
        self._array_line = self._array_index = self._array_size = self._open_braces = self._unsplit = 0

    def feed(self, data: bytes) -> list[Located]:
        found: list[Located] = []
        while True:
            # Slices grow with the array, so that each of many short ones costs its own length and not the file's.
            position = 0
            while self._array is not None:
                if position >= len(data):
                    return found
                piece = data[position : position + max(_SMALLEST_SLICE, self._array_size)]
                position += len(piece)
                rest = self._feed_array(self._array, piece, found, last=False)
                if self._array is None:
                    data = rest + data[position:]
            self._pending += data
            if len(self._pending) > MAX_MESSAGE_SIZE:
                raise too_large(f"line {self._line}")
            data = self._take_lines(found, scan_from=len(self._pending) - len(data))
            if self._array is None:
                return found

    def pause(self, *, final: bool) -> list[Located]:
        """No more has been written for now or, with `final`, ever will be. Return what that completes."""
        found: list[Located] = []
        while self._array is not None:
            rest = self._feed_array(self._array, b"", found, last=True)
            if self._array is not None:
                if final:
                    raise ValueError(f"the array of deltas that starts on line {self._array_line} is cut short")
                return found
            found += self.feed(rest)
        if self._pending.strip() and not self._open_braces and (final or _is_json(self._pending)):
            if not self._pending.lstrip().startswith(b"#"):
                found.append(Located(bytes(self._pending), self._line))
            self._pending.clear()
        return found

    @property
    def in_array(self) -> bool:
        return self._array is not None

    def _feed_array(self, array: ArraySplitter, data: bytes, found: list[Located], *, last: bool) -> bytes:
        """Return what follows the array, if it has ended."""
        items = array.feed(data, last=last)
        self._unsplit = 0 if items else self._unsplit + len(data)
        if self._unsplit > MAX_MESSAGE_SIZE:
            raise too_large(f"a delta after line {self._array_line}")
        found += [Located(item, self._array_line, index) for index, item in enumerate(items, self._array_index + 1)]
        self._array_index += len(items)
        self._array_size += len(data)
        self._line += data.count(b"\n")
        if array.tail is None:
            return b""
        self._array = None
        self._line -= array.tail.count(b"\n")
        return bytes(array.tail)

    def _take_lines(self, found: list[Located], scan_from: int) -> bytes:
        """Stop at the start of an array, and return what there is of it."""
        pending, position = self._pending, 0
        while self._open_braces:
            if not (brace := _BRACE.search(pending, position)):
                position = len(pending)
                break
            position, self._open_braces = brace.end(), self._open_braces - 1
        self._line += pending.count(b"\n", 0, position)
        while position < len(pending):
            limit = position + _LONGEST_HEAD
            if head := _ARRAY_HEAD.match(pending, position, limit) or REPLY_HEAD.match(pending, position, limit):
                blank = len(head[0]) - len(head[0].lstrip())
                self._array, self._array_line = ArraySplitter(), self._line + head[0].count(b"\n", 0, blank)
                self._array_index, self._array_size, self._open_braces = 0, 0, head[0].count(b"{")
                self._line += head[0].count(b"\n")
                self._pending = bytearray()
                return bytes(pending[head.end() :])
            if (end := pending.find(b"\n", max(position, scan_from))) < 0:
                break
            line = bytes(pending[position:end]).strip()
            if line and not line.startswith(b"#"):
                found.append(Located(line, self._line))
            position, self._line = end + 1, self._line + 1
        del pending[:position]
        return b""


def _is_json(text: bytearray) -> bool:
    try:
        msgspec.json.decode(bytes(text), type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True
