"""Reads one saved file, or a pipe, into ops."""

import math
import os
import re
import stat
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
import trio

from cachewatch.cache import Bad, Op

from ._file_formats import SNIFF_SIZE, DeltaText, Format, Located, Transcoder, sniff, too_large
from ._fleet import ModelRef
from ._pool import TOO_DEEP, Pool
from ._splitter import MAX_MESSAGE_SIZE, PIECE_SIZE
from ._status import StatusReader
from ._translator import DeltaTranslator
from ._wire import ABSENT, Wire
from ._yaml import load_yaml

Send = Callable[[list[Op]], Awaitable[None]]

_BYTE_OFFSET = re.compile(r"\(byte (\d+)\)")
_NOT_YAML = re.compile(rb'^(?![\s#]|["\']?[a-z-]+["\']?:(?:\s|$))', re.MULTILINE)
_LIKE_JSON = re.compile(rb'\s*[\[{]\s*["\[]')
_MAX_NAMED_LINES = 1000


class _Envelope(Wire):
    response: msgspec.Raw = ABSENT
    deltas: msgspec.Raw = ABSENT
    error: Any = None


class Input:
    """A file or pipe, read without blocking the event loop. None is standard input."""

    def __init__(self, path: Path | None) -> None:
        # Opening a named pipe would otherwise wait for its writer.
        self.fd = os.dup(0) if path is None else os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        self.is_regular = stat.S_ISREG(os.fstat(self.fd).st_mode)
        self.ended = False

    def __enter__(self) -> "Input":
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self.fd)

    async def read(self, patience: float = math.inf) -> bytes:
        """Return nothing at the end, or when a pipe has been silent for `patience`."""
        if self.is_regular:
            data = await trio.to_thread.run_sync(os.read, self.fd, PIECE_SIZE)
        else:
            with trio.move_on_after(patience) as silence:
                try:
                    await trio.lowlevel.wait_readable(self.fd)
                except PermissionError:  # a device that is always ready, such as /dev/null
                    await trio.lowlevel.checkpoint()
            if silence.cancelled_caught:
                return b""
            data = os.read(self.fd, PIECE_SIZE)
        self.ended = not data
        return data


class FileReader:
    """Holds what must last from one reading of a file to the next. Its methods raise `ValueError` and `OSError`.

    A status names no UUID, so its model's scope is `scope` or else the model's name.
    """

    def __init__(self, pool: Pool, scope: str | None = None) -> None:
        self.format = Format.EMPTY
        self._scope = scope
        self._status = StatusReader(pool, live=False)
        self._translator = DeltaTranslator(pool)
        self._transcoder = Transcoder(b"")
        self._text = DeltaText()
        self._bad_lines = 0
        self._spares_all = False

    async def read_state(self, source: Input, send: Send, *, patience: float | None = None) -> None:
        """Send all that the file holds. `patience` is for one that may grow: how long a pipe may be silent."""
        start = await source.read()
        wait = math.inf if patience is None else patience
        while len(start) < SNIFF_SIZE and not source.ended and (data := await source.read(wait)):
            start += data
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
            reading = await self._status.read(text, self._name_model, everything=True, from_yaml=from_yaml)
        except ValueError as error:
            raise ValueError(f"it is neither Juju's status nor its deltas: {error}") from None
        await send(reading.ops)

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
    return msgspec.json.encode(load_yaml(_before_prompt(text).decode(errors="replace"), first_line))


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
