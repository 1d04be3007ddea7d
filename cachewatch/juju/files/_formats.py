"""Tells what a saved file or a pipe holds, and reads it into ops."""

import enum
import math
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
import trio

from cachewatch.base import load_yaml, text_decoder
from cachewatch.cache import Bad, Op
from cachewatch.juju import api
from cachewatch.juju.api import MAX_MESSAGE_SIZE, PIECE_SIZE, REPLY_HEAD, ArraySplitter, Item
from cachewatch.juju.model import TOO_DEEP, ModelRef, ValuePool
from cachewatch.juju.status import StatusReader
from cachewatch.pipeline import Input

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
_UNKNOWN = "expected Juju deltas, a FullStatus reply, or the output of `juju status` or `kubectl get` as JSON or YAML"

Send = Callable[[list[Op]], Awaitable[None]]
_BYTE_OFFSET = re.compile(r"\(byte (\d+)\)")
_NOT_YAML = re.compile(rb'^(?![\s#]|["\']?[a-z-]+["\']?:(?:\s|$))', re.MULTILINE)
_LIKE_JSON = re.compile(rb'\s*[\[{]\s*["\[]')
_MAX_NAMED_LINES = 1000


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
        self._decoder = text_decoder(start, "surrogateescape")

    def convert(self, data: bytes) -> bytes:
        data = self._decoder.decode(data).encode(errors="surrogateescape")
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


class _Envelope(api.Wire):
    response: msgspec.Raw = api.ABSENT
    deltas: msgspec.Raw = api.ABSENT
    error: Any = None


class FileReader:
    """Holds what must last from one reading of a file to the next. Its methods raise `ValueError` and `OSError`.

    A status names no UUID, so its model's scope is `scope` or else the model's name.
    """

    def __init__(self, pool: ValuePool, scope: str | None = None) -> None:
        self.format = Format.EMPTY
        self._scope = scope
        self._status = StatusReader(pool, live=False)
        self._translator = api.DeltaTranslator(pool)
        self._transcoder = Transcoder(b"")
        self._text = DeltaText()
        self._bad_lines = 0
        self._spares_all = False

    async def read_state(self, source: Input, send: Send, *, patience: float | None = None) -> None:
        """Send all that the file holds. `patience` is for one that may grow: how long a pipe may be silent."""
        await source.peek(SNIFF_SIZE, math.inf if patience is None else patience)
        start = await source.read()
        self._transcoder = Transcoder(start)
        start = self._transcoder.convert(start)
        self.format, offset = sniff(start)
        self._translator.forget_removals()
        self._text, self._bad_lines, self._spares_all = DeltaText(), 0, False
        if self.format in (Format.JSON, Format.YAML):
            whole = bytearray(start[offset:])
            while not source.ended:
                whole += self._transcoder.convert(await source.read())
                if len(whole) > MAX_MESSAGE_SIZE:
                    raise too_large("the file")
            await self._read_document(bytes(whole), start.count(b"\n", 0, offset) + 1, send)
            return
        await send(self._translate(self._text.feed(start)))
        await self.read_more(source, send, patience=patience)
        while self._text.in_array and not source.is_regular and not source.ended:
            await self.read_more(source, send, patience=patience)
        if self._text.in_array:
            self._text.pause(final=True)  # half an array is no snapshot

    async def read_more(self, source: Input, send: Send, *, patience: float | None) -> None:
        """Send the deltas that have been appended."""
        while data := await source.read(math.inf if patience is None else patience):
            await send(self._translate(self._text.feed(self._transcoder.convert(data))))
        final = patience is None or (source.ended and not source.is_regular)
        if last := self._text.pause(final=final):
            await send(self._translate(last))

    async def _read_document(self, text: bytes, first_line: int, send: Send) -> None:
        from_yaml = self.format is Format.YAML
        if from_yaml:
            text = await trio.to_thread.run_sync(_yaml_to_json, text, first_line)
        text = _unwrap(text, first_line)
        if text.startswith(b"["):
            lines = DeltaText()
            for start in range(0, len(text), PIECE_SIZE):
                await send(self._translate(lines.feed(text[start : start + PIECE_SIZE])))
            await send(self._translate(lines.pause(final=True)))
            return
        try:
            changes = await self._status.read(text, self._name_model, everything=True, from_yaml=from_yaml)
        except ValueError as error:
            raise ValueError(f"it is neither Juju's status nor its deltas: {error}") from None
        await send(changes.ops)

    def _name_model(self, name: str) -> ModelRef:
        return ModelRef(self._scope or name, name)

    def _translate(self, found: list[Located]) -> list[Op]:
        return [self._translate_one(located) for located in found]

    def _translate_one(self, located: Located) -> Op:
        op = self._translator.translate(located.item)
        if not isinstance(op, Bad):
            return op
        place = located.place if self._scope is None else f"{self._scope}, {located.place}"
        if op.kind is not None:
            return Bad(f"{place}: {op.reason}", op.kind, op.name, op.scope)
        # A broken delta may have been about any entity, so the first one keeps them all from the sweep.
        # A prompt or a log line was about none.
        if not self._spares_all and _LIKE_JSON.match(bytes(located.item)):
            self._spares_all = True
            return Bad(f"{place}: {op.reason}")
        self._bad_lines += 1
        if self._bad_lines > _MAX_NAMED_LINES:
            return Bad("they are too many to name", "the text", "of further lines")
        return Bad(op.reason, "the text", f"at {place}")


def _yaml_to_json(text: bytes, first_line: int) -> bytes:
    document = _before_prompt(text).decode(errors="replace")
    return msgspec.json.encode(load_yaml(document, first_only=True, first_line=first_line))


def _before_prompt(text: bytes) -> bytes:
    """Drop a shell's prompt, or the remark that `juju status` makes about an empty model, from below YAML."""
    found = _NOT_YAML.search(text)
    return text[: found.start()] if found and b"\n " not in text[found.start() :] else text


def _unwrap(text: bytes, first_line: int) -> bytes:
    """Return the status, or the array of deltas, in a JSON document. Text below the document is dropped."""
    try:
        try:
            envelope = msgspec.json.decode(text, type=_Envelope)
        except msgspec.DecodeError as error:
            offset = _BYTE_OFFSET.search(str(error))
            if not offset or "trailing characters" not in str(error):
                raise
            text, rest = text[: int(offset[1]) - 1], text[int(offset[1]) - 1 :]
            if rest.startswith((b"{", b"[", b"}", b"]", b",", b'"')):
                raise ValueError("more JSON follows the first document; save one status to a file") from None
            envelope = msgspec.json.decode(text, type=_Envelope)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except msgspec.DecodeError as error:
        offset = _BYTE_OFFSET.search(str(error))
        line = first_line + text.count(b"\n", 0, int(offset[1]) if offset else len(text.rstrip()))
        raise ValueError(f"line {line}: {_BYTE_OFFSET.sub('', str(error)).strip()}") from None
    if envelope.error:
        raise ValueError(f"it is a reply that says only: {envelope.error!s:.200}")
    if (response := bytes(envelope.response)).startswith(b"{"):
        text, envelope = response, msgspec.json.decode(response, type=_Envelope)
    return bytes(envelope.deltas) or text
